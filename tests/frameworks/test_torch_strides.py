"""Tensors are read where they lie, and results and gradients keep their layouts as PyTorch's own do."""

import pytest

import tex
from tex import te, topi

pytestmark = pytest.mark.frameworks


@pytest.fixture
def no_copies(monkeypatch):
    monkeypatch.delattr("tex.torch.plans.Plan._run_on_copies")


def agree(torch, ours, theirs, *inputs):
    """Compare results and gradients, and the results' strides. A gradient has those of a dense input."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    got, want = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=True)
    grads = torch.autograd.grad(got, inputs, head := torch.randn_like(want))
    torch.testing.assert_close(grads, torch.autograd.grad(want, inputs, head), rtol=1e-4, atol=1e-4)
    assert all(x.stride() == y.stride() for x, y in zip(grads, inputs, strict=True) if y.stride() == y.clone().stride())


def convolve(x, w):
    return topi.nn.conv2d_nchw(x, w, 1, 1)


def channels_last(torch, *shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


VIEWS = {
    "transposed": lambda x: x[:4, :6, :5].contiguous().permute(2, 0, 1),
    "steps": lambda x: x[1::2, ::3, 2::2],
    "turned_slice": lambda x: x[:, 2:7, 9:].transpose(0, 2),
    "expanded": lambda x: x[:3, :1, :4].expand(3, 5, 4),
    "windows": lambda x: x[0].unfold(1, 3, 2),
}


@pytest.mark.parametrize("view", VIEWS)
def test_elementwise_work_on_views(torch, no_copies, view):
    agree(torch, tex.torch.op(lambda x: x * topi.exp(x)), lambda x: x * x.exp(), VIEWS[view](torch.randn(8, 12, 14)))


def test_a_product_gives_a_contiguous_result(torch, no_copies):
    agree(torch, tex.torch.op(topi.nn.dense), lambda x, w: x @ w.T, torch.randn(20, 20).T, torch.randn(20, 50)[:, 3:23])


@pytest.mark.parametrize("target", ["c", pytest.param("cuda", marks=pytest.mark.thorough)])
def test_channels_last_is_kept(torch, no_copies, target):
    inputs = channels_last(torch, 1, 4, 5, 6), channels_last(torch, 8, 4, 3, 3)
    agree(torch, tex.torch.op(convolve, target=target), lambda x, w: torch.conv2d(x, w, padding=1), *inputs)


@pytest.mark.thorough
def test_a_norm_over_groups_of_channels_last(torch, no_copies):
    op = tex.torch.op(lambda x: topi.nn.group_norm(x, None, None, 2, 1, [2, 3]))
    agree(torch, op, lambda x: torch.group_norm(x, 2), channels_last(torch, 2, 8, 3, 5))


@pytest.mark.thorough
def test_attention_on_the_parts_of_one_projection(torch, no_copies):
    heads = torch.randn(2, 24, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind()
    agree(torch, tex.torch.op(topi.nn.attention), torch.nn.functional.scaled_dot_product_attention, *heads)


def test_strides_that_vary_need_no_build(torch, no_copies, monkeypatch):
    from tex.frontend.operators import graphs

    builds, build, gate = [], graphs.compile_graph, tex.torch.op(lambda a, b: a * b)
    monkeypatch.setattr(graphs, "compile_graph", lambda *args: builds.append(1) or build(*args))
    for n in (5, 7, 9, 11, 13):
        a, b = torch.randn(3, n, 2 * n).transpose(0, 1).chunk(2, -1)
        torch.testing.assert_close(gate(a, b), a * b, check_stride=True)
    assert len(builds) == 2


def test_scans_and_scatters_on_views(torch):
    x, at = torch.randn(9, 12, requires_grad=True), torch.randint(5, (14,))[::2]
    op = tex.torch.op(lambda x, at: topi.cumsum(topi.take(x, at, axis=0), 0))
    got, want = op(x.T[:5, ::2], at), x.T[:5, ::2][at].cumsum(0)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))


def test_an_index_is_checked_against_the_view_and_not_its_memory(torch):
    pick = tex.torch.op(lambda x, at: te.compute(at.shape, lambda i: x[i, at[i]]))
    for x in (torch.randn(2, 9)[:, :4], torch.randn(2, 1).expand(2, 4)):
        with pytest.raises(tex.TexError):
            pick(x, torch.tensor([0, 4]))


def test_copies_serve_a_schedule_and_a_softmax_across_rows(torch):
    def scheduled(x):
        y = x + 1
        return te.create_schedule(y.op), [x, y]

    x = torch.randn(6, 5).T
    torch.testing.assert_close(tex.torch.op(scheduled)(x), x + 1, check_stride=True)
    agree(torch, tex.torch.op(topi.nn.softmax), lambda x: x.softmax(-1), x)


@pytest.mark.thorough
def test_traced_calls_have_the_same_strides(torch):
    op, w = tex.torch.op(convolve), torch.randn(4, 4, 3, 3, requires_grad=True)
    torch.library.opcheck(*op.as_call(channels_last(torch, 2, 4, 5, 5).requires_grad_(), w))
    compiled = torch.compile(op, backend="aot_eager", dynamic=True, fullgraph=True)
    for batch in (2, 3):
        agree(torch, compiled, lambda x, w: torch.conv2d(x, w, padding=1), channels_last(torch, batch, 4, 5, 5), w)


def test_complex_tensors_are_refused_with_the_line_to_write(torch):
    op, z = tex.torch.op(lambda x: x * 2), torch.randn(3, 4, dtype=torch.complex64).conj()
    compiled = torch.compile(op, backend="eager")
    for call in (op, compiled, torch.vmap(op), lambda z: op(z.to("meta")), lambda z: op(z.clone().requires_grad_())):
        with pytest.raises(tex.TexError, match=r"view_as_complex\(op\(torch.view_as_real\(z.resolve_conj\(\)\)\)\)"):
            call(z)
    A = te.placeholder((3, 4))
    for call in (lambda: tex.jit(A, A + 1)(z.clone()), lambda: tex.nd.array(z.clone().numpy())):
        with pytest.raises(tex.TexError, match="view_as_real"):
            call()
    torch.testing.assert_close(torch.view_as_complex(op(torch.view_as_real(z.resolve_conj()))), z * 2)
    torch.testing.assert_close(op(z.imag), z.imag * 2)

"""Operators under `torch.compile` while sizes vary."""

import math

import pytest

import tex
from tests.frameworks.test_torch import agree, built, matrices, product  # noqa: F401
from tests.support.optimizers import light_c
from tex import te, topi

# ruff: noqa: F811
pytestmark = pytest.mark.frameworks


@pytest.fixture(autouse=True)
def _light():
    with light_c():
        yield


def compiled(torch, function, **options):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(lambda *x: function(*x) * 1, backend=counter, fullgraph=True, **options), counter


def shapes_in(built):
    return [str(x.inputs[0].shape) for x in built]


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_branch_on_a_size_becomes_a_guard(torch, dynamic):
    def shorter_if_long(x):
        return te.compute((x.shape[0] - 2,), lambda i: x[i] * 2) if x.shape[0] > 6 or x.shape[0] == 5 else x + 1

    function, counter = compiled(torch, tex.torch.op(shorter_if_long), dynamic=dynamic)
    for n in 3, 4, 5, 6, 7, 8, 9, 5, 2, 1:
        x = torch.randn(n)
        torch.testing.assert_close(function(x), x[:-2] * 2 if n > 6 or n == 5 else x + 1)
    assert counter.frame_count == (4 if dynamic else 5)


def test_kernels_have_variables_only_for_the_symbols_that_change(torch, built):
    function, counter = compiled(torch, tex.torch.op(product), dynamic=True)
    for rows in 3, 7, 9, 2:
        agree(torch, function, torch.matmul, *matrices(torch, rows))
    assert shapes_in(built) == ["[3, 4]", "[3, 4]", "[n0, 4]", "[n0, 4]"]
    agree(torch, function, torch.matmul, torch.randn(3, 6, requires_grad=True), torch.randn(6, 2, requires_grad=True))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [True, None])
def test_named_dimensions_take_one_build_each_way(torch, built, dynamic):
    op = tex.torch.op(lambda a, b, by: product(a, b) * by, dynamic={"a": 0})
    function, _ = compiled(torch, op, dynamic=dynamic)
    for rows, by in (16, 0.5), (32, 0.5), (7, 0.5), (9, 1.5), (11, 2.5):
        agree(torch, lambda a, b, by=by: function(a, b, by), lambda a, b, by=by: a @ b * by, *matrices(torch, rows))
    assert shapes_in(built) == ["[n, 4]"] * 2


@pytest.mark.parametrize("dynamic", [True, None])
def test_the_forward_pass_saves_while_sizes_vary(torch, dynamic):
    op, w = tex.torch.op(lambda x, w: topi.tanh(topi.nn.dense(x, w))), torch.randn(48, 128).div(9).requires_grad_()
    function, _ = compiled(torch, op, dynamic=dynamic)
    for rows in 200, 190, 210:
        saved, x = [], torch.randn(rows, 128)
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x.shape) or x, lambda x: x):
            y = function(x, w)
        assert (rows, 48) in saved
        got, want = (torch.autograd.grad(z.sum(), w) for z in (y, torch.tanh(x @ w.T)))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


def skip_if_floats_are_fixed(torch):
    if torch._dynamo.config.specialize_float:
        pytest.skip("this PyTorch compiles for each float")


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_float_that_changes_costs_no_compilation_and_no_build(torch, built, dynamic):
    skip_if_floats_are_fixed(torch)
    op = tex.torch.op(lambda a, b, rate, shift: topi.tanh(product(a, b) * (1 - rate)) * rate + shift)
    function, counter = compiled(torch, lambda a, b, t: op(a, b, t / 2, shift=0.25), dynamic=dynamic)
    for t in [n / 7 for n in range(-3, 9)]:
        want = lambda a, b, t=t: torch.tanh(a @ b * (1 - t / 2)) * t / 2 + 0.25  # noqa: E731
        agree(torch, lambda a, b, t=t: function(a, b, t), want, *matrices(torch))
    assert (counter.frame_count, len(built)) == (1 if dynamic else 2, 2)


def test_what_python_learns_of_a_float_becomes_a_guard(torch):
    skip_if_floats_are_fixed(torch)
    limit, x = [0.45], torch.randn(3)

    def scaled(x, t, root):
        return x * (1 / (1 - t) if t > limit[0] else t) * math.sqrt(root)

    (function, counter), counts = compiled(torch, tex.torch.op(scaled), dynamic=True), []
    for t, root in (0.9, 4.0), (0.6, 4.0), (0.3, 4.0), (0.1, 4.0), (0.7, 4.0), (0.7, 9.0):
        torch.testing.assert_close(function(x, t, root), scaled(x, t, root))
        counts.append(counter.frame_count)
    assert counts[0] == counts[1] < counts[2] == counts[4] < counts[5]
    with pytest.raises(tex.TexError, match="division by zero"):
        function(x, 1.0, 4.0)
    limit[0] = 0.65
    torch.testing.assert_close(function(x, 0.6, 4.0), x * 1.2)


def test_a_float_that_changes_under_transforms(torch):
    skip_if_floats_are_fixed(torch)
    op, x = tex.torch.op(lambda x, t: topi.sin(x * t)), torch.randn(2, 3)
    slopes = torch.func.vmap(torch.func.grad(lambda x, t: op(x, t).sum()), (0, None))
    function, counter = compiled(torch, lambda x, t: t * x + slopes(x, t), dynamic=True)
    for t in 0.3, 0.7, 1.9:
        torch.testing.assert_close(function(x, t), t * x + t * torch.cos(x * t))
    assert counter.frame_count == 1


def test_a_captured_value_that_matters_only_at_other_sizes(torch):
    limit = [100]
    function, _ = compiled(torch, tex.torch.op(lambda x: x * (2 if x.shape[0] > limit[0] else 1)), dynamic=True)
    assert function(torch.ones(3))[0] == 1
    limit[0] = 4
    assert [function(torch.ones(n))[0] for n in (3, 5)] == [1, 2]


def test_a_bprop_is_built_for_each_size_and_compiled_once(torch):
    custom = tex.Custom(lambda x: topi.round(x), func_type="te", bprop=lambda x, out, dout: (dout * int(x.shape[0]),))
    function, counter = compiled(torch, tex.torch.op(custom), dynamic=True)
    for n in 3, 4:
        agree(
            torch, function, lambda x: len(x) * x + (x.round() - len(x) * x).detach(), torch.randn(n).requires_grad_()
        )
    assert counter.frame_count == 1


def test_a_size_that_depends_on_data(torch):
    op = tex.torch.op(lambda x: te.compute((2 * x.shape[0],), lambda i: x[i // 2]))
    function, counter = compiled(torch, lambda x: op(x[x > 0]))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in torch.tensor([[1.0, -1, 2, 3], [1, -1, -2, -3], [-1, -1, -1, -1]]):
            assert function(x).equal(x[x > 0].repeat_interleave(2))
    assert counter.frame_count == 1


def test_an_operator_may_be_an_attribute_of_a_modules_class(torch):
    class Net(torch.nn.Module):
        square, double = staticmethod(tex.torch.op(lambda x: x * x)), tex.torch.op(lambda x: x * 2)

        def forward(self, x):
            return self.double(self.square(x))

    x = torch.full((3,), 3.0)
    assert torch.export.export(Net(), (x,), strict=True).module()(x)[0] == 18
    assert compiled(torch, Net())[0](x)[0] == 18


@pytest.mark.gpu
def test_cuda_graphs_replay_it(torch):
    if not torch.cuda.is_available() or tex.cuda().emulated:
        pytest.skip("there is no GPU")
    op = tex.torch.op(lambda a, b: topi.nn.softmax(product(a, b)))
    function = torch.compile(lambda a, b: op(a, b) * 2, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # to warm up, to capture, and to replay
        torch.compiler.cudagraph_mark_step_begin()
        agree(torch, function, lambda a, b: (a @ b).softmax(1) * 2, *(x.cuda() for x in matrices(torch)))
    a, b = (x.detach().cuda() for x in matrices(torch))
    op(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = op(a, b)
    a.normal_()
    graph.replay()
    torch.testing.assert_close(y, (a @ b).softmax(1))


@pytest.mark.parametrize(
    "is_seven", [lambda n: isinstance(n, tex.tir.IntImm) and n.value == 7, lambda n: getattr(n, "value", 0) == 7]
)
def test_a_size_that_is_tested_only_if_it_is_a_constant(torch, is_seven):
    op = tex.torch.op(lambda x: x * (3 if is_seven(x.shape[0]) else 2))
    compiled = torch.compile(lambda x: op(x), dynamic=True, fullgraph=True, backend="aot_eager")
    assert [compiled(torch.ones(n))[0].item() for n in (5, 7)] == [2, 3]

"""`vmap` is one kernel, and composes with every other transform as PyTorch's own operators do."""

import pytest

import tex
from tex import te, topi

pytestmark = pytest.mark.frameworks


def agree(torch, use, ours, theirs):
    torch.testing.assert_close(use(ours), use(theirs), rtol=1e-4, atol=1e-4)


def layer(x, w):
    return topi.tanh(topi.nn.dense(x, w))


def recur(gates, x):
    state = te.placeholder(x.shape, x.dtype)
    first = te.compute((1, x.shape[1]), lambda _, j: x[0, j])
    kept = te.compute(x.shape, lambda t, j: gates[t, j] * state[t - 1, j])
    return te.scan(first, te.compute(x.shape, lambda t, j: kept[t, j] + x[t, j]), state)


def segment_sums(x, starts):
    def rule(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(x[k] * x[k], k)

    return te.compute((starts.shape[0] - 1,), rule)


def test_a_batch_is_one_call_and_its_size_varies_without_a_build(torch, monkeypatch):
    from tex.frontend.operators import graphs
    from tex.torch.plans import Plan

    runs, builds, run, build = [], [], Plan.run, graphs.compile_graph
    monkeypatch.setattr(Plan, "run", lambda *args: runs.append(1) or run(*args))
    monkeypatch.setattr(graphs, "compile_graph", lambda *args: builds.append(1) or build(*args))
    op, w = tex.torch.op(layer), torch.randn(3, 7)
    for size in (4, 5, 6, 9):
        x = torch.randn(size, 2, 7)
        torch.testing.assert_close(torch.vmap(op, (0, None))(x, w), (x @ w.T).tanh())
    assert (len(runs), len(builds)) == (4, 2)


@pytest.mark.parametrize("way", ["dims", "nested", "empty", "each", "of", "hessian", "jacfwd", "old", "old_forward"])
def test_transforms_compose(torch, way):
    func, x, w = torch.func, torch.randn(5, 2, 7), torch.randn(3, 7)
    ws, jacobian = torch.randn(3, 7, 4), torch.autograd.functional.jacobian
    uses = {
        "dims": lambda f: func.vmap(f, (1, 2), 2)(x[:4].transpose(0, 1), ws),
        "nested": lambda f: func.vmap(func.vmap(f, (None, 2)), (0, None))(x, ws),
        "empty": lambda f: func.grad_and_value(lambda w: func.vmap(f, (0, None))(x[:0], w).sum())(w),
        "each": lambda f: func.vmap(func.grad(lambda w, x: f(x, w).square().sum()), (None, 0))(w, x),
        "of": lambda f: func.grad(lambda x, w: func.vmap(f, (0, None))(x, w).square().sum(), (0, 1))(x, w),
        "hessian": lambda f: func.hessian(lambda x: f(x, w).square().sum())(x[0]),
        "jacfwd": lambda f: func.jacfwd(func.vmap(f, (0, None)), 1)(x, w),
        "old": lambda f: jacobian(f, (x[0], w), vectorize=True),
        "old_forward": lambda f: jacobian(f, (x[0], w), vectorize=True, strategy="forward-mode"),
    }
    agree(torch, uses[way], tex.torch.op(layer), lambda x, w: (x @ w.T).tanh())


def test_batched_gradients_have_gradients(torch):
    inputs = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in "xw"]
    assert torch.autograd.gradgradcheck(tex.torch.op(lambda x, w: x * x * w), inputs, check_batched_grad=True)


def both_orders(torch, f, args, dims):
    """The results with the gradient of the whole batch, and the gradient of each sample."""
    func = torch.func
    whole = func.grad_and_value(lambda *args: func.vmap(f, dims)(*args).square().sum())(*args)
    return whole, func.vmap(func.grad(lambda *args: f(*args).square().sum()), dims)(*args)


@pytest.mark.parametrize("target", ["c", pytest.param("cuda", marks=pytest.mark.thorough)])
def test_a_scan(torch, target):
    def plain(gates, x):
        rows = [x[0]]
        for gate, row in zip(gates[1:], x[1:], strict=True):
            rows.append(gate * rows[-1] + row)
        return torch.stack(rows)

    args = torch.rand(4, 6, 3), torch.randn(6, 3)
    agree(torch, lambda f: both_orders(torch, f, args, (0, None)), tex.torch.op(recur, target=target), plain)


@pytest.mark.parametrize("target", ["c", pytest.param("cuda", marks=pytest.mark.thorough)])
def test_a_gather_and_its_scatter(torch, target):
    args, take = (
        (torch.randn(9, 4), torch.randint(9, (3, 7))),
        tex.torch.op("y[I, J] = x[at[I], J]", ["x", "at"], target=target),
    )
    agree(torch, lambda f: both_orders(torch, f, args, (None, 0)), take, lambda x, at: x[at])


def test_limits_from_data(torch):
    def plain(x, starts):
        k = torch.arange(len(x))
        return ((starts[:-1, None] <= k) & (k < starts[1:, None])).float() @ (x * x)

    args = torch.randn(8), torch.tensor([[0, 2, 2, 8], [1, 4, 5, 7], [0, 6, 3, 8]], dtype=torch.int32)
    agree(torch, lambda f: both_orders(torch, f, args, (None, 0)), tex.torch.op(segment_sums), plain)


def test_kernels_with_storage_of_their_own(torch):
    @te.hybrid.script
    def running(x):
        total = allocate((1,), "float32", "local")  # noqa: F821
        y = output_tensor(x.shape, x.dtype)  # noqa: F821
        for i in range(x.shape[0]):
            total[0] += x[i]
            y[i] += total[0]
        return y

    x = torch.randn(4, 11)
    torch.testing.assert_close(torch.vmap(tex.torch.op(running))(x), x.cumsum(1))
    torch.testing.assert_close(torch.vmap(tex.torch.op(topi.sort))(x), x.sort().values)


def test_a_bprop_is_kept(torch):
    doubled = tex.Custom(lambda w, x: w * x, func_type="te", bprop=lambda w, x, out, dout: (dout * x * 2, dout * w))
    args = torch.randn(3), torch.randn(5, 3)
    agree(
        torch,
        lambda f: both_orders(torch, f, args, (None, 0)),
        tex.torch.op(doubled),
        lambda w, x: (2 * w - w.detach()) * x,
    )


def test_foreign_code_is_called_for_each_sample(torch):
    def reverse(x):
        def body(ins, outs):
            ib = tex.tir.ir_builder.create()
            source, result = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
            with ib.for_range(0, 4) as i:
                result[i] = source[3 - i]
            return ib.get()

        return te.extern(x.shape, [x], body)

    for x in (torch.randn(3, 4), torch.randn(0, 4)):
        torch.testing.assert_close(torch.vmap(tex.torch.op(reverse))(x), x.flip(1))

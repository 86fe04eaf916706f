"""`tex.torch.op` inside real PyTorch code: forward mode, `torch.func`, values that change, and unusual tensors."""

import copy
import io
import pickle
from types import SimpleNamespace

import pytest

import tex
from tests.frameworks.test_torch import DEFINITIONS, agree, built, looked_up, matrices, product  # noqa: F401
from tests.frontend.test_captured import WAYS, _own_state  # noqa: F401
from tests.support.running import refused
from tex import te, topi

pytestmark = pytest.mark.frameworks
# ruff: noqa: F811


def same_tangents(torch, ours, theirs, *tensors):
    tangents = tuple(map(torch.randn_like, tensors))
    got, want = (torch.func.jvp(f, tensors, tangents) for f in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


# Forward mode


@pytest.mark.parametrize("kind", ["function", "text", "schedule"])
def test_forward_mode_along_some_inputs_and_all(torch, kind):
    op, (a, b) = tex.torch.op(*DEFINITIONS[kind]()), matrices(torch)
    same_tangents(torch, op, torch.matmul, a, b)
    same_tangents(torch, lambda b: op(a, b) + b[0], lambda b: a @ b + b[0], b)
    with torch.autograd.forward_ad.dual_level(), torch.no_grad():
        dual = torch.autograd.forward_ad.make_dual(a, tangent := torch.randn_like(a))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(op(dual, b)).tangent, tangent @ b)


def test_forward_mode_of_layers(torch):
    f, x = torch.nn.functional, torch.randn(2, 3, 7, 7)
    for ours, theirs, tensors in [
        (
            lambda x, w: topi.nn.conv2d_nchw(x, w, 2, 1),
            lambda x, w: f.conv2d(x, w, None, 2, 1),
            [x, x[..., :3, :3] + 1],
        ),
        (lambda x: topi.nn.softmax(x * 0.3), lambda x: f.softmax(x * 0.3, -1), [x]),
        (lambda x: topi.max(topi.nn.relu(x), 1), lambda x: x.relu().amax(1), [x]),
        (lambda x: topi.prod(x, 1), lambda x: x.prod(1), [x]),
    ]:
        same_tangents(torch, tex.torch.op(ours), theirs, *tensors)


def test_forward_mode_with_indices_and_outputs_that_do_not_move(torch):
    op, picks = tex.torch.op(looked_up), torch.tensor([2, 0, 2])
    table = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    checks = {"check_forward_ad": True, "check_batched_forward_grad": False}
    assert torch.autograd.gradcheck(lambda table: op(table, picks)[::2], [table], **checks)
    pair, x = tex.torch.op(lambda x, y: (x * x, y + 1)), torch.randn(3)
    same_tangents(torch, lambda y: pair(x, y), lambda y: (x * x, y + 1), x)


def test_forward_mode_uses_a_bprop_or_refuses(torch):
    def rounded(bprop):
        return tex.torch.op(tex.Custom(lambda x: topi.round(x), func_type="te", bprop=bprop))

    x = torch.randn(5)
    assert torch.func.jvp(rounded(lambda x, out, dout: (dout * x,)), (x,), (x,))[1].equal(x * x)
    with refused("no-gradient", "not linear"):
        torch.func.jvp(rounded(lambda x, out, dout: (topi.clip(dout, -1, 1),)), (x,), (x,))
    with refused("no-gradient", "x has no gradient"):
        torch.func.jvp(lambda x: tex.torch.op("x[at[I]] =. x[I] * 2")(x, torch.arange(5)), (x,), (x,))


@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
def test_second_derivatives_in_any_order(torch, outer, inner):
    cube, x = tex.torch.op(lambda x: topi.sum(x * x * x)), torch.randn(3)
    got = getattr(torch.func, outer)(getattr(torch.func, inner)(lambda x: cube(x) + x[0] * x[1]))(x)
    torch.testing.assert_close(got, torch.func.hessian(lambda x: (x**3).sum() + x[0] * x[1])(x))


def test_forward_mode_in_compiled_and_exported_graphs(torch):
    square, x = tex.torch.op(lambda t: t * t), torch.tensor([1.0, 2.0, 3.0])

    class Net(torch.nn.Module):
        def forward(self, x):
            return square(x) + x

    def slopes(f):
        return torch.func.jvp(f, (x,), (torch.ones(3),))[1]

    assert slopes(torch.export.export(Net(), (x,)).module()).equal(2 * x + 1)
    assert torch.compile(lambda: slopes(Net().forward), backend="aot_eager")().equal(2 * x + 1)


def test_vmap_and_functionalize(torch):
    op, a, b = tex.torch.op(product), torch.randn(3, 2, 4), torch.randn(4, 5)
    torch.testing.assert_close(torch.func.vmap(op, (1, None))(a, b), a.transpose(0, 1) @ b)
    assert torch.func.vmap(op, (0, None))(a[:0], b).shape == (0, 2, 5)
    each = (torch.func.vmap(torch.func.grad(lambda b, a, f=f: f(a, b).tanh().sum()), (None, 0)) for f in (op, torch.mm))
    torch.testing.assert_close(*(f(b, a) for f in each))
    torch.testing.assert_close(torch.func.functionalize(lambda a: op(a.clone().mul_(2), b))(a[0]), 2 * a[0] @ b)


# Values that change


@pytest.mark.parametrize("name", WAYS)
def test_a_backward_pass_has_the_values_of_its_forward_pass(torch, name):
    (definition, change), x = WAYS[name](), torch.ones(4, requires_grad=True)
    op = tex.torch.op(tex.Custom(definition) if name == "kernel" else definition)
    first = op(x)
    change(3.0)
    second = op(x)
    change(5.0)
    assert [first[0], second[0]] == [2, 3]
    assert [torch.autograd.grad(y[0], x)[0][0] for y in (first, second)] == [2, 3]


def test_a_bprop_has_the_values_of_its_forward_pass(torch):
    layer, x = SimpleNamespace(slope=1.0), torch.ones(2, requires_grad=True)
    op = tex.torch.op(tex.Custom(topi.round, func_type="te", bprop=lambda x, out, dout: (dout * layer.slope,)))
    results = [op(x) for layer.slope in (2.0, 3.0, 4.0)]
    assert [torch.autograd.grad(y[0], x)[0][0] for y in results] == [2, 3, 4]


def test_constants_tensors_and_functions_of_nothing_are_followed(torch):
    x, scale, layer = torch.ones(2), torch.tensor(1.0), torch.nn.Module()

    def scheduled():
        A = te.placeholder((2,))
        return te.create_schedule((B := A * layer.tau).op), [A, B]

    layer.tau = 1.0
    by_constant, by_tensor = tex.torch.op(lambda x, own: x * own.tau), tex.torch.op(lambda x: x * float(scale))
    fixed = tex.torch.op(scheduled)
    for layer.tau in 1.0, 2.0, 3.0:
        scale.data.fill_(layer.tau)
        assert [by_constant(x, layer)[0], by_tensor(x)[0], fixed(x)[0]] == [layer.tau] * 3


def test_a_value_that_changes_back_takes_no_build(torch, built):
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    op = tex.torch.op(lambda x: x * (2 if layer.training else 3))
    assert [op(x)[0] for layer.training in (True, False, True, False)] == [2, 3, 2, 3]
    assert len(built) == 2


@pytest.mark.parametrize("name", ["cell", "method", "array", "large_array", "context_variable", "kernel"])
def test_a_compiled_function_follows(torch, name):
    (definition, change), x, graphs = WAYS[name](), torch.ones(4, requires_grad=True), []
    op = tex.torch.op(tex.Custom(definition) if name == "kernel" else definition)
    compiled = torch.compile(lambda x: op(x) + 0, backend=lambda f, _: graphs.append(f) or f, fullgraph=True)
    results = [(change(factor), compiled(x))[1] for factor in (2.0, 2.0, 3.0, 2.0)]
    assert [(y[0], torch.autograd.grad(y[0], x)[0][0]) for y in results] == [(2, 2), (2, 2), (3, 3), (2, 2)]
    assert len(graphs) == 2


def test_a_compiled_function_follows_a_shape(torch):
    layer = SimpleNamespace(size=2)
    op = tex.torch.op(lambda x: te.compute((layer.size,), lambda i: x[i]))
    compiled = torch.compile(lambda x: op(x) * 2, backend="aot_eager", fullgraph=True)
    assert [compiled(torch.arange(4.0)).tolist() for layer.size in (2, 3)] == [[0, 2], [0, 2, 4]]


@pytest.mark.parametrize("name", ["cell", "global_of_a_helper", "method", "callable_object", "longer_list", "array"])
def test_a_compiled_function_that_changes_the_value_itself(torch, name):
    definition, change = WAYS[name]()
    op, x = tex.torch.op(definition), torch.ones(4)

    def step(x):
        change(3.0)
        y = op(x)
        change(5.0)
        return op(y)

    compiled = torch.compile(step, backend="aot_eager")
    assert [compiled(x)[0] for _ in range(2)] == [15, 15]


def test_a_compiled_function_that_changes_a_captured_tensor(torch):
    scale, x = torch.ones(()), torch.ones(1)
    op = tex.torch.op(lambda x: x * scale.item())
    compiled = torch.compile(lambda x: op(x + 0 * scale.add_(1)), backend="aot_eager")
    assert [compiled(x) for _ in range(2)] == [2, 3]


def test_other_writes_break_no_graph(torch):
    layer, outputs = torch.nn.Module(), []
    layer.tau, layer.steps, op = torch.tensor(2.0).mul_(1), 0, tex.torch.op(lambda x: x / float(layer.tau))

    def step(x):
        layer.steps += 1
        outputs.append(x.mul_(1))
        return op(x + 0 * layer.tau)

    assert torch.compile(step, backend="aot_eager", fullgraph=True)(torch.ones(1)) == 0.5


class Cooled:
    def __init__(self):
        self.tau, self.op = 2.0, tex.torch.op(self.rule)

    def rule(self, x):
        return x / self.tau


def test_the_operator_of_a_copied_layer_reads_the_copy(torch):
    layer, x = Cooled(), torch.ones(1)
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in copy.deepcopy(layer), loaded:
        other.tau = 4.0
        assert (other.op(x), layer.op(x)) == (0.25, 0.5)
    assert pickle.loads(pickle.dumps(layer.op))(x) == 0.5


def test_a_definition_that_branches_on_a_size_and_on_a_float(torch):
    scale = tex.torch.op(lambda x, p: x * (10.0 if x.shape[0] == 7 else 1.0) * (3.0 if p == 2.0 else p))
    for n, p, want in [(4, 0.5, 0.5), (5, 1.5, 1.5), (6, 2.5, 2.5), (7, 2.0, 30.0), (8, 2.0, 3.0)]:
        assert scale(torch.ones(n), p).equal(torch.full((n,), want))


# Unusual tensors


def test_tensors_can_still_be_resized(torch):
    y = tex.torch.op(lambda t: t + 1)(x := torch.ones(4))
    assert x.resize_(100).shape == y.resize_(100).shape == (100,)


def test_tensors_that_are_not_what_their_memory_holds(torch):
    op, z = tex.torch.op(lambda x: x * 2), torch.randn(1, dtype=torch.complex64, requires_grad=True)
    agree(torch, lambda z: op(z.conj().imag), lambda z: z.conj().imag * 2, z)
    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(op(x), x, z.conj().imag)[0].equal(-2 * z.imag)
    assert op(torch._efficientzerotensor(3)).equal(torch.zeros(3))
    assert (op(torch.ones(3, device="meta")).shape, op(torch.nn.Parameter(x)).item()) == ((3,), 2)
    with torch.inference_mode():
        assert op(x) == 2
    with refused("not-supported", "dense tensors"):
        op(x.detach().to_sparse())


def test_a_subclass_is_kept(torch):
    from torch.testing._internal.two_tensor import TwoTensor

    class Marked(torch.Tensor):
        pass

    op, x = tex.torch.op(lambda x: x * 2), torch.ones(2)
    assert type(op(x.as_subclass(Marked))) is Marked
    both = op(TwoTensor(x, x * 3))
    assert (both.a[0], both.b[0]) == (2, 6)


def test_changes_in_place_and_one_tensor_twice(torch):
    op, x = tex.torch.op(lambda x, y: x * y), torch.randn(3, requires_grad=True)
    agree(torch, lambda x: op(x, x).mul_(2), lambda x: 2 * x * x, x)
    y = op(inner := x + 1, x)
    inner.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


# Numbers and indices


def test_convolution_under_autocast(torch):
    convolve = tex.torch.op(lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 0))
    x, w = torch.rand(1, 512, 6, 6), torch.rand(8, 512, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = convolve(x.bfloat16(), w), torch.nn.functional.conv2d(x, w)
    torch.testing.assert_close(got.float(), want.float(), rtol=0.02, atol=0)


def test_a_label_outside_the_logits(torch):
    pick = tex.torch.op(lambda z, y: te.compute(y.shape, lambda i: -z[i, y[i]]))
    with refused("index-out-of-bounds", "-100"):
        pick(torch.randn(4, 64, requires_grad=True), torch.tensor([1, 2, -100, 3]))


def test_gradient_of_attention_with_fewer_key_heads(torch):
    inputs = [torch.randn(1, heads, 128, 64, requires_grad=True) for heads in (8, 2, 2)]
    got = tex.torch.op(topi.nn.attention)(*inputs, causal=True)
    keys, values = (x.repeat_interleave(4, 1) for x in inputs[1:])
    want = torch.nn.functional.scaled_dot_product_attention(inputs[0], keys, values, is_causal=True)
    head = torch.randn_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, head) for y in (got, want)), rtol=1e-3, atol=1e-4)


def test_gradient_of_a_convolution_with_an_infinite_weight(torch):
    x, w = torch.ones(1, 1, 8, 8, requires_grad=True), torch.ones(1, 1, 3, 3)
    w[0, 0, 0, 0] = torch.inf
    results = tex.torch.op(lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 0))(x, w), torch.nn.functional.conv2d(x, w)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))

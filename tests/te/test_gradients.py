"""`te.gradient` on graphs of any kind, beside differences in float64."""

import os
import random

import numpy as np
import pytest

import tex
from tests.support.optimizers import light_c
from tests.support.running import on_every_target, refused
from tex import te, topi
from tex.arith.facts import Facts
from tex.arith.simplify import simplify
from tex.te.autodiff.rules import with_gradient
from tex.te.fallbacks import is_quick
from tex.te.tensor import producers_first
from tex.tir.expr import TRUE
from tex.tir.indices import with_values
from tex.tune.measure.samples import count_operations


def plain(inputs, outputs):
    with light_c():
        func = tex.build(te.create_schedule(outputs), [*inputs, *outputs])

    def call(*arrays, shapes):
        func(*arrays, *(results := [np.full(shape, np.nan) for shape in shapes]))
        return results

    return call


def check_gradient(inputs, Y, shapes=None, out_shape=None, fixed=()):
    """Along a random direction, the gradient gives what a central difference does."""
    rng, Head = np.random.default_rng(0), te.placeholder(Y.shape, Y.dtype, "Head")
    shapes, out_shape = shapes or [tuple(map(int, x.shape)) for x in inputs], out_shape or tuple(map(int, Y.shape))
    arrays, head = [rng.uniform(0.2, 0.9, shape) for shape in shapes], np.array(rng.normal(size=out_shape))
    others, values = [x for x, _ in fixed], [x for _, x in fixed]
    grads = te.gradient(Y, inputs, Head)
    got = plain([*inputs, *others, Head], grads)(*arrays, *values, head, shapes=shapes)
    forward = plain([*inputs, *others], [Y])
    for n, grad in enumerate(got):
        step = 1e-6 * rng.normal(size=shapes[n])
        moved = ([np.array(x + sign * step) if m == n else x for m, x in enumerate(arrays)] for sign in (1, -1))
        high, low = (forward(*x, *values, shapes=[out_shape])[0] for x in moved)
        np.testing.assert_allclose((grad * step).sum(), ((high - low) * head).sum() / 2, rtol=1e-5, atol=1e-12)
    return grads


def floats(*shape, name="X"):
    return te.placeholder(shape, "float64", name)


def random_index(choose, axes):
    """An index of those axes, with the size that holds it."""
    terms = [(choose([1, 1, 1, 2, 3, -1, -2]), var, extent) for var, extent in axes]
    low = sum(min(c * (extent - 1), 0) for c, _, extent in terms) - choose([0, 0, 1])
    index, size = sum(c * var for c, var, _ in terms) - low, sum(max(c * (n - 1), 0) for c, _, n in terms) - low + 1
    c = choose([2, 3, 4])
    return choose([(index, size + 1)] * 5 + [(index // c, size // c + 1), (index % c, c), (te.min(index, c), c + 1)])


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("TEX_TEST_SEEDS", "0:30").split(":"))))
@pytest.mark.thorough
def test_any_indices(seed):
    chance = random.Random(seed)
    shape = [chance.choice([1, 3, 4, 7]) for _ in range(chance.randint(1, 3))]
    taps = [te.reduce_axis((begin := chance.choice([0, 0, 1]), begin + chance.randint(1, 4))) for _ in range(seed % 3)]
    inputs = []

    def read(axes):
        pairs = [random_index(chance.choice, chance.sample(axes, min(len(axes), chance.randint(1, 2)))) for _ in "ab"]
        inputs.append(floats(*(size for _, size in pairs)))
        return inputs[-1](*(index for index, _ in pairs))

    def rule(*indices):
        axes = [*zip(indices, shape, strict=True), *((k - k.dom.min, int(k.dom.extent)) for k in taps)]
        value = read(axes) * read(axes)
        value = chance.choice([value, value, te.exp(value), te.if_then_else(axes[0][0] > axes[-1][0] - 1, value, 0)])
        return chance.choice([te.sum, te.sum, te.max])(value, axis=taps) if taps else value

    Y = te.compute(shape, rule)
    check_gradient(inputs, Y)


def test_every_function():
    names = "exp exp2 exp10 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan asin acos atan sinh cosh tanh asinh"
    ones = [getattr(tex.tir, name) for name in [*names.split(), "atanh", "floor", "abs"]]
    twos = [
        getattr(tex.tir, name) for name in ("power", "fmod", "hypot", "atan2", "copysign", "min", "max", "floormod")
    ]
    X, W = floats(5), floats(5, name="W")

    def rule(i):
        terms = [f(X[i]) for f in ones] + [f(X[i], W[i]) for f in twos] + [tex.tir.acosh(X[i] + 1), X[i] / W[i] - W[i]]
        return sum(term * (1 + n / 7) for n, term in enumerate(terms))

    check_gradient([X, W], te.compute((5,), rule))


def test_reducers_with_conditions_and_inits():
    X, W, k = floats(4, 6), floats(4, name="W"), te.reduce_axis((1, 6), "k")
    product = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype))
    parts = [
        te.compute((4,), lambda i, f=f: f(X[i, k] * 1.1, axis=k, where=k != i, init=W[i]))
        for f in (te.sum, te.min, te.max, product)
    ]
    triangle = te.compute((4,), lambda i: te.sum(X[i, j := te.reduce_axis((0, i + 1))] * W[j], axis=j))
    check_gradient([X, W], topi.elemwise_sum([*parts, triangle]))


def test_a_product_with_zeros_and_a_maximum_with_ties():
    X, x = floats(3, 3), np.array([[2, 0, 3], [0, 5, 0], [4, 4, 1]], "float64")
    grads = [te.gradient(topi.sum(f(X, 1)), X)[0] for f in (topi.prod, topi.max)]
    of_product, of_max = plain([X], grads)(x, shapes=[x.shape] * 2)
    np.testing.assert_array_equal(of_product, [[0, 6, 0], [0, 0, 0], [4, 4, 16]])
    np.testing.assert_array_equal(of_max, [[0, 0, 1], [0, 1, 0], [1, 0, 0]])


def test_a_maximum_over_a_triangle():
    X, a = floats(4, 4), te.reduce_axis((0, 4))
    b = te.reduce_axis((a, 4))
    (Grad,), x = te.gradient(te.compute((), lambda: te.max(X[a, b], axis=[a, b])), X), np.eye(4) * [0, 1, 0, 0]
    np.testing.assert_array_equal(plain([X], [Grad])(x, shapes=[x.shape])[0], x)


def test_symbolic_sizes():
    n, size = te.var("n"), te.var("size")
    X, W = floats(n, 2, size, size), floats(3, 2, 3, 3, name="W")
    Y = topi.nn.flatten(topi.conv2d_nchw(X, W, 2, 1))
    check_gradient([X, W], Y, [(2, 2, 6, 6), (3, 2, 3, 3)], (2, 27))


@on_every_target
def test_a_gathered_table(target):
    Table, Pick, Head = te.placeholder((5, 40)), te.placeholder((7,), "int32"), te.placeholder((7, 40))
    (Grad,) = te.gradient(te.compute((7, 40), lambda i, j: Table[Pick[i], j]), Table, Head)
    pick, head, want = (
        np.array([4, 0, 4, 4, 1, 0, 2], "int32"),
        np.arange(280, dtype="float32").reshape(7, 40),
        np.zeros((5, 40)),
    )
    np.add.at(want, pick, head)
    np.testing.assert_array_equal(tex.jit([Pick, Head], Grad, target)(pick, head), want)


@pytest.mark.parametrize(
    ("kernel", "stride", "groups", "most"), [(3, 1, 1, 1.2), (3, 2, 1, 2.2), (4, 2, 4, 1.3), (1, 2, 1, 1.1)]
)
def test_a_convolutions_gradients_cost_about_what_it_does(kernel, stride, groups, most):
    X, W = te.placeholder((2, 32, 28, 28)), te.placeholder((64, 32 // groups, kernel, kernel))
    Y = topi.conv2d_nchw(X, W, stride, (kernel - 1) // 2, groups=groups)
    for grad in te.gradient(Y, [X, W], te.placeholder(Y.shape)):
        assert count_operations([grad], {}) < most * count_operations([Y], {})
        sums = [op.reduction for op in producers_first([grad.op]) if getattr(op, "reduction", None) is not None]
        product = next(x.source[0] for x in sums if isinstance(x.source[0], tex.tir.Mul))
        assert [type(x) for x in product.children] == [tex.tir.ProducerLoad] * 2


def test_a_strided_convolutions_gradient_takes_only_the_taps_of_each_phase():
    X, W = te.placeholder((1, 4, 8, 8)), te.placeholder((5, 4, 3, 3))
    Y = topi.conv2d_nchw(X, W, 2, 1)
    (grad,) = te.gradient(Y, X, te.placeholder(Y.shape))
    (quick,) = (op for op in producers_first([grad.op]) if is_quick(op))
    axes = [x.var for x in quick.root_axes if x.var in quick.reduction.condition.variables]
    points = (dict(zip(axes, map(tex.tir.const, x), strict=True)) for x in np.ndindex(2, 2, 2, 2))
    assert sum(simplify(with_values(quick.reduction.condition, x), Facts()) is TRUE for x in points) == 9


@pytest.mark.parametrize("columns", [7, te.var("n")], ids=["constant", "symbolic"])
def test_an_operand_that_gathers_or_is_a_formula_has_its_gradient_summed_first(columns):
    T, S, W, Pick = floats(9, 6, name="T"), floats(6, name="S"), floats(6, columns), te.placeholder((20,), "int32")
    k, pick = te.reduce_axis((0, 6), "k"), np.random.default_rng(1).integers(0, 9, 20, "int32")
    Y = te.compute((20, columns), lambda i, j: te.sum(T[Pick[i], k] * S[k] * te.tanh(W[k, j]), axis=k), "Y")
    grads = check_gradient([T, S, W], Y, [(9, 6), (6,), (6, 7)], (20, 7), [(Pick, pick)])
    stages = [op for op in producers_first([x.op for x in grads]) if op.name == "Y.operand.grad"]
    assert sorted(int(op.shape[0]) for op in stages) == [6, 20]


def test_a_constant_index_gets_one_sum_and_not_one_for_each_element():
    X, k = floats(5, 8, 3), te.reduce_axis((0, 4), "k")
    (grad,) = check_gradient([X], te.compute((5, 8), lambda i, j: te.sum(te.sin(X[i, j, 2] * k), axis=k)))
    assert [op.output(0).ndim for op in producers_first([grad.op]) if getattr(op, "reduce_axis", ())] == [2]


def test_without_a_head_it_is_the_jacobian_and_it_can_be_taken_again():
    X, x = floats(3), np.array([1.0, 2, 3])
    Unused, Y = floats(2), te.compute((), lambda: X[0] * X[1] * X[1] * X[2])
    Grad, Zeros = te.gradient(Y, [X, Unused])
    (Hessian,) = te.gradient(Grad, X)
    grad, hessian, zeros = plain([X], [Grad, Hessian, Zeros])(x, shapes=[3, (3, 3), 2])
    assert (grad.tolist(), hessian.tolist(), zeros.tolist()) == (
        [12, 12, 4],
        [[0, 12, 4], [12, 6, 4], [4, 4, 0]],
        [0, 0],
    )


def test_a_guard_keeps_what_it_guards_from_the_gradient():
    X, x = floats(3), np.array([0, 4.0, -1])
    Y = te.compute((3,), lambda i: te.if_then_else(te.all(i > 0, X[i] > 0), te.sqrt(X[i]) * X[i - 1] + X[i], 0))
    assert plain([X], te.gradient(topi.sum(Y), X))(x, shapes=[3])[0].tolist() == [2, 1, 0]


def test_a_rule_of_the_users_own_is_preferred():
    X = floats(3)
    (Y,) = with_gradient("rounded", [X], [topi.round(X)], lambda outs, grads: [grads[0] * 2])
    assert plain([X], te.gradient(topi.sum(Y * X), X))(np.array([0.25, 1, 3]), shapes=[3])[0].tolist() == [0.5, 3, 9]


def test_a_kernel_that_only_adds_has_a_gradient():
    text = "bins[key[I], J] +=. (x[I, J] * x[I, 0]).when(I > 0, 0)"
    program = tex.einstein(text, {"bins": "float64[3, 2]", "x": "float64[5, 2]", "key": "int32[5]"})
    *inputs, Key = program.inputs
    fixed = [(Key, np.array([2, 0, 2, 1, 2], "int32"))]
    check_gradient(inputs, program.outputs[0], fixed=fixed)

    Table = floats(3)
    (Grad,) = te.gradient(te.compute((), lambda: Table[Key[0]] * Table[Key[0]] * Table[Key[1]]), Table)
    check_gradient([Table], Grad, fixed=fixed)


def test_what_has_no_gradient_is_named():
    X = floats(3)
    Y = te.extern((3,), [X], lambda ins, outs: tex.tir.call_packed("f", ins[0], outs[0]), name="Opaque")
    with refused("no-gradient", "Opaque has no gradient"):
        te.gradient(Y + 1, X)
    with refused("no-gradient", "mine"):
        te.gradient(te.compute((3,), lambda i: tex.tir.call_pure_extern("float64", "mine", X[i])), X)
    with refused("bad-shape", "head"):
        te.gradient(X + 1, X, floats(4))
    assert len(te.gradient(Y * (W := floats(3)), W)) == 1

"""Indices that come from data are tested by default. A bad one touches nothing, and raises."""

from types import SimpleNamespace

import numpy as np
import pytest

import tex
from tests.support.running import on_every_target, refused
from tex import te, tir

each = pytest.mark.parametrize
TABLE = np.arange(50 * 20, dtype="float32").reshape(50, 20)


def like(*arrays):
    return [
        te.placeholder(x.shape, str(x.dtype), name) for x, name in zip(arrays, ["Table", "Keys", "W"], strict=False)
    ]


def rows(Table, Keys):
    return te.compute((Keys.shape[0], 20), lambda i, j: Table[Keys[i], j]), lambda t, k: t[k]


def elements(Table, Keys):
    return te.compute(Keys.shape, lambda i: Table[Keys[i], 3] * 2), lambda t, k: t[k, 3] * 2


def twice(Table, Keys):
    return te.compute(Keys.shape, lambda i: Table[Keys[Keys[i] % 67], 0]), lambda t, k: t[k[k % 67], 0]


def bags(Table, Keys):
    k = te.reduce_axis((0, 67))
    return te.compute((20,), lambda j: te.sum(Table[Keys[k], j], axis=k)), lambda t, keys: t[keys].sum(0)


def products(Table, Keys):
    k = te.reduce_axis((0, 20))
    Y = te.compute((67, 3), lambda i, j: te.sum(Table[Keys[i], k] * (Table[j, k] % 2), axis=k))
    return Y, lambda t, keys: t[keys] @ (t[:3] % 2).T


def gradient(Table, Keys):
    Y = te.compute((67, 20), lambda i, j: Table[Keys[i], j])
    (Slope,) = te.gradient(Y, [Table], te.compute(Y.shape, lambda i, j: 1.0))
    return Slope, lambda t, k: np.bincount(k, minlength=50)[:, None] * np.ones(20)


@on_every_target
@each("dtype, bad", [("int32", [-1, 50, -(2**31)]), ("int64", [2**32 + 1, -(2**63)])])
@each("program", [rows, elements, twice, bags, products, gradient])
def test_a_bad_index_is_named(target, program, dtype, bad):
    keys = (np.arange(67) * 7 % 50).astype(dtype)
    Y, reference = program(*(inputs := like(TABLE, keys)))
    func = tex.jit(inputs, Y, target)
    for value, place in zip(bad, (0, 35, 66) if program is not twice else (7, 14, 21), strict=False):
        with refused("index-out-of-bounds", f"Table.* outside its shape .*index 0 was {value}"):
            func(TABLE, np.where(np.arange(67) == place, value, keys).astype(dtype))
    np.testing.assert_array_equal(func(TABLE, keys), reference(TABLE, keys))


def test_the_test_of_a_row_stands_outside_its_vectors():
    Y, _ = rows(*(inputs := like(TABLE, np.zeros(67, "int64"))))
    source = tex.jit(inputs, Y).module.get_source()
    assert "load_f32x" in source.partition("__builtin_expect(!(Keys[i]")[2].partition("} else {\n")[2]
    assert "faults" not in tex.jit(inputs, Y, checked=False).module.get_source()


@each(
    "rule",
    [
        lambda T, key: T[te.min(te.max(key, 0), 49), 0],
        lambda T, key: T[key % 50, key & 7],
        lambda T, key: te.if_then_else(te.all(key >= 0, key < 50), T[key, 0], 0.0),
        lambda T, key: te.if_then_else(te.any(key + 1 < 0, key + 1 > 49), 0.0, T[key + 1, 0]),
    ],
)
def test_an_index_that_the_rule_keeps_inside_needs_no_test(rule):
    Table, Keys = like(TABLE, np.zeros(5, "int32"))
    Y = te.compute((5,), lambda i: rule(Table, Keys[i]))
    assert "fault" not in str(tex.lower(te.create_schedule(Y.op)))


def test_a_guard_that_wraps_is_no_proof():
    Table, Keys = inputs = like(TABLE, keys := np.array([2**30], "int32"))
    Y = te.compute(
        (1,), lambda i: te.if_then_else(te.all(Keys[i] * 4 >= 0, Keys[i] * 4 < 50), Table[Keys[i] * 4, 0], 0)
    )
    with refused("index-out-of-bounds", f"was {2**32}"):
        tex.jit(inputs, Y)(TABLE, keys)


@on_every_target
def test_an_index_that_is_not_used_may_be_anything(target):
    Table, Keys = inputs = like(TABLE, keys := np.resize(np.array([3, -100, 49], "int32"), 40))
    for shape, rule in [((40,), lambda i: (i, 0)), ((40, 20), lambda i, j: (i, j))]:

        def element(*indices, rule=rule):
            i, j = rule(*indices)
            return te.if_then_else(Keys[i] != -100, Table[Keys[i], j], -1.0)

        got = tex.jit(inputs, te.compute(shape, element), target)(TABLE, keys).reshape(40, -1)
        np.testing.assert_array_equal(got, np.where(keys[:, None] < 0, -1, TABLE[keys % 50, : got.shape[1]]))


def test_a_clamp_into_an_empty_tensor():
    n = te.var("n")
    Table, Keys = te.placeholder((n,), name="Table"), te.placeholder((9,), "int32")
    func = tex.jit([Table, Keys], te.compute((9,), lambda i: Table[te.max(te.min(Keys[i], n - 1), 0)]))
    with refused("index-out-of-bounds", "Table"):
        func(np.zeros(0, "float32"), np.zeros(9, "int32"))


@on_every_target
def test_limits_that_are_data(target):
    Values, Starts = inputs = [te.placeholder((te.var("n"),), name="Values"), te.placeholder((4,), "int32")]
    Sums = te.compute((3,), lambda i: te.sum(Values[k := te.reduce_axis((Starts[i], Starts[i + 1]))], axis=k))
    func, ones = tex.jit(inputs, Sums, target), np.ones(3000, "float32")
    np.testing.assert_array_equal(func(ones, np.array([0, 5, 5, 3000], "int32")), [5, 0, 2995])
    np.testing.assert_array_equal(func(ones[:0], np.array([7, 7, 7, 7], "int32")), 0)
    for starts, value in (([0, 5, 5, 3001], 3000), ([-1, 5, 5, 9], -1)):
        with refused("index-out-of-bounds", f"Values .* was {value}"):
            func(ones, np.array(starts, "int32"))


@pytest.mark.thorough
def test_a_gather_under_a_long_chain_of_inlined_stencils():
    Table, Keys = inputs = like(TABLE, keys := np.arange(30, dtype="int32"))
    stages, want = [te.compute((30,), lambda i: Table[Keys[i], 1])], TABLE[keys, 1]
    for _ in range(20):
        X, padded = stages[-1], np.pad(want, 1)
        left, right = (
            lambda i, d=d, X=X: te.if_then_else(te.all(i + d >= 0, i + d < 30), X[i + d], 0) for d in (-1, 1)
        )
        stages.append(te.compute((30,), lambda i: te.max(left(i), right(i))))  # noqa: B023
        want = np.maximum(padded[:-2], padded[2:])
    s, got = te.create_schedule(stages[-1].op), np.empty(30, "float32")
    for stage in stages[:-1]:
        s[stage].compute_inline()
    func = tex.build(s, [*inputs, stages[-1]])
    func(TABLE, keys, got)
    np.testing.assert_array_equal(got, want)
    with refused("index-out-of-bounds", "was 50"):
        func(TABLE, keys + 21, got)


@each("way", ["update", "feeder", "copy"])
def test_a_scan_cannot_read_a_row_that_is_not_written_yet(way):
    Parent, State = te.placeholder((6,), "int32"), te.placeholder((6, 2), name="State")
    Doubled = te.compute((6, 2), lambda t, j: State[t, j] * 2, name="Doubled")
    Fetched = te.compute((6, 2), lambda t, j: State[Parent[t], j] * 2, name="Fetched")
    rules = {
        "update": lambda t, j: State[Parent[t], j] * 2,
        "feeder": lambda t, j: Fetched[t, j],
        "copy": lambda t, j: Doubled[Parent[t], j],
    }
    Tree = te.scan(te.compute((1, 2), lambda _, j: 1.0), te.compute((6, 2), rules[way]), State)
    func, got = tex.build(te.create_schedule(Tree.op), [Parent, Tree]), np.empty((6, 2), "float32")
    func(np.array([99, 0, 1, 0, 2, 4], "int32"), got)
    np.testing.assert_array_equal(got[:, 0], [1, 2, 4, 2, 8, 16])
    with refused("index-out-of-bounds", "had not computed yet: the row was 3"):
        func(np.array([0, 0, 1, 3, 2, 4], "int32"), got)


@on_every_target
def test_statements_from_the_ir_builder_are_tested_too(target):
    def write(ins, outs):
        ib = tir.ir_builder.create()
        keys, out, i = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0]), te.thread_axis("threadIdx.x")
        if target != "c":
            ib.scope_attr(i, "thread_extent", 1)
        with ib.for_range(0, 4) as k:
            out[keys[k]] = k
        return ib.get()

    Out = te.extern((4,), [Keys := te.placeholder((4,), "int32")], write, "Out")
    func = tex.jit([Keys], Out, target)
    np.testing.assert_array_equal(func(np.array([3, 2, 1, 0], "int32")), [3, 2, 1, 0])
    with refused("index-out-of-bounds", "wrote Out outside its shape .* was 4"):
        func(np.array([0, 1, 4, 2], "int32"))


def test_a_scatter_outside_its_tensor_writes_nothing_there():
    program = tex.einstein("bins[key[I]] +=. 1", {"bins": "int32[4]", "key": "int32[2]"})
    count, memory = tex.jit(program.inputs, program.outputs), np.zeros(8, "int32")
    with refused("index-out-of-bounds", "bins .* was 5"):
        count(np.zeros(4, "int32"), np.array([0, 5], "int32"), out=memory[:4])
    np.testing.assert_array_equal(memory, [1, 0, 0, 0, 0, 0, 0, 0])


HUGE = {
    "a stride": lambda m, k, j: k * 4 + j,
    "an offset": lambda m, k, j: k + j,
    "an offset from the end": lambda m, k, j: m.max(k, 0) + 7 - j,
    "a clamp of a product": lambda m, k, j: m.min(m.max(k, 0) * 2, 9),
    "a clamp of a square": lambda m, k, j: m.min(k * k, 9) + j,
}


@each("target", ["c", "cuda"])
@each("name", HUGE)
def test_an_index_beyond_64_bits_wraps_as_in_numpy(target, name):
    Table, Keys = te.placeholder((te.var("n"),), name="Table"), te.placeholder((1,), "int64")
    func = tex.jit([Table, Keys], te.compute((8,), lambda j: Table[HUGE[name](te, Keys[0], j)]), target)
    table, numpy = TABLE.ravel(), SimpleNamespace(min=np.minimum, max=np.maximum)
    for key in 3, 2**63 - 1, 2**63 - 2**40, 2**61 + 2**58, 2**62, -(2**63), 4_000_000_000:
        keys = np.array([key])
        places = HUGE[name](numpy, keys, np.arange(8)) + np.zeros(8, int)
        if ((places >= 0) & (places < table.size)).all():
            np.testing.assert_array_equal(func(table, keys), table[places])
        else:
            with refused("index-out-of-bounds", "Table"):
                func(table, keys)


def test_a_models_error_has_the_names_of_its_tensors():
    Y, _ = rows(*(inputs := like(TABLE, keys := np.full(67, 50))))
    with refused("index-out-of-bounds", "read Table outside .* was 50"):
        tex.Graph(inputs[1:], [Y], {inputs[0]: TABLE}).compile()(keys)

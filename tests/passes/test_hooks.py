"""A pass, an intrinsic and a target, each added from outside the package."""

import re

import numpy as np
import pytest

import tex
from tests.support.running import check, numbers, on_every_target, refused, spread
from tex import te, tir
from tex.tir.stmt_functor import ir_transform, post_order_visit, substitute
from tex.transform import PassContext

A, a = te.placeholder((24,), name="A"), numbers(24)


def program(rule=lambda x: x + 1, target="c"):
    B = te.compute((24,), lambda i: rule(A[i]), name="B")
    s = te.create_schedule(B.op)
    spread(s[B], B.op.axis[0], target)
    return s, [A, B]


def with_passes(*steps):
    return PassContext(config={"tir.add_lower_pass": list(steps)})


def rewriting(f, kind):
    return tir.transform.prim_func_pass(lambda func, mod, ctx: func.with_body(ir_transform(func.body, None, f, [kind])))


def test_a_pass_rebuilds_the_loops_that_a_pragma_marks():
    def backwards(note):
        loop = note.body
        step = te.var("step")
        return tir.For(step, 0, 4, tir.ForKind.VECTORIZED, substitute(loop.body, {loop.loop_var: 3 - step}))

    s, args = program()
    s[args[1]].pragma(s[args[1]].leaf_iter_vars[1], "backwards")
    with with_passes((1, rewriting(backwards, "tir.AttrStmt"))):
        assert "for step in vectorized(4)" in str(tex.lower(s, args))
        check(s, args, [a], a + 1)


def test_passes_run_by_phase_and_level():
    order = []

    @tir.transform.prim_func_pass(opt_level=0)
    class Noting:
        def __init__(self, word):
            self.word = word

        def transform_function(self, func, mod, ctx):
            order.append((self.word, list(mod), ctx.opt_level))
            return func

    too_bold = tir.transform.prim_func_pass(lambda *_: order.append("bold"), opt_level=3)
    with with_passes((2, Noting("second")), (1, too_bold), (0, Noting("first"))):
        tex.lower(*program())
    assert order == [("first", ["main"], 2), ("second", ["main"], 2)]


def test_a_lowered_module_is_walked_rewritten_and_built():
    lowered, extents = tex.lower(*program()), []
    post_order_visit(lowered, lambda node: isinstance(node, tir.For) and extents.append(node.extent.value))
    assert extents == [4, 6]
    subtracting = rewriting(lambda x: tir.Sub(x.a, x.b) if x.dtype == "float32" else None, "Add")
    out = np.empty_like(a)
    tex.build(subtracting(lowered))(a, out)
    np.testing.assert_array_equal(out, a - 1)


def test_what_preorder_replaces_is_not_entered():
    x, seen = te.var("x"), []
    result = ir_transform((x + 1) * x, lambda node: 5 if isinstance(node, tir.Add) else None, seen.append)
    assert (str(result), len(seen)) == ("5 * x", 2)


def test_mistakes_in_passes_are_refused():
    with refused("undefined-name", "i.outer"), with_passes((1, rewriting(lambda loop: loop.body, "For"))):
        tex.build(*program())
    with refused("bad-argument", "returned NoneType"), with_passes((1, tir.transform.Apply(lambda f: None))):
        tex.lower(*program())
    with refused("bad-argument", "not a pass"):
        with_passes((1, print))
    with refused("unknown-name", "tir.add_lower_pass"):
        PassContext(config={"tir.add_lower_passes": []})


@on_every_target
def test_an_intrinsic_has_a_rule_for_each_target(target):
    tex.ir.register_op_attr("tir.test_bend", "TCallEffectKind", tir.CallEffectKind.Pure)
    tex.ir.register_intrin_lowering("tir.test_bend", "default", f=lambda call: te.abs(call.args[0]))
    tex.ir.register_intrin_lowering("tir.test_bend", "opencl", f=lambda call: call)

    @tex.ir.register_intrin_lowering("tir.test_bend", target="cuda")
    def on_cuda(call):
        assert call.op.name == "tir.test_bend"
        return tir.call_pure_extern("float32", "fabsf", call.args[0]) * 2

    s, args = program(lambda x: tir.call_intrin(x.dtype, "tir.test_bend", x), target)
    check(s, args, [a], abs(a) * (2 if target == "cuda" else 1), target=target)


def test_an_intrinsic_without_a_rule_is_refused():
    with refused("unknown-name", "did you mean 'exp'"):
        tir.call_intrin("float32", "tir.expp", 1.0)
    tex.ir.register_op_attr("tir.test_bare", "TCallEffectKind", tir.CallEffectKind.Pure)
    with refused("bad-target", "c has no rule for the intrinsic test_bare"):
        tex.build(*program(lambda x: tir.call_intrin("float32", "tir.test_bare", x)), "c")


@pytest.mark.parametrize("like", ["c", "cuda"])
def test_a_target_has_its_own_options_passes_and_rules(like):
    def doubling(stmt):
        return ir_transform(stmt, None, lambda store: store.replace(value=store.value * 2), ["BufferStore"])

    tex.target.register_target("test_chip", like, options=["banks"], passes=[doubling])
    tex.ir.register_intrin_lowering("tir.floor", "test_chip", f=lambda call: te.floor(call.args[0]) + 10)
    s, args = program(te.floor, like)
    func, out = tex.build(s, args, "test_chip -banks=4"), tex.nd.empty(24, device=tex.device(like))
    func(tex.nd.array(a, tex.device(like)), out)
    np.testing.assert_array_equal(out.numpy(), (a + 10) * 2)
    check(s, args, [a], a, target=like)


def test_a_target_brings_a_back_end_of_its_own():
    def interpreter(function, target):
        def value(x, names):
            if isinstance(x, tir.BufferLoad):
                return names[x.buffer][tuple(value(index, names) for index in x.indices)]
            if isinstance(x, tir.Var | tir.IntImm | tir.FloatImm):
                return names[x] if isinstance(x, tir.Var) else x.value
            return type(x).evaluate(value(x.a, names), value(x.b, names))

        def run(stmt, names):
            if isinstance(stmt, tir.For):
                for step in range(value(stmt.extent, names)):
                    run(stmt.body, names | {stmt.loop_var: step})
            else:
                names[stmt.buffer][tuple(value(index, names) for index in stmt.indices)] = value(stmt.value, names)

        return lambda *arrays: run(function.body, dict(zip(function.params, arrays, strict=True)))

    tex.target.register_target("test_python", build=interpreter)
    out = np.empty_like(a)
    tex.build(*program(), "test_python")(a, out)
    np.testing.assert_array_equal(out, a + 1)


def test_fused_loops_print_with_short_names_and_keep_their_own():
    A = te.placeholder((4, 6, 2, 3), name="A")
    B = te.compute(A.shape, lambda i, j, row, column: A[i, j, row, column] + 1, name="B")
    s = te.create_schedule(B.op)
    i, j, row, column = B.op.axis
    tiles = s[B].tile(i, j, 2, 3)
    s[B].fuse(*tiles[:2]), s[B].fuse(*tiles[2:]), s[B].split(s[B].fuse(row, column), 2)
    lowered, seen = tex.lower(s, [A, B]), []
    assert re.findall(r"for (\S+)", str(lowered)) == ["i.j.fused", "i.j.fused_1", "fused.outer", "fused.inner"]
    tir.stmt_functor.post_order_visit(lowered.body, lambda x: isinstance(x, tir.For) and seen.append(x.loop_var.name))
    assert seen[1:] == ["row.column.fused.outer", "i.inner.j.inner.fused", "i.outer.j.outer.fused"]
    func, a, b = tex.build(lowered), np.arange(144, dtype="float32").reshape(4, 6, 2, 3), np.empty(A.shape, "float32")
    func(a, b)
    np.testing.assert_array_equal(b, a + 1)
    assert "row_column" not in func.get_source()

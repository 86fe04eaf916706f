"""What an operator says of itself: `check`, `explain`, schedules that are handed back, and the notice of a build."""

import logging
import pickle

import numpy as np
import pytest

import tex
from tests.frontend.test_varying import Op as PlainOp
from tex import te, topi
from tex.frontend.operators import notices
from tex.frontend.operators.calls import TensorSpec, taken_apart
from tex.frontend.operators.graphs import floats_among
from tex.frontend.operators.inspection import costs
from tex.frontend.operators.inspection.examples import Example
from tex.runtime.call.marks import listening


class Op(PlainOp):
    """All its floats require gradients."""

    def _example(self, args, named):
        arrays, forms = taken_apart(args, named, lambda x: isinstance(x, np.ndarray), lambda x: x)
        specs = tuple(TensorSpec(x.shape, tex.dtype.as_dtype(x.dtype.name)) for x in arrays)
        return Example(self.operator(forms), specs, "cpu", arrays, floats_among(specs))


@pytest.fixture(autouse=True)
def known_roofline(monkeypatch):
    monkeypatch.setattr(costs, "_peak_flops", lambda *_: 1e12)
    monkeypatch.setattr(costs, "_bandwidth", lambda *_: 1e12)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


def layer(x, w):
    k = te.reduce_axis((0, x.shape[1]), name="k")
    product = te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(x[i, k] * w[k, j], k), name="product")
    return te.compute(product.shape, lambda i, j: te.sin(product[i, j]), name="wave")


def function_of(script):
    """Do what a user does who copies a script into a program."""
    exec(script, names := {"te": te})
    return names.get("forward") or names["backward"]


# check


def test_check_reports_the_result_and_each_gradient():
    report = Op(layer).check(normal(5, 7), normal(7, 3))
    assert [x.name for x in report.agreements] == ["wave", "the gradient of x", "the gradient of w"]
    assert all(0 < x.error < 1e-5 < x.tolerance < 1e-3 for x in report.agreements)
    assert repr(report).startswith("layer agrees with its formula in float64\n  wave ")


def test_check_widens_the_casts_in_a_formula():
    def through_halves(x):
        return te.compute(x.shape, lambda i: x[i].astype("float16").astype("float32"), name="y")

    x = np.array([1, 1e6], "float32")
    with pytest.raises(tex.TexError, match=r"y\[1\] is inf, and should be 1000000.0"):
        Op(through_halves).check(x)


def test_check_catches_a_wrong_intrinsic():
    def doubled(x):
        y, part = te.compute(x.shape, lambda i: x[i] * 2, name="y"), te.placeholder((4,))

        def wrong(ins, outs):
            builder = tex.tir.ir_builder.create()
            source, result = map(builder.buffer_ptr, (*ins, *outs))
            with builder.for_range(0, 4) as i:
                result[i] = source[te.min(i, 2)] * 2
            return builder.get()

        s, rule = te.create_schedule(y.op), te.compute((4,), lambda i: part[i] * 2)
        intrinsic = te.decl_tensor_intrin(rule.op, wrong, default_buffer_params={"offset_factor": 1})
        s[y].tensorize(s[y].split(y.op.axis[0], 4)[1], intrinsic)
        return s, [x, y]

    with pytest.raises(tex.TexError, match=r"y\[3\] is 4.0, and should be 6.0") as error:
        Op(doubled).check(np.arange(8, dtype="float32"))
    assert error.value.kind == "results-differ"


def test_check_counts_what_is_not_finite_in_the_formula_too():
    op = Op(lambda x: te.compute(x.shape, lambda i: te.sqrt(x[i] * x[i]) + te.log(x[i]), name="y"))
    report = op.check(np.array([0, 1, 2], "float32"))
    assert [(x.nans, x.infinities) for x in report.agreements] == [(0, 1), (1, 0)]
    assert all(x in repr(report) for x in ("itself gives NaN", "1 of 3 elements are NaN", "te.sqrt(x + 1e-12)"))
    assert str(op.check(np.full(3, -1, "float32")).agreements[0]) == "3 of 3 elements are NaN"
    assert "NaN" not in repr(op.check(np.ones(3, "float32")))


def with_bprop(slope):
    def bprop(x, out, dout):
        return (te.compute(x.shape, lambda i: dout[i] * slope(x[i], i)),)

    return Op(
        tex.Custom(lambda x: te.compute(x.shape, lambda i: te.max(x[i], 0) * (x[i] + 1)), func_type="te", bprop=bprop)
    )


def test_check_takes_a_right_bprop_at_a_kink_and_finds_one_wrong_element():
    x = np.concatenate([np.zeros(3), 1 + np.abs(normal(500))]).astype("float32")
    assert "finite differences" in repr(with_bprop(lambda x, i: te.if_then_else(x > 0, 2 * x + 1, 0)).check(x))
    with pytest.raises(tex.TexError, match=r"the gradient of \w+\[321\] is \S+, and should be"):
        with_bprop(lambda x, i: te.if_then_else(x > 0, 2 * x + te.if_then_else(i == 321, 0, 1), 0)).check(x)


def recurrence(gates, x):
    state = te.placeholder(x.shape, x.dtype)
    first = te.compute((1, x.shape[1]), lambda _, j: x[0, j])
    return te.scan(first, te.compute(x.shape, lambda t, j: te.tanh(gates[t, j]) * state[t - 1, j] + x[t, j]), state)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("definition", "arguments"),
    [
        (recurrence, [normal(9, 4), normal(9, 4)]),
        (lambda x, i: topi.take(x, i, 0), [normal(9, 4), np.array([1, 1, 8], "int32")]),
        (lambda x, t: topi.nn.softmax(x * t), [normal(9, 40, dtype="float16"), 0.3]),
        (lambda x: (topi.argmax(x, 1), topi.max(x, 1)), [normal(9, 4)]),
    ],
)
def test_check_passes_what_is_right(definition, arguments):
    assert all(x.error <= x.tolerance for x in Op(definition).check(*arguments).agreements)


# explain, and schedules that are handed back


@pytest.fixture(scope="module")
def large():
    return normal(96, 256) / 16, normal(256, 128)


@pytest.mark.thorough
def test_explain_and_hand_back_both_passes(large):
    op, (x, w) = Op(layer, dynamic={"x": 0}), large
    explanation = op.explain(x, w)
    assert explanation.variables == {"n": 96}
    assert explanation.saved == [("product", 96 * 128 * 4)]
    assert 1 <= sum(y.operations for y in explanation.forward.kernels) / (2 * 96 * 256 * 128) < 1.2
    assert all(y.seconds > 0 and 0 < y.share <= 1 for own in explanation.passes for y in own.kernels)
    assert explanation.backward.scratch
    assert "def backward(outputs, gradients=['x', 'w']" in repr(explanation)

    forward, backward = (function_of(own.script) for own in explanation.passes)
    edited = pickle.loads(pickle.dumps(Op(layer).with_schedule(forward).with_schedule(backward=backward)))
    for rows in (3, 5, 7):  # at which nothing would be saved
        np.testing.assert_allclose(edited(x[:rows], w), np.sin(x[:rows] @ w), atol=1e-5)
    assert len(edited.graphs) == 2
    assert len(edited.check(x[:7], w).agreements) == 3
    assert [own.script for own in edited.explain(x[:7], w).passes] == ["", ""]


def test_a_kernel_includes_the_sum_into_its_local_cache():
    def totals(x):
        k = te.reduce_axis((0, 100))
        total = te.compute((4,), lambda j: te.sum(te.exp(x[k, j]), k), name="total")
        s = te.create_schedule(total.op)
        s.cache_write(total, "local")
        return s, [x, total]

    op, x = Op(totals), normal(100, 4)
    explanation = op.explain(x)
    (kernel,) = explanation.forward.kernels
    assert (kernel.stage, kernel.operations, kernel.nbytes) == ("total", 400 * 31, x.nbytes + 16)
    assert not explanation.forward.scratch
    (module,) = op.kernel(x)[0].graph.modules.values()
    assert "exp" in module.get_source().partition('"total"')[2].partition('""')[0]  # between its marks
    assert repr(explanation).count(" in all\n") == 2
    assert repr(explanation).index("backward pass, ", 200) < repr(explanation).index("def backward")


def test_options_alone_give_a_decorator():
    op = Op(dynamic={"x": 0}, name="twice")(lambda x: x * 2)
    assert all((op(np.ones(n, "float32")) == 2).all() for n in (2, 3))
    assert (op.__name__, op.builds) == ("twice", 1)


def test_a_script_that_needs_numbers_is_built_for_each_size():
    def forward(outputs):
        s = te.create_schedule(outputs)
        s[outputs[0]].split(outputs[0].op.axis[0], nparts=int(outputs[0].shape[0]))
        return s

    op = Op(lambda x: x + 1).with_schedule(forward)
    assert all((op(np.ones(n, "float32")) == 2).all() for n in (2, 3, 4))
    assert len(op.graphs) == 3


def three_stages(outputs):
    s = te.create_schedule(outputs)
    _, _, _ = s.stages
    return s


@pytest.mark.parametrize(
    ("scripts", "message"),
    [
        ({"forward": three_stages}, "(?s)forward pass does not fit.*stages are now x, w, product, wave.*explain"),
        ({"backward": three_stages}, "backward pass does not fit"),
        ({"forward": lambda outputs: None}, "return s"),
        ({"backward": lambda outputs, saved=("prodcut",): None}, "(?i)did you mean .?product"),
        ({"forward": "def forward(outputs): ..."}, "runs no text"),
    ],
)
def test_a_script_that_does_not_fit(scripts, message):
    with pytest.raises(tex.TexError, match=message):
        Op(layer).with_schedule(**scripts).check(normal(5, 7), normal(7, 3))


def test_explain_escapes_names_and_leaves_out_emulated_times():
    name = "<script>&"
    op = Op(lambda x: te.compute(x.shape, lambda i: x[i] + 1, name=name), name=name, target="cuda")
    explanation = op.explain(np.ones(4, "int32"))
    assert "<script>" not in explanation._repr_html_()
    assert "&lt;script&gt;&amp;" in explanation._repr_html_()
    assert ("roofline" in repr(explanation)) is not tex.cuda().emulated


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_stages_announce_themselves_and_name_their_kernels(target):
    op = Op(lambda x: (topi.sum(x, 0), te.compute(x.shape, x, name="copy")), target=target, name="both")
    op(x := normal(3, 5))
    (module,), heard = op.kernel(x)[0].graph.modules.values(), []
    with listening(module.entry_func, heard.append):
        np.testing.assert_allclose(op(x), x.sum(0), rtol=1e-5)
    op(x)
    assert heard[-2:] == ["copy", ""]
    assert heard.count("") == 1
    assert all("both_copy_kernel" in x.get_source() for x in module.imported_modules)


# The notice


def test_a_slow_build_says_why_once_for_each_reason(monkeypatch, caplog):
    op = Op(lambda x, p: x * int(p), name="scale")
    monkeypatch.setattr(notices, "PATIENCE", 0)
    for rows, columns, p in [(32, 3, 2.0), (48, 3, 2.0), (17, 3, 2.0), (1, 3, 2.0), (5, 3, 2.0), (5, 4, 2.0)]:
        op(normal(rows, columns), p)
    for p in (3.0, 4.0, 3):
        op(x := normal(5, 4), p)
    op.check(x, 3)
    assert {x[:2] for x in caplog.record_tuples} == {("tex", logging.WARNING)}
    first, *others = (x.removeprefix("tex is building scale ") for x in caplog.messages)
    assert first.startswith("on its first call.\n")
    assert "setLevel" in first
    assert others == [
        "so that dimension 0 of x can vary from now on (from [32, 3] to [48, 3]).",
        "because a size is no longer a multiple of 16 (from [48, 3] to [17, 3]).",
        "because a size of 0 or 1 needs a build of its own (from [17, 3] to [1, 3]).",
        "so that dimension 1 of x can vary from now on (from [5, 3] to [5, 4]).",
        "because a float has changed, whose number the definition tests or pins (from 2.0 to 3.0).",
        "because a constant argument has changed.",
        "for its gradient, because a constant argument has changed.",
    ]


@pytest.mark.thorough
def test_the_tiny_gradients_behind_a_sharp_softmax_are_no_fault():
    def attention(q, v, bias):
        return topi.matmul(topi.nn.softmax(topi.nn.dense(q, q) / 8 + bias), v)

    report = Op(attention).check(normal(24, 8), normal(24, 16), 14 * np.eye(24, k=-1, dtype="float32"))
    assert len(report.agreements) == 4

"""What each object shows in a notebook."""

import html
import pickle
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import tex
from tests.support.notebooks import execute, text_of
from tests.support.running import refused
from tex import te, topi
from tex.display import markup
from tex.display.code import Code
from tex.display.order import find_order
from tex.display.outline import Outline

HOSTILE = '</pre><script>alert("x")</script> $a_b^c$ \\{ &amp; @ * 名\x1b\n'


def product(n=32, name="A"):
    A, B = te.placeholder((n, n), name=name), te.placeholder((n, n), name="B")
    k = te.reduce_axis((0, n), "k")
    return A, B, te.compute((n, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")


def in_blocks(A, B, C):
    s = te.create_schedule(C.op)
    Sums = s.cache_write(C, "local")
    Slice = s.cache_read(A, "shared", [Sums])
    loops = s[C].tile(*C.op.axis, 8, 4)
    for loop, tag in zip(loops, ["blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"], strict=True):
        s[C].bind(loop, te.thread_axis(tag))
    s[Sums].compute_at(s[C], loops[-1])
    s[Slice].compute_at(s[Sums], s[Sums].split(s[Sums].op.reduce_axis[0], 16)[0])
    return s


def words(page):
    """The text of some HTML, which must be well formed."""
    return " ".join(filter(None, map(str.strip, ElementTree.fromstring(page).itertext())))


def formula(tensor):
    """Its first line, without the commands that only size things."""
    first = re.search(r"\\displaystyle (.*?) (\\\\\[4pt]|\\end\{array)", tensor._repr_latex_())[1]
    return re.sub(r"\\left|\\right", "", first)


# Formulas


X, Y, N = te.placeholder((9,), name="X"), te.placeholder((9,), name="Y"), te.placeholder((9,), "int32", name="N")
k = te.reduce_axis((2, 7), "k")


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        (lambda i: Y[i] + X[i] * 2, r"Y[i] + X[i] \cdot 2"),
        (lambda i: X[i] - (Y[i] - 1), r"X[i] - (Y[i] - 1)"),
        (lambda i: (X[i] + 1) * -Y[i], r"(X[i] + 1) \cdot (-Y[i])"),
        (lambda i: X[i] / (Y[i] / 0.1), r"\frac{X[i]}{\frac{Y[i]}{0.1}}"),
        (lambda i: X[i] - X[i] + 0.0, r"X[i] - X[i] + 0"),
        (lambda i: X[(i + 1) % 3] * 1e-9, r"X[(i + 1) \bmod 3] \cdot (1 \cdot 10^{-9})"),
        (lambda i: N[i] % (N[0] * 2), r"N[i] \bmod (N[0] \cdot 2)"),
        (lambda i: (N[i] & 3) + (N[i] << 1), r"(N[i] \mathbin{\&} 3) + (N[i] \ll 1)"),
        (lambda i: te.sqrt(te.abs(X[i])), r"\sqrt{|{X[i]}|}"),
        (lambda i: (X[i] + 1) ** Y[i], r"{(X[i] + 1)}^{Y[i]}"),
        (lambda i: te.max(X[i], -float("inf")), r"\operatorname{max}(X[i], -\infty)"),
        (lambda i: te.all(te.any(i < 1, i > 3), X[i] != 0), r"(i < 1 \lor i > 3) \land X[i] \ne 0"),
        (lambda i: te.sum(X[k] + Y[i], axis=k), r"\sum_{k=2}^{6} (X[k] + Y[i])"),
        (lambda i: te.sum(X[k], axis=k, init=Y[i]), r"Y[i] + \sum_{k=2}^{6} X[k]"),
        (lambda i: te.max(X[k], axis=k, where=k < i), r"\max_{k=2}^{6} \{X[k] \;\middle|\; k < i\}"),
        (
            lambda i: te.if_then_else(i < 1, 0.5, te.if_then_else(i < 2, X[i], Y[i])),
            r"\begin{cases} 0.5 & \text{if } i < 1 \\ X[i] & \text{if } i < 2 \\ Y[i] & \text{otherwise} \end{cases}",
        ),
    ],
)
def test_a_formula_reads_as_it_was_written(rule, wanted):
    assert formula(te.compute((9,), rule, name="Z")) == f"Z[i] = {wanted}"


def test_namesakes_are_told_apart_and_a_type_is_given():
    a, b = te.reduce_axis((0, 9)), te.reduce_axis((0, 9))
    Total = te.compute((), lambda: te.sum(X[a] * X[b], axis=[a, b]), name="T")
    assert formula(Total).endswith(r"X[\mathit{rv}] \cdot X[\mathit{rv\_1}]")
    assert formula(te.placeholder((te.var("n") + 1, 3), "int8", "P")) == r"P \in \mathrm{int8}^{(n + 1) \times 3}"


def test_a_reducer_is_known_by_what_it_does():
    times = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype), name="sum")
    Z = te.compute((9,), lambda i: times(X[k], axis=k, where=k < i), name="Z")
    assert r"\sum" not in Z._repr_latex_()
    assert "Z[…] = sum(…, X[k]) where k < i" in words(te.create_schedule(Z.op)._repr_html_())


def test_a_scan_is_its_recurrence():
    State = te.placeholder((9,), name="S")
    Twice = te.compute((9,), lambda t: State[t - 1] * 2, name="T")
    Z = te.scan(te.compute((1,), lambda t: X[0]), te.compute((9,), lambda t: Twice[t] + X[t]), State, name="Z")
    lines = re.findall(r"\\displaystyle (.*?) \\\\\[", Z._repr_latex_())
    assert lines == [
        r"Z[t] = X[0] \quad \text{for } t < 1",
        r"T[t] = Z[t - 1] \cdot 2",
        r"Z[t] = T[t] + X[t] \quad \text{for } t \ge 1",
    ]
    assert tex.einstein("t[I] = x[I] * 2; y[I] = t[I] + 1", {"x": "float32[4]"})._repr_latex_().count(" = ") == 2


def test_a_formula_that_is_too_long_says_so():
    assert "too long" in formula(te.compute((9,), lambda i: sum(X[i] * n for n in range(2, 5000))))
    value = X[0]
    for _ in range(60):
        value = value * value
    assert "too long" in formula(te.compute((), lambda: value))


# Code, diffs and passes


def test_highlighting_keeps_the_text():
    s = in_blocks(*(args := product()))
    lowered, func = tex.lower(s, args), tex.build(s, args, "cuda")
    kernels = func.imported_modules[0]
    texts = [(lowered, str(lowered)), (lowered.body, str(lowered.body)), (kernels, kernels.get_source())]
    for thing, text in [*texts, (Code(func.get_source(), "c"), func.get_source())]:
        assert "<span" in (page := thing._repr_html_())
        assert "".join(ElementTree.fromstring(page).itertext()) == text.rstrip("\n")
    assert "__global__" in words(func._repr_html_()).partition("the host's code")[0]


def test_a_lowered_function_is_copied_without_its_tensors():
    Z = te.compute((9,), lambda i: X[i], attrs={"anything": lambda: 1})
    lowered = tex.lower(te.create_schedule(Z.op))
    assert pickle.loads(pickle.dumps(lowered))._repr_html_() == lowered._repr_html_()


def test_a_diff_has_the_lines_that_changed():
    Z = te.compute((8,), lambda i: X[i] + 1, name="Z")
    s = te.create_schedule(Z.op)
    before = tex.lower(s)
    assert not tex.diff(before, s)
    s[Z].parallel(Z.op.axis[0])
    change = tex.diff(before, s)
    assert str(change).splitlines()[1:3] == ["-     for i in range(8):", "+     for i in parallel(8):"]
    assert (change.added, change.removed) == (1, 1)
    assert "+ for i in parallel" in words(change._repr_html_())
    assert str(tex.diff("if a:\n  b\nc", "if a:\n  b\n  c")).splitlines()[-2:] == ["- c", "+   c"]
    with refused("bad-argument", "diff of this Tensor"):
        tex.diff(Z, s)


@pytest.mark.parametrize(
    ("target", "name", "text"), [("c", "flatten_buffers", "* 32 + j"), ("cuda", "insert_barriers", "barrier()")]
)
def test_a_trace_has_each_pass(target, name, text):
    args = product()
    trace = tex.trace_passes(in_blocks(*args) if target == "cuda" else te.create_schedule(args[-1].op), args, target)
    assert text not in str(trace["loop_nest"])
    assert text in str(trace[name])
    assert re.search(rf"^\+.*{re.escape(text)}", str(trace.changes[name]), re.MULTILINE)
    assert name in words(trace._repr_html_())
    assert "flatten" not in trace
    with refused("unknown-name", "did you mean 'flatten_buffers'"):
        trace["flatten_buffer"]


def test_a_trace_has_the_users_passes_too():
    drop = tex.tir.transform.Apply(lambda f: f.with_body(tex.tir.Evaluate(0)))
    with tex.transform.PassContext(config={"tir.add_lower_pass": [(1, drop)]}):
        assert tex.trace_passes(te.create_schedule(product()[-1].op)).changes["own_passes"].removed == 5


# Pictures


def test_a_schedule_shows_its_loops_and_its_caches():
    shown = words(in_blocks(*product())._repr_html_()).partition("loops")[2]
    wanted = [
        "C global · float32[32, 32] · 4 KiB",
        "for i.outer < 4 blockIdx.y",
        "for j.inner < 4 threadIdx.x",
        "C.local local · float32[1, 1] · 4 B per thread",
        "for k.outer < 2 reduce",
        "A.shared shared · float32[8, 16] · 512 B per block",
        "for k.inner < 16 reduce",
    ]
    assert re.search(".*".join(map(re.escape, wanted)), shown), shown


def test_a_schedule_that_cannot_be_placed_is_drawn_all_the_same():
    P = te.compute((9,), lambda i: X[i] + 1, name="P")
    Q, R = te.compute((9,), lambda i: P[i], name="Q"), te.compute((9,), lambda i: P[i], name="R")
    s = te.create_schedule([Q.op, R.op])
    s[P].compute_at(s[Q], Q.op.axis[0])
    assert "R reads P outside that loop" in words(s._repr_html_())
    assert "is an input" in words(s[X]._repr_html_())


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_no_two_stages_overlap(target):
    Image, Weights = te.placeholder((1, 16, 16, 16)), te.placeholder((16, 16, 3, 3))
    Out = topi.nn.softmax(topi.nn.conv2d(Image, Weights, 1, 1, 1) + Image)
    s = tex.autoschedule.schedule.plan_for([Out], tex.target.Target(target), True, {}).schedule
    dataflow = ElementTree.fromstring(s._repr_html_()).find(".//{*}svg")
    boxes = [[float(x.get(key)) for key in ("x", "y", "width", "height")] for x in dataflow.findall(".//{*}rect")]
    assert len(boxes) == len(s.stages)
    for place, (x, y, width, height) in enumerate(boxes):
        assert -0.01 < x < x + width <= float(dataflow.get("width"))
        assert not any(x < u + w and u < x + width and y < v + h and v < y + height for u, v, w, h in boxes[:place])


def grid(s, tensor, part):
    order = find_order(Outline(s), s[tensor])
    return [[part(order.visits.get((y, x), [])) for x in range(order.columns)] for y in range(order.rows)]


@pytest.mark.parametrize("seed", range(6))
def test_the_order_is_that_of_the_built_kernel(seed):
    """A C function that counts its calls makes each element its own step."""
    counter = "static int calls; static inline int next(void) { return calls++; }"
    Z = te.compute(
        (5, 7), lambda i, j: tex.tir.call_extern("int32", "next"), attrs={"import_c": f"{counter} // {seed}"}
    )
    s, random = te.create_schedule(Z.op), np.random.default_rng(seed)
    for _ in range(3):
        loops = s[Z].leaf_iter_vars
        s[Z].split(loops[random.integers(len(loops))], int(random.integers(2, 5)))
        s[Z].reorder(*(s[Z].leaf_iter_vars[x] for x in random.permutation(len(loops) + 1)))
    s[Z].fuse(*s[Z].leaf_iter_vars[1:3])
    tex.build(s, [Z])(steps := np.empty((5, 7), "int32"))
    assert grid(s, Z, lambda visits: visits[0].step) == (steps - steps.min()).tolist()


def test_the_threads_are_those_of_the_built_kernel():
    tags = {tag: te.thread_axis(tag) for tag in ("blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.y")}
    bx, by, tx, ty = tags.values()
    Z = te.compute((5, 7), lambda i, j: tex.tir.call_pure_extern("int32", "who"), name="Z")
    s = te.create_schedule(Z.op)
    who = "__device__ int who() { return (blockIdx.y * 3 + blockIdx.x) * 100 + threadIdx.y * 2 + threadIdx.x; }"
    for loop, thread in zip(loops := s[Z].tile(*Z.op.axis, 2, 3), (by, bx, tx, ty), strict=True):
        s[Z].bind(loop, thread)
    s[Z].pragma(loops[0], "import_c", who)
    tex.build(s, [Z], "cuda")(owners := tex.nd.empty((5, 7), "int32", tex.cuda()))
    assert grid(s, Z, lambda visits: visits[0].block * 100 + visits[0].thread) == owners.numpy().tolist()


def test_the_order_shows_lanes_repeats_and_gaps():
    P = te.compute((6, 4), lambda i, j: X[i] + j, name="P")
    Q = te.compute((4, 4), lambda i, j: P[i, j] + P[i + 1, j], name="Q")
    s = te.create_schedule(Q.op)
    s[P].compute_at(s[Q], band := s[Q].split(Q.op.axis[0], 2)[0])
    s[Q].vectorize(Q.op.axis[1])
    s[Q].parallel(band)
    assert grid(s, P, len) == [[n] * 4 for n in (1, 1, 2, 1, 1, 0)]
    assert grid(s, Q, lambda visits: visits[0][:2]) == [[(step, task)] * 4 for task in (0, 1) for step in (0, 1)]
    assert "the order of P" in words(s[P]._repr_html_())
    assert "order" not in words(te.create_schedule(product(64)[-1].op)._repr_html_())


def test_the_order_heeds_idle_loops_and_store_predicates():
    Z = te.compute((1, 4), lambda i, j: X[j], name="Z")
    s = te.create_schedule(Z.op)
    for axis in Z.op.axis:
        s[Z].parallel(axis)
    assert grid(s, Z, lambda visits: visits[0].thread) == [[0, 1, 2, 3]]
    s = te.create_schedule(Z.op)
    s[Z].bind(Z.op.axis[1], thread := te.thread_axis("threadIdx.x"))
    s[Z].set_store_predicate(thread.var.equal(2))
    assert grid(s, Z, len) == [[0, 0, 1, 0]]


def test_a_stage_that_is_an_argument_is_drawn_whole():
    P = te.compute((8,), lambda i: X[i] + 1, name="P")
    Q = te.compute((4,), lambda i: P[2 * i], name="Q")
    s = te.create_schedule(Q.op)
    assert "P global · float32[7]" in words(tex.draw(s).svg())
    assert "P global · float32[8] · 32 B for i < 8" in words(tex.draw(s, [X, P, Q]).svg())


def test_a_picture_is_saved(tmp_path):
    picture = tex.draw(in_blocks(*product()))
    picture.save(tmp_path / "größe.svg")
    assert "A.shared" in words((tmp_path / "größe.svg").read_text("utf-8"))
    with refused("bad-argument", r"\.svg"):
        picture.save(tmp_path / "s.png")
    with refused("bad-argument", "cannot draw this Tensor"):
        tex.draw(X)


def test_colours_read_on_white_and_on_black():
    for colour in (*markup.PALETTE, markup.GRAY):
        levels = np.array(list(bytes.fromhex(colour[1:]))) / 255
        luminance = ((levels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722]
        assert min(1.05 / (luminance + 0.05), (luminance + 0.05) / 0.056) > 3.9, colour  # the page is #111 when dark


# Names, and a real kernel


def test_a_name_stays_text_everywhere():
    A, _, C = args = product(8, HOSTILE)
    s = te.create_schedule(C.op)
    plain, func = tex.lower(s, args), tex.build(s, args, name=HOSTILE)
    s.cache_read(A, "local", [C])
    contest = tex.compare({HOSTILE: func}, repeat=1, min_repeat_ms=0, flops=0)
    for thing in (plain, s, s[C], func, tex.diff(plain, s), tex.trace_passes(s, args), contest):
        page = thing._repr_html_()
        assert "</pre><script>" in words(page).replace(" ", "")
        assert "<script" not in page
    assert "</pre><script>" in html.unescape(words(tex.draw(s).svg()))
    latex = C._repr_latex_()
    assert r"{<}script{>}" in latex
    assert r"\$a\_b{\wedge}c\$\ {\backslash}\{\ \&amp{;}\ {@}\ {*}\ 名??" in latex


@pytest.mark.thorough
def test_a_kernel_shows_objects_and_short_errors(tmp_path):
    cells = [
        "import numpy as np, tex\nfrom tex import te\nA = te.placeholder((4,), name='A')\n"
        "B = te.compute((4,), lambda i: A[i + 1], name='B')\ns = te.create_schedule(B.op)\nB",
        "s",
        "def build():\n    return tex.build(s, [A, B])\nbuild()",
        *["s[B].split(B.op.axis[0], 2);"] * 2,
        "te.compute((4,), lambda i: misspelt)",
        "tex.lower(te.create_schedule((A + 1).op)).show()",
        "f = tex.jit(A, A + 1).module\nf.time_evaluator(f.entry_name, tex.cpu())(*np.ones((2, 4), 'float32'))",
        "%timeit s.splitt",
    ]
    tensor, schedule, refusal, first, second, mistake, loops, timing, unknown = execute(cells, tmp_path, True)
    assert "B[i] = A[i + 1]" in tensor[0].data["text/latex"]
    assert "<svg" in schedule[0].data["text/html"]
    assert "<pre" in loops[0].data["text/html"]
    assert "median" in words(timing[0].data["text/html"])
    lines = text_of(refusal).splitlines()
    assert lines[0].startswith("ExpressionError: B reads A[i + 1]")
    assert lines[1] == "  at:  Cell In[1], line 4: B = te.compute((4,), lambda i: A[i + 1], name='B')"
    assert lines[5:] == ["  via: Cell In[3], line 2: return tex.build(s, [A, B])", "  via: Cell In[3], line 3: build()"]
    assert not first
    assert "If this cell ran before" in text_of(second)
    assert "misspelt" in text_of(mistake)
    assert ".py" not in text_of([*refusal, *second, *mistake, *unknown])
    assert text_of(unknown).startswith("TexError: this Schedule has no attribute")

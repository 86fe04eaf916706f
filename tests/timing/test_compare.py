"""`tex.compare`: who is called with what, what counts as agreeing, and what is shown. No test depends on a speed."""

import pickle
from xml.etree import ElementTree

import numpy as np
import pytest

import tex
from tests.support.running import numbers, on_every_target, refused
from tex import te
from tex.timing import roofline

n = te.var("n")
A, B, k = te.placeholder((n, 6), name="A"), te.placeholder((6, 5), name="B"), te.reduce_axis((0, 6), "k")
C = te.compute((n, 5), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
a, b = numbers(4, 6), numbers(6, 5)


@pytest.fixture(autouse=True)
def _no_rest(monkeypatch):
    monkeypatch.setattr("tex.timing.compare._REST", 0)
    monkeypatch.setattr(roofline, "_BEYOND_CACHES", 1 << 20)


def compare(contenders, *args, **options):
    return tex.compare(contenders, *args, **{"repeat": 2, "min_repeat_ms": 0} | options)


def built(args=(A, B, C)):
    return tex.build(te.create_schedule(C.op), list(args))


@on_every_target
def test_every_kind_of_contender_agrees(target):
    contenders = {
        "built": built(),
        "output first": built([C, A, B]),
        "lowered": tex.build(tex.lower(te.create_schedule(C.op), [A, B, C]))["main"],
        "copied": pickle.loads(pickle.dumps(built())),
        "jit": tex.jit([A, B], C, target),
        "returns": np.matmul,
        "fills": lambda a, b, c: np.matmul(a, b, out=c),
        "closure": lambda: a.astype("float64") @ b,
        "own inputs": (lambda a, bt: a @ bt.T, a, b.T.copy()),
    }
    result = compare(contenders, a, b)
    assert list(result) == list(contenders)
    assert all(len(x.results) == 2 and x.min > 0 for x in result.values())
    assert (result.flops, result.bytes) == (2 * 4 * 5 * 6, 4 * (24 + 30 + 20))
    assert "The results agree." in str(result)
    assert "Not checked" not in str(result)
    assert ("Emulated" in str(result)) == result["jit"].emulated == tex.device(target).emulated


def test_contenders_take_turns_on_their_own_copies():
    calls = []

    def spoiler(name):
        return lambda x: (calls.append(name), x.fill(9))[1]

    result = compare({"x": spoiler("x"), "y": spoiler("y")}, mine := numbers(3))
    assert "".join(calls) == "xy" + "xxyy" * 2
    np.testing.assert_array_equal(mine, numbers(3))
    assert "Not checked: x, y." in str(result)
    assert "agree" not in str(result)


@pytest.mark.parametrize(
    ("wrong", "why"),
    [
        (lambda a, b: a @ b + np.eye(4, 5, 2) * 0.1, r"C\[0, 2\] is"),
        (lambda a, b: (a @ b).T, r"the shape \(5, 4\), and not \(4, 5\)"),
        (lambda a, b: (a @ b, a), "2 result"),
        (lambda a, b, c: np.matmul(a[:3], b, out=c[:3]), r"never writes C\[3, 0\]"),
    ],
)
def test_a_wrong_result_is_refused(wrong, why):
    with refused("results-differ", f"(?s)'wrong' does not agree with 'right'.*{why}"):
        compare({"right": built(), "wrong": wrong}, a, b)
    assert "Not checked: right, wrong." in str(compare({"right": built(), "wrong": wrong}, a, b, check=False))


def test_the_tolerance_follows_the_dtype_or_the_user():
    x = np.linspace(1, 2, 50, dtype="float32")
    assert len(compare({"single": np.sqrt, "half": lambda x: np.sqrt(x.astype("float16"))}, x)) == 2
    near = {"exact": np.sqrt, "near": lambda x: np.sqrt(x) * np.float32(1.01)}
    assert len(compare(near, x, rtol=0.02)) == 2
    with refused("results-differ"):
        compare(near, x)
    with refused("results-differ", r"result\[0\] is 1, and should be 0"):
        compare({"i": lambda: np.arange(5000), "j": lambda: np.arange(5000).clip(1)}, rtol=1e-6)
    with refused("results-differ"):  # the mask's size must not excuse the rest
        compare({"right": lambda: np.where(x > 1.8, x, -1e9), "wrong": lambda: np.where(x > 1.8, -x, -1e9)}, rtol=1e-6)


def test_no_tolerance_hides_a_wrong_product_of_halves():
    x, y = np.random.default_rng(0).random((2, 64, 64)).astype("float16")
    with refused("results-differ"):
        compare({"right": np.matmul, "turned": lambda x, y: x.T @ y}, x, y)
    X, terms = te.placeholder((1024,), "bfloat16"), te.reduce_axis((0, 1024))
    total = tex.jit(X, te.compute((), lambda: te.sum(te.abs(X[terms]).astype("float32"), axis=terms)))
    assert len(compare({"tex": total, "NumPy": lambda x: abs(x).sum()})) == 2
    with refused("results-differ"):
        compare({"tex": total, "zero": lambda x: x.sum() * 0})


def test_zeros_are_no_product_of_many_halves():
    X, Y = (te.placeholder(shape, "bfloat16") for shape in [(8, 512), (512, 8)])
    terms = te.reduce_axis((0, 512))
    wide = te.compute((8, 8), lambda i, j: te.sum(X[i, terms].astype("float32") * Y[terms, j], axis=terms))
    product = tex.jit([X, Y], wide.astype("bfloat16"))
    assert len(compare({"tex": product, "NumPy": np.matmul})) == 2
    for wrong in (lambda x, y: 0 * (x @ y)), (lambda x, y: x[:, 1:] @ y[1:]):
        with refused("results-differ"):
            compare({"tex": product, "wrong": wrong})


def test_an_integer_may_differ_only_where_rounding_decides():
    floors, x, y = tex.jit([A, B], te.compute(C.shape, lambda *i: te.floor(C[i]).astype("int32"))), a * 0.1, b * 10
    assert len(compare({"tex": floors, "low": lambda x, y: np.floor(x @ y - 1e-6).astype("int32")}, x, y)) == 2
    with refused("results-differ"):
        compare({"tex": floors, "low": lambda x, y: np.floor(x @ y - 0.5).astype("int32")}, x, y * 1.03)


def test_a_kernel_that_adds_to_what_its_output_held_is_wrong():
    with refused("results-differ"):
        compare({"right": lambda a: a * 1e6, "adds": lambda a, out: np.add(out, a * 1e6, out=out)}, a, out=a)


def test_an_element_that_nobody_writes_is_refused_but_one_that_is_the_mark_is_not():
    with refused("results-differ", r"(?s)'idle' is wrong.*never writes result\[0, 0\]"):
        compare({"idle": lambda a, out: None, "idle too": lambda a, out: None}, a, out=a)
    assert len(compare({"x": lambda a, out: out.fill(77), "y": lambda a: a * 0 + 77}, a, out=a)) == 2


@on_every_target
def test_a_callable_runs_where_its_kernel_does(target):
    func, device = tex.jit([A, B], C, target).module, tex.device(target)
    arrays = [tex.nd.array(x, device) for x in (a, b, a @ b * 0)]
    contenders = {"kernel": func, "closure": lambda: func(*arrays), "wrapper": lambda *x: func(*x), "NumPy": np.matmul}
    result = compare(contenders, *arrays)
    assert [x.emulated for x in result.values()] == [device.emulated] * 3 + [False]
    assert "Not checked: closure." in str(result)


def test_results_may_be_of_any_kind():
    x = numbers(4)
    assert "agree" in str(compare({"array": lambda x: x + 1, "list": lambda x: [float(y) + 1 for y in x]}, x))
    assert "agree" in str(compare({"tuple": lambda x: (x * 1j, 2), "dict": lambda x: {"z": x * 1j, "n": 2}}, x))
    assert "Not checked" in str(compare({"text": lambda: "done", "module": built}))
    with pytest.raises(ZeroDivisionError, match="calling 'bad', with a NumPy array"):
        compare({"bad": lambda x: 1 / 0}, x)


def test_a_contender_with_other_inputs_has_its_own_count():
    result = compare({"small": built(), "large": (built(), numbers(400, 6), b)}, a, b, check=False)
    assert [x.flops for x in result._entries.values()] == [240, 24000]


@pytest.mark.frameworks
def test_tensors_of_pytorch_are_copied_too():
    import torch

    X, x = te.placeholder((9,), name="X"), torch.linspace(-1, 1, 9)
    step = tex.jit(X, X + 1).module
    contenders = {"in place": lambda x: x.add_(1), "kernel": step, "out": lambda x, y: torch.add(x, 1, out=y)}
    assert "Not checked" not in str(compare(contenders, x, torch.empty(9)))
    assert x.equal(torch.linspace(-1, 1, 9))
    with refused("results-differ"):
        compare({"right": torch.matmul, "zero": lambda a, b: a * 0}, *torch.rand(2, 32, 32).bfloat16())


def test_arguments_may_be_whole_or_left_out():
    assert compare({"built": built(), "NumPy": np.matmul}, a, b, np.empty((4, 5), "float32")).flops == 240
    X, scale = te.placeholder((7,), name="X"), te.var("scale", "float32")
    assert compare({"jit": tex.jit(X, [X + 1, X * X]), "NumPy": lambda x: (x + 1, x * x)}).flops == 14
    assert len(compare({"jit": tex.jit([X, scale], X * scale), "NumPy": lambda x, s: x * s}, numbers(7), 0.5)) == 2
    copied = pickle.loads(pickle.dumps(built()))
    assert len(compare({"copied": copied, "NumPy": np.matmul}, a, b, out=a @ b)) == 2
    with refused("bad-argument", "out="):
        compare({"copied": copied}, a, b)


def test_mistakes_are_named():
    for call, words in [
        (lambda: compare([built()]), "takes a dict"),
        (lambda: compare({}), "takes a dict"),
        (lambda: compare({"s": te.create_schedule(C.op)}), "cannot time 's', which is a Schedule"),
        (lambda: compare({"f": built()}), "cannot make up inputs"),
        (lambda: compare({"f": built()}, a), r"2 input\(s\) are needed"),
        (lambda: compare({"f": built()}, a, b.astype("float64")), "cannot run 'f'.*float64"),
        (lambda: compare({"g": lambda x: x}, a, b), r"cannot run 'g': it takes \(x\)"),
        (lambda: compare({"f": built()}, a, b, repeat=0), "repeat must be"),
        (lambda: compare({"f": built()}, a, b, flops="many"), "flops must be"),
        (lambda: compare({"g": np.matmul}, a, b).plot(), "give flops="),
    ]:
        with pytest.raises(tex.TexError, match=words):
            call()


@pytest.mark.parametrize("target", ["c", "opencl"])
@pytest.mark.thorough
def test_each_contender_stands_under_the_roofline(target):
    result = compare({"<mine>": tex.jit([A, B], C, target)}, a, b)
    (device, roof), *others = result.rooflines.items()
    assert (device, others) == (tex.device(target), [])
    assert roof.attainable(1e9) == roof.peak > roof.attainable(1e-9) > 0
    page = ElementTree.fromstring(result._repr_html_())
    assert [x.text for x in page.iter("th")][-3:] == ["GFLOP/s", "GB/s", "of the roof"]
    assert len(page.findall(".//{*}circle")) == 1
    assert any(x.text.startswith("<mine> ") for x in page.findall(".//{*}text"))


def test_an_emulator_has_no_roofline():
    page = compare({"cuda": tex.jit([A, B], C, "cuda")}, a, b)._repr_html_()
    assert ("<svg" not in page) == ("Emulated" in page) == tex.cuda().emulated

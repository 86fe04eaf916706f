"""`tex.from_onnx`: small models, the ways to give one, and refusals. `test_onnx_nodes.py` has each operator."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tex
from tests.support import ROOT
from tex.frontend.onnx.operators.signatures import static_operands
from tex.frontend.onnx.support import SUPPORTED, TRANSLATORS


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def parsed(text, opset=18, **weights):
    """A model in ONNX's text form, with these initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def check(model, **inputs):
    """tex agrees with ONNX's evaluator."""
    results = tex.from_onnx(model, {name: x.shape for name, x in inputs.items()}).compile()(**inputs)
    expected = ReferenceEvaluator(model).run(None, inputs)
    for result, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, strict=True)


def refusal(*arguments, **options):
    with pytest.raises(tex.TexError) as caught:
        tex.from_onnx(*arguments, **options)
    return caught.value


SCALED = "scaled (float[batch, 300] x) => (float[batch, 300] y) { y = Mul(x, w) }"


@pytest.mark.parametrize("length", [6, pytest.param(600, marks=pytest.mark.thorough)])
def test_attention_as_pytorch_exports_it_gives_zeros_for_rows_that_are_nan(length):
    text = """attend (float[1, n, 8] q, float[1, 8, n] k, float[n, n] mask, float[1, n, 8] v) => (float[1, n, 8] y) {
        products = MatMul(q, k)
        scores = Add(products, mask)
        p = Softmax(scores)
        is_nan = IsNaN(p)
        safe = Where(is_nan, zero, p)
        y = MatMul(safe, v)
    }"""
    model, mask, v = parsed(text, zero=np.float32(0)), np.zeros((length, length), "float32"), floats(1, length, 8) + 1
    mask[0], mask[1, 2], mask[2, -1], mask[3, :-1], v[0, 4, 7] = -np.inf, np.nan, np.inf, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        check(model, q=floats(1, length, 8), k=floats(1, 8, length), mask=mask, v=v)
    _, product, _ = tex.from_onnx(model, {"n": length}).outputs[0].op.input_tensors
    assert product.op.input_tensors[0].op.tag == "softmax_output"


def test_a_convolutional_network():
    text = """net (float[1, 3, 9, 9] x) => (float[1, 5] y) {
        c = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)
        n = BatchNormalization(c, scale, bias, mean, variance)
        r = Relu(n)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (r)
        g = GlobalAveragePool(p)
        f = Flatten(g)
        y = Gemm <transB = 1> (f, dense)
    }"""
    statistics = dict(zip(["scale", "bias", "mean", "variance"], abs(floats(4, 8)), strict=True))
    check(parsed(text, w=floats(8, 3, 3, 3), dense=floats(5, 8), **statistics), x=floats(1, 3, 9, 9))


def test_attention_whose_shapes_the_model_works_out():
    text = """net (int64[batch, length] ids) => (float[batch, 2, length, 4] y) {
        x = Gather(table, ids)
        front = Shape(ids)
        back = Constant <value_ints = [2, -1]> ()
        shape = Concat <axis = 0> (front, back)
        heads = Reshape(x, shape)
        scores = Einsum <equation = "bihe, bjhe -> bhij"> (heads, heads)
        weights = Softmax(scores)
        values = Transpose <perm = [0, 2, 1, 3]> (heads)
        y = MatMul(weights, values)
    }"""
    check(parsed(text, table=floats(11, 8)), ids=np.array([[3, -1, 10, 0, 3]]))


def test_known_values_leave_no_stage_and_a_single_number_leaves_no_array():
    text = """net (float[6] x) => (float[3] y) {
        size = Size(x)
        count = CastLike(size, x)
        odd = Range(one, size, two)
        picked = Gather(x, odd)
        y = Div(picked, count)
    }"""
    graph = tex.from_onnx(parsed(text, one=1, two=2))
    assert not graph.constants
    np.testing.assert_allclose(graph.compile()(floats(6)), floats(6)[1::2] / 6, rtol=1e-6)


def test_shape_arithmetic_needs_no_compiler(monkeypatch):
    text = """net (float[2, 6, 8] x) => (float[] y) {
        shape = Shape(x)
        size = ReduceProd(shape)
        real = Cast <to = 1> (size)
        root = Sqrt(real)
        rounded = Floor(root)
        side = Cast <to = 7> (rounded)
        rows = Sub(side, one)
        is_wide = Greater(rows, one)
        columns = Div(size, rows)
        chosen = Where(is_wide, columns, one)
        new = Concat <axis = 0> (rows, chosen)
        y = Reshape(x, new)
    }"""
    monkeypatch.setattr("tex.frontend.onnx.values.ConstantFolder", None)
    assert tex.from_onnx(parsed(text, one=1)).outputs[0].shape == [8, 12]


def test_a_shape_may_come_from_any_operator():
    text = """net (float[12] x) => (float[] y) {
        product = MatMul(a, b)
        whole = Cast <to = 7> (product)
        y = Reshape(x, whole)
    }"""
    assert tex.from_onnx(parsed(text, a=np.float32([[1, 2], [3, 1]]), b=np.float32([1, 1]))).outputs[0].shape == [3, 4]


def test_bfloat16_is_a_type_of_its_own():
    """Before onnx 1.17 its arrays were float32, and since then they have had two other types."""
    text = """net (float[2] x) => (float[2] y, float[2] z) {
        narrow = Cast <to = 16> (x)
        product = Mul(narrow, w)
        y = Cast <to = 1> (product)
        known = CastLike(fine, w)
        z = Cast <to = 1> (known)
    }"""
    x = np.float32([1 + 2**-10, 257])
    model, bits = parsed(text, fine=x), np.uint16([0x4000, 0xBF80])  # 2 and -1
    model.graph.initializer.append(onnx.TensorProto(name="w", data_type=16, dims=[2], raw_data=bits.tobytes()))
    np.testing.assert_array_equal(tex.from_onnx(model).compile()(x), [[2, -256], [1, 256]])


def test_functions_and_known_branches_are_inlined():
    text = """net (float[1, 4] x) => (float[4] y) {
        steep = own.Leak <slope = 0.5> (x)
        gentle = own.Leak(steep)
        rows = Shape <end = 1> (x)
        is_row = Equal(rows, one)
        y = If(is_row) <
            then_branch = yes () => (float[4] row) { row = Squeeze(gentle) },
            else_branch = no () => (float[1, 4] same) { same = Identity(x) }
        >
    }
    <domain: "own", opset_import: ["": 18]>
    Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    x = np.array([[-8, -1, 0, 2]], "float32")
    np.testing.assert_array_equal(tex.from_onnx(parsed(text, one=1)).compile()(x), [-1, -0.125, 0, 2])


def test_halves_are_summed_in_single_precision():
    model = parsed("net (float16[5000] x) => (float16[1] y) { y = ReduceMean(x) }")
    result = tex.from_onnx(model).compile()(np.full(5000, 100, "float16"))
    np.testing.assert_array_equal(result, np.array([100], "float16"), strict=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("opset", "node", "weights"),
    [
        (9, "Slice <starts = [1, -9], ends = [99, -1], axes = [1, 3]> (x)", {}),
        (9, "Pad <pads = [0, 0, 1, 2, 0, 1, 0, 3], value = 1.5> (x)", {}),
        (9, "Clip <min = -0.5, max = 0.25> (x)", {}),
        (9, "Unsqueeze <axes = [0, 3]> (x)", {}),
        (11, "ReduceSum <axes = [1, -1], keepdims = 0> (x)", {}),
        (13, "LRN <size = 2, alpha = 0.5> (x)", {}),
        (18, 'Pad <mode = "wrap"> (x, pads)', {"pads": [0, 0, 12, -1, 0, 0, 9, 2]}),
        (18, "Conv <group = 4, dilations = [2, 1]> (x, w, b)", {"w": floats(8, 1, 2, 3), "b": floats(8)}),
        (18, "ConvTranspose <strides = [2, 3], pads = [3, 1, 0, 2]> (x, w)", {"w": floats(4, 3, 5, 2)}),
        (18, "ConvTranspose <strides = [2, 2], dilations = [2, 3]> (x, w)", {"w": floats(4, 3, 2, 2)}),
        (
            18,
            'Einsum <equation = "...ij,jk,kl,l"> (x, a, b, c)',
            {"a": floats(6, 3), "b": floats(3, 2), "c": floats(2)},
        ),
    ],
)
def test_forms_that_the_node_cases_lack(opset, node, weights):
    check(parsed(f"net (float[2, 4, 5, 6] x) => (float[] y) {{ y = {node} }}", opset, **weights), x=floats(2, 4, 5, 6))


def test_softmax_before_opset_13_joins_the_last_dimensions():
    x = floats(2, 3, 4)
    result = tex.from_onnx(parsed("net (float[2, 3, 4] x) => (float[] y) { y = Softmax(x) }", 11)).compile()(x)
    np.testing.assert_allclose(result, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), rtol=1e-5)


def test_a_model_is_a_path_or_bytes_or_a_message(tmp_path):
    model, path = parsed(SCALED, w=floats(300)), tmp_path / "model.onnx"
    data = model.SerializeToString()
    onnx.save_model(onnx.load_model_from_string(data), path, save_as_external_data=True, location="weights")
    for given in model, data, path, str(path):
        (weights,) = tex.from_onnx(given, {"batch": 2}).constants.values()
        np.testing.assert_array_equal(weights, floats(300))
    assert refusal(path.read_bytes(), {"batch": 2}).fix == "give from_onnx the model's path"
    (tmp_path / "weights").unlink()
    assert refusal(path, {"batch": 2}).kind == "bad-file"
    assert "cannot read" in refusal(tmp_path / "absent.onnx").what
    assert "not int" in refusal(7).what


def test_external_data_may_be_behind_links_but_not_named_outside_its_folder(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    onnx.save_model(model := parsed(SCALED, w=floats(300)), blobs / "a", save_as_external_data=True, location="weights")
    (snapshot / "model.onnx").symlink_to("../blobs/a")
    (snapshot / "weights").symlink_to((blobs / "weights").rename(blobs / "b"))
    (weights,) = tex.from_onnx(snapshot / "model.onnx", {"batch": 2}).constants.values()
    np.testing.assert_array_equal(weights, floats(300))

    (blobs / "b").write_bytes(bytes(100))
    assert "which has 100" in refusal(snapshot / "model.onnx", {"batch": 2}).why
    for location in "../blobs/b", str(blobs / "b"):
        model.graph.initializer[0].external_data[0].value = location
        (snapshot / "other.onnx").write_bytes(model.SerializeToString())
        assert "outside the model's folder" in refusal(snapshot / "other.onnx", {"batch": 2}).why


def test_one_shape_sizes_the_symbols_of_other_inputs():
    model = parsed("net (float[n, m] a, float[m] b, float[?] c) => (float[n, m] y) { y = Sum(a, b, c) }")
    graph = tex.from_onnx(model, {"a": (2, 3), "c": [1]})
    assert [(x.name, x.shape) for x in graph.inputs] == [("a", [2, 3]), ("b", [3]), ("c", [1])]


@pytest.mark.parametrize(
    ("shapes", "constants", "message"),
    [
        ({"bach": 1}, {}, "did you mean 'batch'"),
        ({"x": (1, 299)}, {}, r"declared as \[batch, 300\], so it cannot be \[1, 299\]"),
        ({"x": 1}, {}, "needs a whole shape"),
        ({"batch": -1}, {}, "at least 0"),
        ({}, {"z": 1}, "no input 'z'"),
        ({}, {"x": [["text"]]}, "is float32, but its constant is"),
    ],
)
def test_sizes_and_constants_that_do_not_fit(shapes, constants, message):
    assert re.search(message, str(refusal(parsed(SCALED, w=floats(300)), shapes, constants)))


def test_a_dynamic_operand_names_its_node_and_the_input_to_fix():
    model = parsed("net (float[6] x, int64[2] s) => (float[] y) { t = Abs(s) [fold] y = Reshape(x, t) }")
    error = refusal(model)
    assert error.what == "in the Reshape named 'fold': its operand 'shape' must be known at import"
    assert error.fix == "pass constants={'s': ...}"
    graph = tex.from_onnx(model, constants={"s": [-2, 3]})
    assert [(x.name, x.shape) for x in graph.inputs] == [("x", [6])]
    assert graph.outputs[0].shape == [2, 3]


def test_one_error_lists_every_missing_operator_before_any_other_fault():
    text = """net (float[n, n] x) => (float y) { a = Det(x) b = own.Twice(a) c = own.Twice(b) y = own.Other(c) }
    <domain: "own", opset_import: ["": 18]> Twice (a) => (c) { b = Det(a) c = Bernoulli(b) }"""
    assert refusal(parsed(text)).what == "the model has operators that tex lacks: Bernoulli ×2, Det ×3, own.Other ×1"
    assert "QDQ" in refusal(parsed("net (uint8[2] x) => (uint8[2] y) { y = com.microsoft.QLinearAdd(x, x) }")).fix


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Relu <slope = 2> (x)", "no attribute 'slope'"),
        ("Softmax <axis = 0.5> (x)", "'axis' must be given as INT"),
        ('Constant <value_string = "a"> ()', "does not support its attribute 'value_string'"),
        ("Cast <to = 8> (x)", "STRING, which tex lacks"),
        ("Add(x)", "its operands are A, B"),
        ("Add(x, z)", "nothing before it gives 'z'"),
        ("Add(x, pair)", "do not fit together"),
        ("MatMul(x, x)", r"cannot multiply \[2, 3\] by \[2, 3\]"),
        ("Reshape(x, pair)", "cannot reshape"),
        ("Gather(x, pair)", "outside the extent 2"),
    ],
)
def test_a_faulty_node_is_named(node, message):
    error = refusal(parsed(f"net (float[2, 3] x) => (float[] y) {{ y = {node} }}", pair=[1, 2]))
    assert re.match(rf"in the \w+ that gives 'y': .*{message}", str(error), re.DOTALL)


def test_a_function_that_calls_itself_is_refused():
    text = """net (float x) => (float y) { y = own.Loop(x) }
    <domain: "own", opset_import: ["own": 1]> Loop (a) => (b) { b = own.Loop(a) }"""
    assert refusal(parsed(text)).why == "the function Loop calls itself"


def test_a_truncated_file_is_refused():
    data = parsed(SCALED, w=floats(300)).SerializeToString()
    for length in [*range(80), *range(len(data) - 80, len(data) - 10)]:
        assert refusal(data[:length], {"batch": 1}).kind == "bad-file"


def test_the_manual_lists_the_operators_and_their_static_operands():
    text = (ROOT / "docs" / "onnx.md").read_text("utf-8")
    rows = "".join(re.findall(r"^\|.*", text.partition("## Operators")[2].partition("\n## ")[0], re.MULTILINE))
    listed = [(name, re.findall(r"\w+", static)) for name, static in re.findall(r"`(\w+)`(\([^)]*\))?", rows)]
    actual = {name: [] for name in SUPPORTED} | {"If": ["condition"], "CenterCropPad": ["shape"]}
    actual |= {name: list(static_operands(translator).values()) for name, translator in TRANSLATORS.items()}
    assert sorted(listed) == sorted(actual.items())

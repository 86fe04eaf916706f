"""ONNX's quantized operators, beside the standard's evaluator, ONNX Runtime and plain NumPy."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import tex
from tests.frontend.test_onnx_runtime import Nodes
from tex.target.instruction_sets import host_instruction_set

thorough = pytest.mark.thorough
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

f32 = np.float32
SIGNS = list(itertools.product(["uint8", "int8"], repeat=2))


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng([limits.max, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(*shape):
    """Powers of two, with which no step rounds but the last."""
    return np.asarray(2.0 ** np.random.default_rng(shape).integers(-3, 0, shape), f32)


def by_the_standard(nodes):
    return ReferenceEvaluator(nodes.model()).run(None, nodes.feeds)


def compiled(nodes, target="c"):
    """The results of a model, and the source of its kernels."""
    model = tex.from_onnx(nodes.model()).compile(target)
    results = model(**nodes.feeds)
    return results if isinstance(results, tuple) else [results], source_of(model)


def source_of(model):
    return "".join(x.get_source() for x in (model.lib, *model.lib.imported_modules))


def assert_equal(nodes, got, wanted):
    nodes.assert_agree(got, [np.asarray(x) for x in wanted], 0, 0)


def test_quantizing_rounds_ties_to_even_and_saturates():
    nodes, x = Nodes(), (np.arange(-600, 600, 5, dtype=f32) / 8).reshape(4, 6, 10)
    x[0, 0, :2] = -1e7, 1e7
    for dtype in "uint8", "int16":
        for shape, options in [((), {}), ((6,), {}), ((4,), {"axis": -3}), ((4, 6, 3), {"axis": 2, "block_size": 4})]:
            nodes.add("QuantizeLinear", [x, scales(*shape), integers(dtype, *shape)], **options)
            nodes.add(
                "DequantizeLinear", [integers(dtype, *x.shape), scales(*shape), integers(dtype, *shape)], **options
            )
    nodes.add("QuantizeLinear", [x, f32(0.25)], output_dtype=TensorProto.INT8)
    nodes.add("DequantizeLinear", [integers("int32", 3, 5), scales(5)])
    assert_equal(nodes, got := nodes.by_tex(known=False), by_the_standard(nodes))
    assert_equal(nodes, got, nodes.by_onnx_runtime())


@pytest.mark.parametrize("target", ["c", pytest.param("cuda", marks=thorough)])
def test_a_dynamic_range_holds_zero(target):
    nodes, x = Nodes(), np.random.default_rng(0).normal(size=(2, 5, 37)).astype(f32)
    for data in x, abs(x) + 1, -abs(x) - 1, x * 0, x[0, 0], x[0, 0, 0]:
        nodes.add("DynamicQuantizeLinear", [data], outputs=3)
    assert_equal(nodes, got := compiled(nodes, target)[0], by_the_standard(nodes))
    assert_equal(nodes, got, nodes.by_onnx_runtime())


def test_a_dynamic_range_is_that_of_what_was_moved():
    nodes, x = Nodes(), np.arange(-6, 18, dtype=f32).reshape(4, 6)
    nodes.add("Transpose", [x])
    nodes.add("Reshape", [x], [[3, 8]])
    nodes.add("Slice", [x], [[0], [3]])
    nodes.add("Slice", [x], [[0], [3], [1]])
    nodes.nodes += [
        helper.make_node("DynamicQuantizeLinear", [f"y{n}_0"], [f"{y}{n}" for y in "qsz"]) for n in range(4)
    ]
    assert_equal(nodes, nodes.by_tex(known=False), by_the_standard(nodes))


@thorough
def test_zero_points_may_differ_by_rows_and_columns():
    nodes, wanted = Nodes(), []
    for left, right, left_zeros, right_zeros in [
        ((3, 5), (5, 4), (3,), (4,)),
        ((2, 1, 3, 5), (4, 5, 3), (2, 1, 3, 1), (4, 1, 3)),
        ((5,), (2, 5, 4), (), (2, 1, 4)),
        ((3, 5), (5,), (1,), ()),
        ((3, 0), (0, 4), (), (4,)),
    ]:
        a, b = integers("uint8", *left), integers("int8", *right)
        za, zb = integers("uint8", *left_zeros), integers("int8", *right_zeros)
        nodes.add("MatMulInteger", [a, b, za, zb])
        wanted.append((a.astype("int32") - (za[:, None] if za.ndim == 1 else za)) @ (b.astype("int32") - zb))
    assert_equal(nodes, nodes.by_tex(known=False), wanted)


@thorough
def test_one_model_serves_any_number_of_rows():
    def with_rows(rows, count):
        nodes = Nodes()
        nodes.add("MatMulInteger", [integers("uint8", rows, 20)], [integers("int8", 20, 8), np.uint8(9), np.int8(2)])
        nodes.add("DynamicQuantizeLinear", [integers("int8", rows, 20).astype(f32)], outputs=3)
        nodes.add("DequantizeLinear", [integers("int8", rows, 3), scales(count)], axis=0)
        return nodes

    model = with_rows(2, 2).model()
    for x, name in zip(model.graph.input, ["rows", "rows", "rows", "count"], strict=True):
        x.type.tensor_type.shape.dim[0].dim_param = name
    func = tex.from_onnx(model).compile()
    for nodes in with_rows(1, 1), with_rows(19, 19):
        assert_equal(nodes, func(**nodes.feeds), by_the_standard(nodes))
    with pytest.raises(tex.TexError, match=r"rows|count"):
        func(**with_rows(3, 4).feeds)


def assert_multiplies_bytes(source, target):
    if target == "cuda":
        assert "mma" in source
    elif "haswell" in target or host_instruction_set().multiplies_bytes:
        assert "dot_us" in source or "dot_ss" in source or "dot_uu" in source


PRODUCTS = [
    (SIGNS[1], "c"),
    pytest.param(SIGNS[0], "c", marks=thorough),
    pytest.param(SIGNS[3], "c", marks=thorough),
    pytest.param(SIGNS[2], "c -mcpu=haswell", marks=thorough),
    pytest.param(SIGNS[1], "cuda", marks=thorough),
]


@pytest.mark.parametrize(("signs", "target"), PRODUCTS)
def test_matrices_are_multiplied_as_bytes(signs, target):
    nodes, (left, right) = Nodes(), signs
    nodes.add(
        "MatMulInteger", [integers(left, 2, 33, 130)], [integers(right, 130, 70), integers(left), integers(right, 70)]
    )
    got, source = compiled(nodes, target)
    assert_equal(nodes, got, by_the_standard(nodes))
    assert_multiplies_bytes(source, target)


@thorough
@pytest.mark.parametrize(
    ("signs", "channels", "target"), [(SIGNS[2], 16, "c"), (SIGNS[3], 3, "c"), (SIGNS[0], 32, "cuda")]
)
def test_images_are_convolved_as_bytes(signs, channels, target):
    nodes, (left, right) = Nodes(), signs
    constants = [integers(right, 32, channels, 3, 3), integers(left), integers(right, 32)]
    nodes.add("ConvInteger", [integers(left, 1, channels, 9, 8)], constants, pads=[1, 1, 1, 1])
    got, source = compiled(nodes, target)
    assert_equal(nodes, got, by_the_standard(nodes))
    assert_multiplies_bytes(source, target)


def test_requantized_products_agree_with_onnx_runtime():
    """The weights have 7 bits, since ONNX Runtime saturates sums of larger ones on some processors."""
    nodes, dtype, odd = Nodes(), "uint8", np.uint8(3)
    for image, filters, options in [
        ((2, 4, 7, 6), (6, 2, 3, 2), {"group": 2, "pads": [2, 0, 1, 1], "strides": [2, 1], "dilations": [1, 2]}),
        ((1, 3, 9), (3, 1, 4), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2]}),
    ]:
        count = filters[0]
        weights = integers("int8", *filters) // 2, scales(count), np.full(count, 5, "int8")
        operands = integers(dtype, *image), f32(0.5), integers(dtype), *weights, f32(16), odd
        nodes.add("QLinearConv", [*operands, integers("int8", count).astype("int32")], **options)
    weights = integers("int8", 3, 40) // 2, scales(40), integers("int8", 40) // 4
    nodes.add("QLinearMatMul", [integers(dtype, 2, 9, 3), f32(0.5), odd, *weights, f32(1), odd])
    assert_equal(nodes, nodes.by_tex(known=False), nodes.by_onnx_runtime())


@pytest.mark.parametrize(
    ("operator", "shapes", "axis", "options", "takes_bytes"),
    [
        ("MatMul", [(2, 5, 8), (8, 8)], 1, {}, True),
        ("MatMul", [(2, 5, 8), (8, 8)], 0, {}, False),  # a scale for each term
        ("Gemm", [(8, 5), (6, 8)], 0, {"transA": 1, "transB": 1, "alpha": 2.0}, True),
        ("Conv", [(1, 4, 5, 5), (4, 2, 3, 3)], 0, {"pads": [1, 1, 1, 1], "group": 2}, True),
        ("Conv", [(1, 4, 5, 5), (4, 4, 3, 3)], 1, {}, False),
    ],
)
def test_a_product_of_dequantized_operands_takes_their_bytes(operator, shapes, axis, options, takes_bytes):
    nodes, count = Nodes(), shapes[1][axis]
    nodes.add("DequantizeLinear", [integers("uint8", *shapes[0])], [f32(0.5), np.uint8(7)])
    nodes.add("DequantizeLinear", [], [integers("int8", *shapes[1]), scales(count), integers("int8", count)], axis=axis)
    nodes.nodes.append(helper.make_node(operator, ["y0_0", "y1_0"], ["product"], **options))
    assert_equal(nodes, nodes.by_tex(known=False), by_the_standard(nodes))
    stages = tex.te.create_schedule(tex.from_onnx(nodes.model()).outputs[-1].op).stages
    sums = {str(x.op.output(0).dtype) for x in stages if getattr(x.op, "reduce_axis", None)}
    assert sums == {"int32" if takes_bytes else "float32"}


@thorough
def test_a_large_table_that_is_gathered_from_and_multiplied_stays_bytes():
    nodes, table = Nodes(), integers("int8", 2048, 128)
    nodes.add("DequantizeLinear", [], [table, scales(2048)], axis=0)
    nodes.add("Identity", [np.array([5, 2047])])
    model, floats = nodes.model(), table * scales(2048)[:, None]
    model.graph.node.extend(
        [
            helper.make_node("Gather", ["y0_0", "y1_0"], ["rows"]),
            helper.make_node("Gemm", ["rows", "y0_0"], ["y"], transB=1),
        ]
    )
    model.graph.ClearField("output")
    model.graph.output.append(helper.make_empty_tensor_value_info("y"))
    func = tex.from_onnx(model).compile()
    np.testing.assert_array_equal(func(**nodes.feeds), floats[[5, 2047]] @ floats.T)
    assert sum(x.numpy().nbytes for x in func.params.values()) < 3 * table.nbytes


@pytest.mark.parametrize(
    ("operator", "operands", "options", "message"),
    [
        ("QuantizeLinear", [scales(2, 3), scales(2)], {}, r"along axis 1 needs .* to have shape \[3\]"),
        ("QuantizeLinear", [scales(2, 9), scales(2, 2)], {"block_size": 4}, r"in blocks of 4 .* \[2, 3\]"),
        ("DequantizeLinear", [integers("int8", 2), f32(1), np.uint8(1)], {}, "zero point must be int8"),
        ("MatMulInteger", [integers("int8", 2, 3), integers("int8", 3, 4), integers("int8", 1, 3)], {}, "each row"),
        ("MatMulInteger", [integers("int16", 2, 3), integers("int8", 3, 4)], {}, "int8 or uint8, not int16"),
        ("ConvInteger", [integers("int8", 2, 2, 3), integers("int8", 2, 2, 1), integers("int8", 2)], {}, "one number"),
    ],
)
def test_operands_that_do_not_fit_are_refused(operator, operands, options, message):
    nodes = Nodes()
    nodes.add(operator, operands, **options)
    with pytest.raises(tex.TexError, match=message):
        tex.from_onnx(nodes.model())

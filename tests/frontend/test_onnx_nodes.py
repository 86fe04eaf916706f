"""ONNX's own node tests, for every operator that tex claims.

Every case is imported, and must give the expected shapes and types or be listed as refused. Some of each operator's
are also imported with sizes that vary, and a few are compiled and run; with TEX_TEST_ALL_ONNX=1, all of them are.
"""

import copy
import os
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import tex
from tex.frontend.onnx.operators.signatures import static_operands
from tex.frontend.onnx.support import SUPPORTED, TRANSLATORS
from tex.graph.model.sizes import ModelSizes
from tex.runtime.deploy.extents import evaluate
from tex.runtime.devices.conversion import from_bits, to_bits

pytestmark = pytest.mark.thorough

SAMPLE = None if os.environ.get("TEX_TEST_ALL_ONNX") else 2

# The names of the cases that are refused, and what the refusal says.
REFUSED = {
    r".*(FLOAT8|FLOAT6|FLOAT4|INT4|INT2).*": "has the element type .*, which tex lacks",
    r"test_(de)?quantizelinear_.*(e4m3|e5m2|float[46]|int[24]).*": "has the element type .*, which tex lacks",
    r"test_equal_string.*": "has the element type STRING, which tex lacks",
    r"test_identity_(sequence|opt)": "is not a tensor",
    r"test_if_(seq|opt)": "operators that tex lacks: .*SequenceConstruct",
    r"test_training_dropout(_default)?(_mask)?": "drops elements at random",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "a dilated window hangs over",
}


@pytest.fixture(scope="module")
def cases():
    """By operator. A case's "expanded" twin is its definition as a function, and has no node of that operator."""
    with warnings.catch_warnings(action="ignore"):
        every = collect_testcases()
    by_operator = {}
    for case in every:
        first, *others = case.model.graph.node
        if not others and not first.domain and "_expanded" not in case.name:
            by_operator.setdefault(first.op_type, []).append(case)
    return by_operator


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def static_inputs(node):
    declared = static_operands(TRANSLATORS[node.op_type]) if node.op_type in TRANSLATORS else []
    positions = {"If": [0], "CenterCropPad": [1], "Dropout": [1, 2]}.get(node.op_type, declared)
    return [node.input[n] for n in positions if n < len(node.input)]


def imported(case):
    """The graph, its inputs and its expected outputs."""
    ((inputs, outputs),) = case.data_sets
    arrays = {x.name: as_array(value) for x, value in zip(case.model.graph.input, inputs, strict=True)}
    constants = {name: arrays.pop(name) for name in static_inputs(case.model.graph.node[0]) if name}
    return tex.from_onnx(case.model, constants=constants), arrays, [np.asarray(as_array(x)) for x in outputs]


def check_with_varying_sizes(case, arrays, expected):
    """The formulas give the expected shapes, unless the error says which dimensions to fix."""
    model = copy.deepcopy(case.model)
    given = {x.name: as_array(value) for x, value in zip(model.graph.input, case.data_sets[0][0], strict=True)}
    for x in [x for x in model.graph.input if x.name in arrays][:1]:
        for dimension in (own for own in x.type.tensor_type.shape.dim if own.dim_value > 1):
            dimension.ClearField("dim_value")
    hints = {name: np.shape(x) for name, x in arrays.items()}
    try:
        graph = tex.from_onnx(model, constants={x: given[x] for x in given if x not in arrays}, hints=hints)
    except tex.TexError as error:
        if not error.fix.startswith("pass shapes={"):
            raise
        return
    sizes = ModelSizes(graph.inputs, graph.requirements)
    values = {name: var.hint for var, name in sizes.names.items()}
    assert all(evaluate(x.condition, values) for x in sizes.requirements), case.name
    shapes = [tuple(evaluate(extent, values) for extent in sizes.shape(x)) for x in graph.outputs]
    assert shapes == [x.shape for x in expected], case.name


def check_values(case, graph, arrays, expected):
    arrays = {name: np.asarray(x) for name, x in arrays.items()}
    results = graph.compile()(**{name: to_bits(x) if x.dtype.name == "bfloat16" else x for name, x in arrays.items()})
    for result, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        if wanted.dtype.name == "bfloat16":
            np.testing.assert_allclose(from_bits(result), wanted.astype("float32"), 2**-6, err_msg=case.name)
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, case.rtol, case.atol, err_msg=case.name)
        else:
            np.testing.assert_array_equal(result, wanted, err_msg=case.name)


@pytest.mark.parametrize("operator", sorted(SUPPORTED))
def test_node_cases(operator, cases):
    accepted = []
    for case in cases[operator]:
        if reasons := [reason for pattern, reason in REFUSED.items() if re.fullmatch(pattern, case.name)]:
            with pytest.raises(tex.TexError, match=reasons[0]):
                imported(case)
            continue
        graph, arrays, expected = imported(case)
        layouts = [(tuple(map(int, x.shape)), x.dtype) for x in graph.outputs]
        assert layouts == [(x.shape, x.dtype.name) for x in expected], case.name
        accepted.append((case, graph, arrays, expected))
    assert accepted
    for case, _, arrays, expected in accepted[:: 3 if SAMPLE else 1]:
        check_with_varying_sizes(case, arrays, expected)
    for parts in accepted[:: -(-len(accepted) // SAMPLE) if SAMPLE else 1]:
        check_values(*parts)

"""Models that are imported and compiled once, and then run beside ONNX Runtime at several sizes."""

import ctypes

import numpy as np
import pytest

import tex
from tests.frontend.test_onnx import floats, parsed, refusal
from tex.arith.hints import degrees
from tex.autoschedule.common.graph import live_stages
from tex.autoschedule.schedule import plan_for
from tex.target.target import Target

onnxruntime = pytest.importorskip("onnxruntime")

thorough = pytest.mark.thorough
END = 2**63 - 1


def check(model, *calls, **options):
    """Compare the results of each call, which has an array or else the shape of random floats for each input."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    del model.opset_import[1:]
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    compiled = tex.from_onnx(model, **options).compile()
    for call in calls:
        arrays = [floats(*x) if isinstance(x, tuple) else x for x in call]
        expected = session.run(None, {x.name: array for x, array in zip(session.get_inputs(), arrays, strict=True)})
        results = compiled(*arrays)
        for result, wanted in zip(results if len(expected) > 1 else [results], expected, strict=True):
            np.testing.assert_allclose(result, wanted, 1e-4, 1e-4, err_msg=str([x.shape for x in arrays]), strict=True)
    return compiled


def shapes_of(tensors):
    return [str(x.shape) for x in tensors]


POSITIONS = """net (float[batch, length, 4] x) => (float[] y) {
    length = Shape <start = 1, end = 2> (x)
    rows = Slice(table, zero, length)
    y = Add(x, rows)
}"""


def test_a_table_of_positions_limits_the_length():
    model = parsed(POSITIONS, table=floats(6, 4), zero=[0])
    compiled = check(model, [(2, 3, 4)], [(1, 6, 4)], [(3, 1, 4)], [(2, 0, 4)], [(0, 2, 4)])
    with pytest.raises(tex.TexError, match="needs length <= 6, but it is called with batch = 1, length = 7"):
        compiled(floats(1, 7, 4))


def test_hints_have_the_form_of_shapes():
    def hints(**options):
        (x,) = tex.from_onnx(parsed(POSITIONS, table=floats(6, 4), zero=[0]), **options).inputs
        return [getattr(extent, "hint", None) for extent in x.shape]

    assert hints() == [1, 128, None]
    assert hints(hints={"length": 5}) == [1, 5, None]
    assert hints(hints={"x": (8, 3, 4)}) == [8, 3, None]
    assert hints(shapes={"batch": 2}, hints={"x": (8, 3, 4)}) == [None, 3, None]
    with pytest.raises(tex.TexError, match="did you mean 'length'"):
        hints(hints={"lenght": 5})


def test_names_for_one_size_are_unified():
    text = """net (float[n, "past + 1"] mask, float[?, past] cache, float[m, 1] new) => (float[] y) {
        both = Concat <axis = 1> (cache, new)
        y = Add(both, mask)
    }"""
    assert shapes_of(tex.from_onnx(parsed(text)).inputs) == ["[n, past + 1]", "[n, past]", "[n, 1]"]
    compiled = check(parsed(text), [(2, 4), (2, 3), (2, 1)], [(1, 1), (1, 0), (1, 1)])
    for shapes in [(2, 5), (2, 3), (2, 1)], [(1, 4), (2, 3), (2, 1)], [(2, 4), (2, 3), (3, 1)]:
        with pytest.raises(tex.TexError, match="but it is given"):
            compiled(*(floats(*x) for x in shapes))


@thorough
def test_a_decoder_takes_any_number_of_tokens_and_any_cache():
    text = """net (float[batch, length, 8] x, float[batch, 2, past, 4] cache, float[batch, total] mask)
        => (float[] y, float[] keys) {
        front = Shape <end = 2> (x)
        split = Concat <axis = 0> (front, heads)
        rows = Reshape(x, matrix)
        projected = Gemm(rows, w)
        by_head = Reshape(projected, split)
        q = Transpose <perm = [0, 2, 1, 3]> (by_head)
        keys = Concat <axis = 2> (cache, q)
        cache_shape = Shape(cache)
        keys_shape = Shape(keys)
        past = Gather(cache_shape, two)
        total = Gather(keys_shape, two)
        own = Range(past, total, one)
        column = Unsqueeze(own, last)
        every = Range(zero, total, one)
        is_seen = LessOrEqual(every, column)
        scores = Einsum <equation = "bhie, bhje -> bhij"> (q, keys)
        bias = Unsqueeze(mask, middle)
        biased = Add(scores, bias)
        causal = Where(is_seen, biased, lowest)
        weights = Softmax(causal)
        mixed = MatMul(weights, keys)
        by_token = Transpose <perm = [0, 2, 1, 3]> (mixed)
        merged = Reshape(by_token, joined)
        places = Gather(table, own)
        y = Add(merged, places)
    }"""
    numbers = {"zero": 0, "one": 1, "two": 2, "last": [1], "middle": [1, 2], "lowest": np.float32(-1e30)}
    shapes = {"heads": [2, -1], "matrix": [-1, 8], "joined": [0, 0, -1]}
    model = parsed(text, w=floats(8, 8), table=floats(40, 8), **numbers, **shapes)
    graph = tex.from_onnx(model)
    assert shapes_of(graph.outputs) == ["[batch, length, 8]", "[batch, 2, length + past, 4]"]
    calls = [[(b, n, 8), (b, 2, p, 4), (b, p + n)] for b, n, p in [(1, 5, 0), (1, 1, 5), (3, 1, 0), (2, 19, 21)]]
    with pytest.raises(tex.TexError, match="is outside the extent 40"):
        check(model, *calls)(floats(1, 2, 8), floats(1, 2, 39, 4), floats(1, 41))


@thorough
def test_a_step_of_attention_goes_row_by_row_and_takes_a_prompt_too():
    text = """net (float[b, 3, n, 8] q, float[b, 3, m, 8] k, float[b, 1, 1, m] mask) => (float[] y) {
        scores = Einsum <equation = "bhie, bhje -> bhij"> (q, k)
        biased = Add(scores, mask)
        weights = Softmax(biased)
        y = MatMul(weights, k)
    }"""
    hints = {"n": 1, "m": 300}
    plan = plan_for(tex.from_onnx(parsed(text), hints=hints).outputs, Target("c"))
    stored = [x.op.output(0) for x in live_stages(plan) if not x.is_inlined and not x.position]
    assert "chain" not in plan.script()
    assert all(degrees(x.shape).total() <= 2 for x in stored)
    calls = ([(b, 3, n, 8), (b, 3, m, 8), (b, 1, 1, m)] for b, n, m in [(1, 1, 37), (2, 21, 21)])
    check(parsed(text), *calls, hints=hints)


@thorough
def test_filters_are_transformed_beforehand_whatever_the_batch():
    text = "net (float[batch, 32, 12, 12] x) => (float[] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
    check(parsed(text, w=floats(32, 32, 3, 3) / 16), [(1, 32, 12, 12)], [(3, 32, 12, 12)], hints={"batch": 8})


SIDES = [(1, 2, 7, 9)], [(2, 2, 12, 8)], [(1, 2, 6, 13)]
LENGTHS = [(2, 2, 3, 1)], [(1, 2, 2, 0)], [(1, 2, 4, 2)], [(3, 2, 1, 9)]


def nodes_on_an_image(*nodes, before="", **weights):
    outputs = ", ".join(f"float[] y{n}" for n in range(len(nodes)))
    body = "\n".join(f"y{n} = {node}" for n, node in enumerate(nodes))
    return parsed(f"net (float[batch, 2, height, width] x) => ({outputs}) {{ {before} {body} }}", 19, **weights)


@thorough
def test_windows_slide_over_images_of_any_size():
    model = nodes_on_an_image(
        'Conv <strides = [2, 3], auto_pad = "SAME_LOWER"> (x, w)',
        "ConvTranspose <strides = [2, 3], pads = [1, 0, 0, 1]> (x, w)",
        "MaxPool <kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 1, 1], ceil_mode = 1> (x)",
        "AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)",
        w=floats(2, 2, 3, 3),
    )
    with pytest.raises(tex.TexError, match="the window is larger"):
        check(model, *SIDES)(floats(1, 2, 1, 9))


@thorough
def test_images_of_any_size_are_resized_and_padded():
    model = nodes_on_an_image(
        'Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (x, , scales)',
        'Resize <mode = "linear"> (x, , scales)',
        'Resize <mode = "linear", coordinate_transformation_mode = "align_corners"> (x, , , halved)',
        'Pad <mode = "reflect"> (x, pads)',
        "Pad(x, to_fours)",
        before="""front = Shape <end = 2> (x)  sides = Shape <start = 2> (x)
            real = Cast <to = 1> (sides)  product = Mul(real, half)  up = Ceil(product)  whole = Cast <to = 7> (up)
            halved = Concat <axis = 0> (front, whole)
            minus = Neg(sides)  more = Mod(minus, four)  to_fours = Concat <axis = 0> (zeros, more)""",
        scales=np.float32([1, 1, 2, 1.5]),
        half=np.float32(0.5),
        **{"pads": [0, 0, 2, -1, 0, 0, 1, 3], "four": 4, "zeros": [0] * 6},
    )
    check(model, *SIDES)


@thorough
def test_slices_stop_at_the_edges():
    limits = [(1, END, 1), (0, 3, 1), (-3, END, 1), (0, -1, 2), (-1, -END, -1), (5, 0, -2), (2, 1, 1)]
    nodes = [f"Slice(x, start{n}, end{n}, axes, step{n})" for n in range(len(limits))]
    names = "start", "end", "step"
    weights = {f"{name}{n}": [x] for n, own in enumerate(limits) for name, x in zip(names, own, strict=True)}
    check(nodes_on_an_image(*nodes, axes=[3], **weights), *LENGTHS)


@thorough
def test_pieces_that_are_joined_again_have_the_extent_that_they_had():
    model = nodes_on_an_image(
        "Add(x, rolled)",
        "Reshape(padded, in_fours)",
        before="""tail = Slice(x, three, end, three)  head = Slice(x, zero, three, three)
            rolled = Concat <axis = 3> (tail, head)
            width = Shape <start = 3> (x)  over = Mod(width, four)  short = Sub(four, over)  more = Mod(short, four)
            pads = Concat <axis = 0> (zero, more)  padded = Pad(x, pads, , three)""",
        **{"zero": [0], "three": [3], "four": [4], "end": [END], "in_fours": [0, 0, 0, -1, 4]},
    )
    graph = tex.from_onnx(model)
    assert shapes_of(graph.outputs) == ["[batch, 2, height, width]", "[batch, 2, height, (width + 3) // 4, 4]"]
    assert not graph.requirements
    check(model, *LENGTHS)


@thorough
def test_a_choice_that_changes_with_the_sizes_stays_one():
    model = nodes_on_an_image(
        "ConstantOfShape(longer)",
        "Pad(x, pads, , last)",
        before="""height = Shape <start = 2, end = 3> (x)  width = Shape <start = 3> (x)  is_tall = Less(width, height)
            longer = Where(is_tall, height, width)  gap = Sub(height, width)  half = Div(gap, two)
            pads = Concat <axis = 0> (half, two)""",
        **{"two": [2], "last": [-1]},
    )
    check(model, *LENGTHS)


@thorough
def test_an_assignment_to_a_slice_takes_any_size():
    text = """net (float[n, 3] x, float[m, 3] new) => (float[] y) {
        shape = Shape(x)
        n = Gather(shape, zero)
        rows = Range(one, n, two)
        places = Reshape(rows, column)
        y = ScatterND <reduction = "add"> (x, places, new)
    }"""
    model = parsed(text, zero=0, one=1, two=2, column=[-1, 1])
    check(model, *([(n, 3), (n // 2, 3)] for n in (1, 2, 5, 8)))


@thorough
def test_an_exported_model_keeps_its_requirements(tmp_path):
    model = tex.from_onnx(parsed(POSITIONS, table=floats(6, 4), zero=[0])).compile()
    model.export_library(path := tmp_path / "model.so")
    with pytest.raises(tex.TexError, match="needs length <= 6"):
        tex.runtime.load_module(path)(floats(1, 7, 4))
    library = ctypes.CDLL(path)
    library.tex_last_error.restype = ctypes.c_char_p
    assert [library.tex_shapes_default(*map(ctypes.c_int64, (1, length, 0))) for length in (6, 7)] == [0, -1]
    assert b"needs length <= 6" in library.tex_last_error()


@thorough
def test_shapes_make_tensors():
    model = nodes_on_an_image(
        "Expand(row, kept)",
        "ConstantOfShape <value = float[1] {2.5}> (shape)",
        "Tile(row, repeats)",
        "Trilu(x, diagonal)",
        "Cast <to = 1> (count)",
        "Div(x, root)",
        "Flatten <axis = 3> (x)",
        before="""shape = Shape(x)  wanted = Concat <axis = 0> (shape, keep)  is_kept = Equal(wanted, keep)
            kept = Where(is_kept, one, wanted)  repeats = Shape <start = 3> (x)  count = ReduceProd(shape)
            height = Gather(shape, two)  diagonal = Sub(one, height)
            real = Cast <to = 1> (height)  root = Sqrt(real)""",
        **{"row": floats(3), "keep": [-1], "one": 1, "two": 2},
    )
    check(model, *LENGTHS)


@pytest.mark.parametrize(
    ("nodes", "shape", "message"),
    [
        ("y = Reshape(x, pairs)", (3, 1), "cannot reshape"),
        ("s = Shape <end = 1> (x) t = Concat <axis = 0> (rest, s) y = Reshape(x, t)", (0, 2), "an extent of 0"),
        ("y = Gather(x, pairs)", (2, 1), "outside the extent n"),
        ("last = Slice(x, rest, end) y = Sub(x, last)", (0, 2), "it takes one element"),
        ("s = Add(rest, rest) row = Slice(x, s, rest) y = Sub(x, row)", (1, 2), "needs n >= 2"),
        ("y = Squeeze(x)", (1, 2), "makes a choice by its sizes"),
    ],
)
@thorough
def test_what_a_node_takes_for_granted_is_checked(nodes, shape, message):
    model = parsed(f"net (float[n, m] x) => (float[] y) {{ {nodes} }}", pairs=[-1, 2], rest=[-1], end=[END])
    with pytest.raises(tex.TexError, match=message):
        check(model, [(4, 3)], [(3, 2)], hints={"n": 4})(floats(*shape))


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape(x) y = NonZero(s)",
        "y = Resize(x, , scales)",
        "y = ScatterND(x, places, twice)",
        "s = Shape(x) r = Cast <to = 1> (s) q = Sqrt(r) t = Cast <to = 7> (q) y = ConstantOfShape(t)",
    ],
)
def test_a_node_that_needs_a_number_names_the_dimension(nodes):
    model = parsed(
        f"net (float[n] x) => (float[] y) {{ {nodes} }}", scales=np.float32([0.7]), places=[[0], [0]], twice=floats(2)
    )
    assert refusal(model).fix == "pass shapes={'n': ...}"

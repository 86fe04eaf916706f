"""Relay: programs in the old and the new spelling, their types, their text and their mistakes."""

import pickle

import numpy as np
import pytest

import tex
from tests.support.running import numbers, refused
from tex import relay, te
from tex.contrib import graph_executor, graph_runtime
from tex.relay import testing
from tex.topi.testing import conv2d_nchw_python, poolnd_python, softmax_python


def tensor(*shape, dtype="float32"):
    return relay.TensorType(shape, dtype)


def strided_convolution(size):
    data, weight = relay.var("data", tensor(1, 3, size, size)), relay.var("weight")
    conv = relay.nn.conv2d(data, weight, strides=(2, 2), padding=(1, 1), channels=4, kernel_size=(3, 3))
    x, w = numbers(1, 3, size, size), numbers(4, 3, 3, 3)
    return relay.Function(relay.analysis.free_vars(conv), conv), x, w, conv2d_nchw_python(x, w, 2, 1)


SIZES = pytest.mark.parametrize("size", [9, pytest.param(224, marks=pytest.mark.thorough)])


@SIZES
def test_a_convolution_runs_on_cuda_in_the_old_spelling(size):
    function, x, w, wanted = strided_convolution(size)
    with relay.build_config(opt_level=3):
        graph, lib, params = relay.build_module.build(
            relay.Module.from_expr(function), tex.target.cuda(), "llvm", {"weight": tex.nd.array(w)}
        )
    module = graph_runtime.create(graph, lib, tex.gpu())
    module.set_input("data", x)
    module.set_input(**params)
    module.run()
    np.testing.assert_array_equal(module.get_output(0, tex.nd.empty(wanted.shape)).asnumpy(), wanted)


@SIZES
def test_a_convolution_runs_on_cuda_in_the_new_spelling(size):
    function, x, w, wanted = strided_convolution(size)
    with tex.transform.PassContext(opt_level=3):
        lib = relay.build(tex.IRModule.from_expr(function), target=tex.target.cuda())
    module = graph_executor.GraphModule(lib["default"](tex.cuda()))
    module.run(data=x, weight=w)
    np.testing.assert_array_equal(module.get_output(0).numpy(), wanted)


@pytest.mark.thorough
def test_the_old_triple_is_saved_and_loaded(tmp_path):
    function, x, w, wanted = strided_convolution(9)
    graph, lib, params = relay.build(function, "llvm", params={"weight": w, "unknown": w})
    lib.export_library(tmp_path / "lib.so")
    module = graph_runtime.create(graph, tex.module.load(tmp_path / "lib.so"), tex.cpu())
    module.load_params(relay.save_param_dict(params))
    module.set_input(weight=w)  # programs pass the params that they gave, as well as those that they got
    module.run(data=x)
    np.testing.assert_array_equal(module.get_output(0).numpy(), wanted)


def test_an_evaluator_compiles_for_the_shapes_of_each_call():
    x, y = relay.var("x", shape=(relay.Any(), 2)), relay.var("y")
    function = relay.Function([x, y], relay.Tuple([x * y, relay.Tuple([y, -x])]))
    run = relay.create_executor("vm", tex.IRModule.from_expr(function), tex.cpu(), "llvm").evaluate()
    first, second = run(numbers(3, 2), y=2.0), run(tex.nd.array(numbers(1, 2)), numbers(2))
    run(numbers(3, 2) + 1, 5.0)
    np.testing.assert_array_equal(first[0].numpy(), numbers(3, 2) * 2)
    np.testing.assert_array_equal(second[1][0].numpy(), numbers(2))
    np.testing.assert_array_equal(second[1][1].numpy(), -numbers(1, 2))
    with refused("argument-mismatch", r"x is Tensor\[\(\?, 2\), float32\], but it is given Tensor\[\(3\)"):
        run(numbers(3), 1.0)
    with refused("argument-mismatch", r"takes \(x, y\), but it is given 1 argument\(s\), z"):
        run(numbers(3, 2), z=1.0)
    with refused("not-supported", "is not static"):
        relay.build(function, params={"y": 1.0})


def test_an_expression_evaluates_to_its_value():
    x, y = relay.var("x", "int32"), relay.var("y", "int32")
    square = relay.Function([x], x * x)
    value = relay.create_executor().evaluate(relay.Let(x, square(y), x - y), {y: relay.const(7)})
    assert (value.dtype, value.numpy()) == ("int32", 42)


def test_weights_are_given_their_shapes():
    x = relay.var("data", shape=(2, 9, 9, 4), dtype="float16")
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    x = testing.layers.conv2d(x, channels=6, kernel_size=(3, 2), groups=2, name="a", **layouts)
    x = testing.layers.batch_norm_infer(x, axis=-1, name="b")
    x = testing.layers.conv2d_transpose(x, channels=5, kernel_size=2, strides=2, name="c", data_layout="NHWC")
    x = testing.layers.dense_add_bias(relay.nn.batch_flatten(x), units=10, name="d")
    main = relay.transform.InferType()(tex.IRModule.from_expr(x))["main"]
    assert {x.name_hint: x.checked_type.concrete_shape for x in main.params} == {
        "data": (2, 9, 9, 4),
        "a_weight": (3, 2, 2, 6),
        **{f"b_{name}": (6,) for name in ("gamma", "beta", "moving_mean", "moving_var")},
        "c_weight": (6, 5, 2, 2),
        "d_weight": (10, 14 * 16 * 5),
        "d_bias": (10,),
    }
    assert main.ret_type == main.body.checked_type == x.checked_type == tensor(2, 10, dtype="float16")
    assert [extent.value for extent in main.ret_type.shape] == [2, 10]


def test_only_the_old_module_infers_types_by_itself():
    function, *_ = strided_convolution(9)
    old, new = relay.Module(), tex.IRModule()
    old["main"] = new["main"] = function
    assert old["main"].params[1].checked_type == tensor(4, 3, 3, 3)
    assert new["main"] is function


@pytest.mark.parametrize(
    ("codes", "shape"),
    [
        ((4, 0, 2), (4, 3, 2)),
        ((6, 1, -1), (6, 1, 4)),
        (-1, (24,)),
        ((2, -2, 1), (2, 3, 4, 1)),
        ((-3, 0), (6, 4)),
        ((-1, 0, 0), (2, 3, 4)),
        ((0, 0, -4, -1, 2), (2, 3, 2, 2)),
        (relay.const([12, 2]), (12, 2)),
        (np.array([3, 8]), (3, 8)),
    ],
)
def test_reshape_reads_its_codes(codes, shape):
    assert relay.reshape(relay.var("x", shape=(2, 3, 4)), codes).checked_type == tensor(*shape)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1, "int32"), (0.5, "float32"), (True, "bool"), (np.ones(2), "float32"), (tex.nd.array(np.ones(2)), "float64")],
)
def test_a_constant_is_32_bits_unless_it_is_an_ndarray(value, dtype):
    assert relay.const(value).checked_type.dtype == dtype


def test_binding_parameters_removes_them():
    function, _, w, _ = strided_convolution(9)
    bound = relay.build_module.bind_params_by_name(function, {"weight": w})
    assert bound.params == function.params[:1]
    np.testing.assert_array_equal(bound.body.args[1].data.numpy(), w)
    assert (bound.body.op, bound.body.attrs.strides) == (relay.op.get("nn.conv2d"), (2, 2))


def test_the_text_names_each_step_once():
    x, other = relay.var("x", shape=(4,)), relay.var("x", shape=(2,))
    half = relay.split(x * relay.const(0.5), 2)[1]
    body = relay.Tuple([(half + other).astype("int8"), half, relay.const([1, 2])])
    assert relay.Function([x], body).astext() == (
        "free_var %x_1: Tensor[(2), float32];\n"
        "fn (%x: Tensor[(4), float32]) -> (Tensor[(2), int8], Tensor[(2), float32], Tensor[(2), int32]) {\n"
        "  %0 = multiply(%x, 0.5) /* ty=Tensor[(4), float32] */;\n"
        "  %1 = split(%0, indices_or_sections=2) /* ty=(Tensor[(2), float32], Tensor[(2), float32]) */;\n"
        "  %2 = %1.1 /* ty=Tensor[(2), float32] */;\n"
        "  %3 = add(%2, %x_1) /* ty=Tensor[(2), float32] */;\n"
        '  %4 = cast(%3, dtype="int8") /* ty=Tensor[(2), int8] */;\n'
        "  (%4, %2, meta[relay.Constant][0]) /* ty=(Tensor[(2), int8], Tensor[(2), float32], Tensor[(2), int32]) */\n"
        "}"
    )
    assert str(relay.exp(relay.var("y"))) == "free_var %y;\nexp(%y)"


def test_functions_are_equal_but_for_the_names_of_their_parameters():
    def function(name, axis=0, number=1.0):
        return relay.sum(relay.var(name, shape=(2, 2)) + relay.const(number), axis).as_function()

    assert tex.ir.structural_equal(function("x"), function("y"))
    assert tex.ir.structural_equal(function("x"), pickle.loads(pickle.dumps(function("x"))))
    assert not tex.ir.structural_equal(function("x").body, function("x").body)
    assert not tex.ir.structural_equal(function("x"), function("x", axis=1))
    assert not tex.ir.structural_equal(function("x"), function("x", number=2.0))


def chain(length):
    x = y = relay.var("x", shape=(2,))
    for _ in range(length):
        y = relay.maximum(y, y) + x
    return relay.Function([x], y)


@pytest.mark.thorough
def test_a_deep_network_is_typed_bound_and_printed():
    function = chain(600)
    assert function(relay.const([1.0, 2.0])).checked_type == tensor(2)
    assert len(str(function).splitlines()) == 1202


@pytest.mark.thorough
def test_a_deep_network_runs():
    np.testing.assert_array_equal(relay.build(chain(600))(numbers(2)), 601 * numbers(2))


def test_a_mismatch_names_the_operator_the_shapes_and_the_line():
    x, w = relay.var("x", shape=(1, 3, 8, 8)), relay.var("w", shape=(4, 5, 3, 3))
    conv = relay.nn.conv2d(x, w)
    with refused("bad-shape") as caught:
        relay.build(tex.IRModule.from_expr(relay.nn.relu(conv)))
    what, at, why, *_ = str(caught.value).splitlines()
    assert what == "nn.conv2d cannot take data: Tensor[(1, 3, 8, 8), float32] and weight: Tensor[(4, 5, 3, 3), float32]"
    assert at.endswith("conv = relay.nn.conv2d(x, w)")
    assert "[4, 3, 3, 3]" in why


X, IMAGE, BARE = relay.var("x", shape=(2, 3)), relay.var("image", shape=(1, 2, 4, 4)), relay.var("bare")


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda: X + 1, "wrong-type", "relay.const"),
        (lambda: np.ones(3) * X, "wrong-type", "not ndarray"),
        (lambda: X + relay.const(1), "wrong-type", "float32 and int32 differ"),
        (lambda: X + relay.transpose(X), "bad-shape", "cannot broadcast"),
        (lambda: X.shape, "unknown-name", "checked_type.shape"),
        (lambda: X + BARE, "bad-shape", "the shape of %bare is unknown"),
        (lambda: relay.nn.dense(X, BARE), "bad-shape", "give units"),
        (lambda: relay.nn.dense(X, X, units=5), "bad-shape", r"shape \[5, 3\]"),
        (lambda: relay.nn.conv2d(IMAGE, BARE, channels=2), "bad-shape", "give channels and kernel_size"),
        (lambda: relay.nn.conv2d(IMAGE, BARE, stride=2), "bad-argument", "unexpected keyword argument 'stride'"),
        (lambda: relay.nn.conv2d(IMAGE, BARE, kernel_layout="OIW"), "bad-shape", "kernel_layout"),
        (lambda: relay.nn.relu(relay.nn.batch_norm(X, *[BARE] * 4)), "wrong-type", r"\[0\]"),
        (lambda: relay.nn.pad(X, (1, 1)), "bad-shape", "2 pairs"),
        (lambda: relay.reshape(X, (4, -1)), "bad-shape", "6 elements do not make"),
        (lambda: relay.reshape(X, (-1, -1)), "bad-shape", "only one"),
        (lambda: relay.reshape(X, (0, 0, 0)), "bad-shape", "not there"),
        (lambda: relay.reshape(X, relay.shape_of(X)), "not-supported", "newshape of reshape must be known"),
        (lambda: relay.TupleGetItem(relay.Tuple([X]), 1), "wrong-type", "no field 1"),
        (lambda: relay.Function([X], X, tensor(2)), "bad-shape", "declared to return"),
        (lambda: relay.Function(X, X), "wrong-type", "list of variables"),
        (lambda: relay.var("x", (2, 3)), "wrong-type", "shape="),
        (lambda: relay.build(relay.Function([], X)), "missing-argument", "%x, which is not one of its parameters"),
        (lambda: relay.build(X), "bad-argument", "from_expr"),
        (lambda: relay.build(X.as_function(), params={"x": np.ones(2)}), "argument-mismatch", "x is Tensor"),
        (lambda: tex.IRModule.from_expr(te.placeholder((2,))), "bad-argument", "not Tensor"),
        (lambda: relay.nn.conv2D(X), "not-supported", "does not have relay.nn.conv2D(.|\n)*did you mean 'conv"),
        (lambda: relay.qnn.op.add(X, X), "not-supported", "does not have relay.qnn"),
    ],
)
def test_mistakes_are_explained(mistake, kind, words):
    with refused(kind, words):
        testing.run_infer_type(mistake())


def test_the_perceptron_matches_numpy():
    mod, params = testing.mlp.get_workload(2, image_shape=(1, 4, 4))
    x, (w1, w2, w3) = numbers(2, 1, 4, 4), (params[f"fc{n}_weight"].numpy() for n in (1, 2, 3))
    wanted = softmax_python(((x.reshape(2, -1) @ w1.T).clip(0) @ w2.T).clip(0) @ w3.T)
    got = relay.create_executor("graph", mod, params=params).evaluate()(x)
    np.testing.assert_allclose(got.numpy(), wanted, rtol=1e-4)


@pytest.mark.parametrize(("depth", "weights"), [(18, 11_691_944), (50, 25_549_480)])
@pytest.mark.thorough
def test_a_resnet_has_its_number_of_weights(depth, weights):
    """As in TVM, even the first stage of ResNet-18 projects its shortcut, which takes 64 × 64 of them."""
    main = testing.run_infer_type(testing.resnet.get_net(1, 1000, depth))
    learnt = [x for x in main.params if "moving" not in x.name_hint and "data" not in x.name_hint]
    assert sum(np.prod(x.checked_type.concrete_shape) for x in learnt) == weights


@pytest.mark.thorough
def test_a_resnet_matches_numpy():
    mod, params = testing.resnet.get_workload(num_classes=10, image_shape=(3, 40, 40))
    random = np.random.default_rng(0)
    p = {name: x.numpy() + (len(x.shape) == 1) * random.random(x.shape, "float32") / 4 for name, x in params.items()}

    def norm(x, name, scale=True):
        gamma, beta, mean, var = (
            p[f"{name}_{y}"][:, None, None] for y in ("gamma", "beta", "moving_mean", "moving_var")
        )
        return (x - mean) / np.sqrt(var + 2e-5) * (gamma if scale else 1) + beta

    def conv(x, name, stride=1):
        return conv2d_nchw_python(x, w := p[f"{name}_weight"], stride, w.shape[-1] // 2)

    data = numbers(1, 3, 40, 40)
    x = norm(conv(norm(data, "bn_data", False), "conv0", 2), "bn0").clip(0)
    x = poolnd_python(x, (3, 3), (2, 2), (1, 1), (1, 1), (1, 1), "max")
    for stage, unit in np.ndindex(4, 2):
        name, stride = f"stage{stage + 1}_unit{unit + 1}", 2 if stage and not unit else 1
        entry = norm(x, f"{name}_bn1").clip(0)
        y = conv(norm(conv(entry, f"{name}_conv1", stride), f"{name}_bn2").clip(0), f"{name}_conv2")
        x = y + (x if unit else conv(entry, f"{name}_sc", stride))
    wanted = softmax_python(norm(x, "bn1").clip(0).mean((2, 3)) @ p["fc1_weight"].T + p["fc1_bias"])
    np.testing.assert_allclose(relay.build(mod, "llvm", params=p)(data), wanted, rtol=2e-3)


@pytest.mark.parametrize("freeze", [True, False])
def test_an_onnx_model_becomes_a_module(freeze):
    import onnx

    make, x, w = onnx.helper, numbers(2, 3), numbers(3, 4)
    ports = [[make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", n])] for name, n in [("x", 3), ("y", 4)]]
    nodes = [make.make_node("MatMul", ["x", "w"], ["product"]), make.make_node("Relu", ["product"], ["y"])]
    model = make.make_model(make.make_graph(nodes, "layer", *ports, [onnx.numpy_helper.from_array(w, "w")]))
    mod, params = relay.frontend.from_onnx(model, {"x": (2, 3)}, freeze_params=freeze)
    assert (mod["main"].ret_type, len(params)) == (tensor(2, 4), 0 if freeze else 1)
    mod["main"] = -mod["main"].body
    np.testing.assert_array_equal(relay.build(mod, "llvm", params=params)(x=x), -(x @ w).clip(0))

"""`relay.frontend.from_pytorch`, beside PyTorch itself."""

import numpy as np
import pytest

from tests.support.running import refused
from tex import relay

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning", "ignore:Converting a tensor"),
]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def module_of(torch, forward, **parts):
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


@pytest.mark.parametrize("form", ["traced", "scripted", "plain"])
def test_a_network_gives_pytorchs_numbers_and_its_weights_by_name(torch, form):
    nn, x = torch.nn, torch.randn(2, 3, 6, 6)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(64, 5))
    net(x)
    wanted = net.eval()(x).detach().numpy()
    given = torch.jit.trace(net, x) if form == "traced" else torch.jit.script(net) if form == "scripted" else net
    if form == "plain":
        net[1].train()
    modes, state = [m.training for m in net.modules()], {name: x.clone() for name, x in net.state_dict().items()}

    mod, params = relay.frontend.from_pytorch(given, [("0", x.shape)])
    assert modes == [m.training for m in net.modules()]
    assert all(torch.equal(x, state[name]) for name, x in net.state_dict().items())
    assert params.keys() == state.keys() - {"1.num_batches_tracked"}
    assert all(np.array_equal(x.numpy(), state[name].numpy()) for name, x in params.items())
    assert [x.name_hint for x in mod["main"].params] == ["0", *params]
    np.testing.assert_allclose(relay.build(mod, params=params)(**{"0": x.numpy()}), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_transformers_layer_imports_without_its_dropout(torch, is_traced):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 3, 8)
    layer.self_attn.dropout = 0.0
    given = torch.jit.trace(layer, x, check_trace=False) if is_traced else layer
    mod, params = relay.frontend.from_pytorch(given, [("x", x.shape)])
    assert params.keys() == layer.state_dict().keys()
    wanted = layer.eval()(x).detach().numpy()
    np.testing.assert_allclose(relay.build(mod, params=params)(x.numpy()), wanted, rtol=1e-4, atol=1e-5)


def test_inputs_have_the_dtypes_that_are_given_or_traced_even_if_unread(torch):
    net = module_of(torch, lambda self, ids, spare, x: (self.table(ids), x * 2), table=torch.nn.Embedding(7, 3))
    args = torch.tensor([[1, 6]]), torch.ones(1), torch.ones(2, dtype=torch.float64)
    typed = [("ids", ((1, 2), "int64")), ("spare", (1,)), ("x", ((2,), "double"))]
    for given, infos in [(net, typed), (torch.jit.trace(net, args), [("ids", [1, 2]), ("spare", [1]), ("x", [2])])]:
        mod, params = relay.frontend.from_pytorch(given, infos, use_parser_friendly_name=True)
        model = relay.build(mod, params=params)
        assert list(params) == ["table_weight"]
        assert [(x.name, x.dtype) for x in model.inputs] == [("ids", "int64"), ("spare", "float32"), ("x", "float64")]
        for result, wanted in zip(model(*(x.numpy() for x in args)), net(*args), strict=True):
            np.testing.assert_array_equal(result, wanted.detach().numpy())


def test_a_plain_module_may_decide_by_its_sizes_and_not_by_its_data(torch):
    by_size = module_of(torch, lambda self, x: x + 1 if x.shape[0] > 1 and x.size(0) < 5 else x)
    assert relay.build(relay.frontend.from_pytorch(by_size, [("x", (2,))])[0])(np.ones(2, "float32")).tolist() == [2, 2]
    for forward in (
        lambda self, x: x if (x + 1).sum() > 0 else -x,
        lambda self, x: x * x.max().item(),
        lambda self, x: x + torch.tensor([x[1], x[0]]),
        lambda self, x: x if torch.equal(x, -x) else -x,
        lambda self, x: torch.nn.functional.pad(x, (1, 1), value=x.max()),
        lambda self, x: x if [y := torch.zeros(2), y[:1].copy_(x[1:])][0].any() else -x,
    ):
        with refused("not-supported", "takes a value from its inputs"):
            relay.frontend.from_pytorch(module_of(torch, forward), [("x", (2,))])


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_change_in_place_is_right_or_refused(torch, is_traced):
    def changing(change):
        def forward(self, x):
            change(y := (x if is_traced else x.data) - 2)
            return y

        net = module_of(torch, forward)
        return torch.jit.trace(net, x) if is_traced else net

    x = torch.arange(6.0).reshape(2, 3)
    net = changing(lambda y: (y.__setitem__(1, y[1].mul_(3)), y.relu_()))
    np.testing.assert_array_equal(relay.build(relay.frontend.from_pytorch(net, [("x", (2, 3))])[0])(x.numpy()), net(x))
    for change in (
        lambda y: y.view(-1).add_(1),
        lambda y: y.detach().relu_(),
        lambda y: y[0].add_(1).mul_(2),
        lambda y: (row := y[0], y[:, 1].mul_(2), y.add_(row + 1)),
    ):
        with refused("not-supported", "after changing it in place"):
            relay.frontend.from_pytorch(changing(change), [("x", (2, 3))])


def test_a_script_is_checked_in_the_branches_that_it_takes(torch):
    def scripted(is_in_place):
        relu = "def relu(x, in_place: bool):\n  return x.relu_() if in_place else x.relu()\n"
        net = f"def net(x):\n  y = x - 1\n  return relu(y.view(-1), {is_in_place}) + y.sum()\n"
        return torch.jit.CompilationUnit(relu + net).net

    x = np.array([[0, 3]], "float32")
    assert relay.build(relay.frontend.from_pytorch(scripted(False), [("x", (1, 2))])[0])(x).tolist() == [1, 3]
    with refused("not-supported", "after changing it in place"):
        relay.frontend.from_pytorch(scripted(True), [("x", (1, 2))])


def test_what_cannot_be_imported_is_refused(torch):
    linear, convert = torch.nn.Linear(3, 2), relay.frontend.from_pytorch
    with refused("not-supported", "(?s)cannot export Net to ONNX.*lgamma"):
        convert(module_of(torch, lambda self, x: x.lgamma()), [("x", (2,))])
    with refused("not-supported", "(?s)cannot export Linear to ONNX.*shapes cannot be multiplied"):
        convert(linear, [("x", (2, 4))])
    with refused("bad-argument", "must be a list"):
        convert(linear, {"x": (2, 3)})
    with refused("bad-shape", "whole numbers"):
        convert(linear, [("x", (-1, 3))])
    with refused("bad-argument", "expected a module"):
        convert("model.pt", [("x", (2, 3))])
    with refused("not-supported", "custom_convert_map"):
        convert(linear, [("x", (2, 3))], {"aten::linear": print})

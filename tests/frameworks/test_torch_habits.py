"""What else a researcher's code does to an operator. Each gives what it gives with PyTorch's own."""

import re

import pytest

import tex
from tests import api_page
from tex import te

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def op(torch):
    return tex.torch.op(lambda x, w: x * x * w)


def gradients(f, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    f(*inputs).sum().backward()
    return [x.grad for x in inputs]


def checkpointed(torch, f, x, w):
    from torch.utils.checkpoint import checkpoint

    return [gradients(lambda *a, way=way: checkpoint(f, *a, use_reentrant=way), x, w) for way in (False, True)]


def inference(torch, f, x, w):
    with torch.inference_mode():
        made = f(x, w)
    return f(made, w)


def grad_enabled_in_inference(torch, f, x, w):
    w = w.clone().requires_grad_()
    f(x, w)
    with torch.inference_mode(), torch.enable_grad():
        made = f(x, w)
    return made.requires_grad, made.clone()


def without_elements(torch, f, x, w):
    with torch._subclasses.FakeTensorMode() as mode:
        fake = gradients(f, mode.from_tensor(x), mode.from_tensor(w))
    return [[*y.shape] for y in (*fake, *gradients(f, x.to("meta"), w.to("meta")))]


def subclass(torch, f, x, w):
    class Tagged(torch.Tensor):
        pass

    y = f(x.as_subclass(Tagged), w)
    return type(y) is Tagged, y.as_subclass(torch.Tensor)


def symbolic_trace(torch, f, x, w):
    return torch.fx.symbolic_trace(lambda x, w: f(x, w=w) + 1)(x, w)


@pytest.mark.parametrize(
    "use", [checkpointed, inference, grad_enabled_in_inference, without_elements, subclass, symbolic_trace]
)
def test_it_is_like_one_of_pytorchs(torch, op, use):
    x, w = torch.randn(2, 5)
    torch.testing.assert_close(use(torch, op, x, w), use(torch, lambda x, w: x * x * w, x, w))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("te.compute(x.shape, lambda j: x[j] * w[j])", "must be an argument"),
        ("te.compute(x.shape, lambda j: w[None, j + 1])", "must be an argument"),
        ("te.compute(x.shape, lambda j: x[j] * w[0])", "must be an argument"),
        ("te.compute(x.shape, lambda j: w[0] * x[j])", "must be an argument"),
        ("x * w", "must be an argument"),
        ("w * x", "must be an argument"),
        ("x * te.placeholder((), name='t')", "must be an argument"),
        ("te.compute(x.shape, lambda j: torch.exp(2 * x[j]))", "use te.exp("),
        ("te.compute(x.shape, lambda j: torch.where(x[j] > 0, 1, 0))", "use te.if_then_else("),
        ("torch.relu(x)", "use topi.nn.relu(x)"),
        ("torch.nn.functional.relu(x)", "use topi.nn.relu(x)"),
        ("torch.cat([x, x])", "use topi.concatenate("),
    ],
)
def test_pytorch_inside_a_definition_is_explained(torch, code, words):
    names = {"te": te, "torch": torch, "w": torch.nn.Parameter(torch.ones(3))}
    with pytest.raises(tex.TexError, match=re.escape(words)):
        tex.torch.op(lambda x: eval(code, names | {"x": x}))(torch.ones(3))


def test_sizes_are_still_numbers_to_pytorch(torch):
    shape = te.placeholder((2, 3)).shape
    assert torch.ones(shape)[: shape[0] - 1].shape == (1, 3)


def test_a_parameter_that_becomes_a_constant_is_warned_of(torch, recwarn):
    scale, x = torch.nn.Parameter(torch.tensor(2.0)), torch.ones(3, requires_grad=True)
    assert tex.torch.op(lambda x: x * float(scale.detach()))(x)[0] == 2
    assert not [x for x in recwarn if x.category is tex.TexWarning]
    with pytest.warns(tex.TexWarning, match="must be an argument") as caught:
        assert tex.torch.op(lambda x: x * float(scale))(x)[0] == 2
    assert caught[0].filename == __file__


def test_a_decorated_method_is_explained(torch):
    class Layer(torch.nn.Module):
        @tex.torch.op(dynamic={"x": 0})
        def forward(self, x):
            return x * self.w

    with pytest.raises(tex.TexError, match=r"gets no self.*f\(x, self.w\)"):
        Layer()(torch.ones(3))


def test_the_api_page_has_the_operators_parameters(torch):
    assert f"tex.torch.op{api_page.signature(tex.torch.op.__init__)}" in api_page.OUTLINE

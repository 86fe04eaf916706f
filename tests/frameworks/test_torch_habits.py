"""What else a researcher's code does to an operator. Each gives what it gives with PyTorch's own."""

import pytest

import tex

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

"""Under autocast, products run in the low type and other sums in float32."""

import pytest

import tex
from tex import te, topi

pytestmark = pytest.mark.frameworks


def normed(x):
    return x * topi.rsqrt(topi.sum(x * x, -1, True) / x.shape[-1])


def attend(q, k, v):
    return topi.matmul(topi.nn.softmax(topi.nn.dense(q, k) * 0.25), v)


def weighted_loss(x, w):
    k, squares = te.reduce_axis((0, x.shape[1])), x * x
    return te.compute(x.shape[:1], lambda i: te.sum(squares[i, k] * w[0, k], k))


# Each takes bfloat16 activations and then float32 weights, all of 16 x 16, and gives this type.
CASES = {
    "layer": (lambda x, w: topi.tanh(topi.nn.dense(x, w)), lambda x, w: (x @ w.T).tanh(), "bfloat16"),
    "residual": (lambda x, w, r: topi.nn.dense(x, w) + r, lambda x, w, r: x @ w.T + r, "float32"),
    "attention": (attend, lambda q, k, v: (q @ k.T * 0.25).softmax(-1) @ v, "bfloat16"),
    "softmax": (lambda x: topi.nn.softmax(x), lambda x: x.softmax(-1), "float32"),
    "loss": (weighted_loss, lambda x, w: (x * x * w[0]).sum(1), "float32"),
    "scan": (lambda x: topi.cumsum(x, 0), lambda x: x.cumsum(0), "float32"),
    "total": (lambda x, w: topi.sum(topi.nn.dense(x, w), 1), lambda x, w: (x @ w.T).sum(1), "float32"),
    "elementwise": (lambda x: topi.nn.relu(x), lambda x: x.relu(), "bfloat16"),
    "promoted": (
        lambda x, w: topi.concatenate([x, w]),
        lambda x, w: x.new_empty(32, 16).slice_scatter(x, 0, 0, 16).slice_scatter(w, 0, 16),
        "float32",
    ),
    "classifier": (
        lambda x, w: topi.nn.log_softmax(topi.nn.dense(x, w)),
        lambda x, w: (x @ w.T).log_softmax(-1),
        "float32",
    ),
    "norm_first": (
        lambda x, w: topi.nn.relu(topi.nn.dense(normed(x), w)),
        lambda x, w: (x * x.square().mean(-1, True).rsqrt() @ w.T).relu(),
        "bfloat16",
    ),
}


def agree(torch, op, plain, dtype, rows=16):
    count = plain.__code__.co_argcount
    inputs = [torch.randn(rows, 16).bfloat16(), *(torch.randn(16, 16) / 4 for _ in range(count - 1))]
    inputs = [x.requires_grad_() for x in inputs]
    with torch.autocast("cpu", torch.bfloat16):
        got = op(*inputs)
    want = plain(*(x.float() for x in inputs))
    assert got.dtype is getattr(torch, dtype)
    torch.testing.assert_close(got.float(), want, rtol=0.02, atol=0.04)
    head = torch.randn_like(got) * (want.abs() > 0.04)  # away from ReLU's corner
    grads = (torch.autograd.grad(y, inputs, head.to(y.dtype)) for y in (got, want))
    torch.testing.assert_close(*grads, rtol=0.03, atol=0.1)


@pytest.mark.parametrize("case", CASES)
def test_the_structure_decides(torch, case):
    definition, plain, dtype = CASES[case]
    agree(torch, tex.torch.op(definition), plain, dtype)


def test_only_the_product_of_a_classifier_is_low(torch):
    x, w = torch.randn(16, 16), torch.randn(16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        got = tex.torch.op(CASES["classifier"][0])(x, w)
    torch.testing.assert_close(got, (x.bfloat16() @ w.bfloat16().T).float().log_softmax(-1))


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["layer", "classifier"])
def test_compiled_and_with_sizes_that_vary(torch, case):
    definition, plain, dtype = CASES[case]
    compiled = torch.compile(tex.torch.op(definition), backend="aot_eager", fullgraph=True)
    for rows in (16, 5, 7):
        agree(torch, compiled, plain, dtype, rows)
    assert compiled(torch.randn(16, 16), torch.randn(16, 16)).dtype is torch.float32


def test_a_bias_is_low_too_even_for_one_sample(torch):
    x, w, bias = torch.randn(1, 16), torch.randn(16, 16), torch.randn(16)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = tex.torch.op(topi.nn.dense)(x, w, bias), torch.nn.functional.linear(x, w, bias)
    torch.testing.assert_close(got, want)


@pytest.mark.thorough
def test_a_transposed_convolution_is_low(torch):
    x, w = torch.rand(2, 4, 3, 3), torch.rand(4, 3, 3, 3)
    op = tex.torch.op(lambda x, w: topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 0, x.dtype, (0, 0)))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(op(x, w), torch.conv_transpose2d(x, w, stride=2))


def test_one_keyword_overrides_it(torch):
    x = torch.randn(4).half()
    with torch.autocast("cpu", torch.bfloat16):
        for rule, dtype in [("low", torch.bfloat16), ("float32", torch.float32), ("off", torch.float16)]:
            torch.testing.assert_close(tex.torch.op(lambda x: x * 2, autocast=rule)(x), x.to(dtype) * 2)
        assert tex.torch.op(lambda x: x * 2, autocast="low")(x.double()).dtype is torch.float64
    with pytest.raises(tex.TexError, match="'low', 'float32', 'off'"):
        tex.torch.op(lambda x: x, autocast=True)


def test_a_fixed_program_gets_the_types_that_it_declares(torch):
    A, x = te.placeholder((4,)), torch.randn(4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(tex.torch.op(tex.jit(A, A + 1))(x), x.float() + 1)


@pytest.mark.parametrize("order", [(0.5, 0.75, 2.0), (2.0, 3.0, 0.5)])
def test_the_types_do_not_depend_on_earlier_calls(torch, order):
    op = tex.torch.op(lambda x, w, t: topi.nn.softmax(topi.nn.dense(x, w)) if t > 1 else topi.nn.dense(x, w))
    with torch.autocast("cpu", torch.bfloat16):
        found = [op(torch.ones(3, 4), torch.ones(3, 4), t).dtype for t in order]
    assert found == [torch.float32 if t > 1 else torch.bfloat16 for t in order]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_new_size_takes_one_run_of_the_definition(torch, capsys, dtype):
    op = tex.torch.op(lambda x, w: print("run") or topi.nn.dense(x, w), dynamic={"x": 0})
    with torch.autocast("cpu", torch.bfloat16):
        for rows in (3, 5):
            capsys.readouterr()
            x = torch.ones(rows, 4, dtype=getattr(torch, dtype))
            assert op(x, x[:2]).tolist() == [[4, 4]] * rows
    assert capsys.readouterr().out == "run\n"

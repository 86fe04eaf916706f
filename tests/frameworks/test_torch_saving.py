"""What a forward pass saves for its backward pass."""

import gc
import weakref

import pytest

import tex
from tex import te, topi

pytestmark = pytest.mark.frameworks


def layer(x, w):
    return topi.tanh(topi.nn.dense(x, w))


def swish_layer(x, w):
    z = topi.nn.dense(x, w)
    return z * topi.sigmoid(z)


def attention(q, k, v):
    return topi.matmul(topi.nn.softmax(topi.nn.dense(q, k)), v)


def leaves(torch, *shapes):
    torch.manual_seed(0)
    return [(torch.randn(shape, dtype=torch.float64) / 8).requires_grad_() for shape in shapes]


def saved_by(torch, op, tensors):
    """Call an operator, and list the tensors other than its inputs that autograd keeps."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = op(*tensors)
    return result, saved[len(tensors) :]


def same_gradients(torch, ours, theirs, tensors):
    head = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, tensors, head) for y in (ours, theirs)))


@pytest.fixture
def operands(torch):
    return leaves(torch, (96, 256), (64, 256))


def test_an_output_is_kept_where_it_lies(torch, operands):
    y, (saved,) = saved_by(torch, tex.torch.op(layer), operands)
    assert saved.data_ptr() == y.data_ptr()
    same_gradients(torch, y, torch.tanh(operands[0] @ operands[1].T), operands)


def test_a_product_is_saved_until_the_backward_pass(torch, operands):
    y, saved = saved_by(torch, tex.torch.op(swish_layer), operands)
    torch.testing.assert_close(saved, [z := operands[0] @ operands[1].T])
    held = weakref.ref(saved.pop())
    same_gradients(torch, y, torch.nn.functional.silu(z), operands)
    gc.collect()
    assert held() is None


def test_scores_are_never_saved(torch):
    q, k, v = tensors = leaves(torch, *[(256, 16)] * 3)
    y, saved = saved_by(torch, tex.torch.op(attention), tensors)
    assert max(x.numel() for x in saved) <= q.numel()
    same_gradients(torch, y, torch.softmax(q @ k.T, 1) @ v, tensors)


def test_small_and_linear_operators_save_nothing(torch, operands):
    assert not saved_by(torch, tex.torch.op(layer), leaves(torch, (3, 4), (5, 4)))[1]
    assert not saved_by(torch, tex.torch.op(topi.nn.dense), operands)[1]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_an_output_may_be_changed_in_place(torch, operands, backend, is_inside):
    op = tex.torch.op(layer)
    step = (lambda x, w: op(x, w).mul_(3)) if is_inside else (lambda x, w: op(x, w))
    y = (torch.compile(step, backend=backend, fullgraph=True) if backend else step)(*operands)
    same_gradients(torch, y if is_inside else y.mul_(3), torch.tanh(operands[0] @ operands[1].T) * 3, operands)


def test_saved_tensors_are_no_constants_to_a_second_derivative(torch, operands):
    def penalty(y):
        return sum(x.square().sum() for x in torch.autograd.grad(y.sum(), operands, create_graph=True))

    theirs = torch.nn.functional.silu(operands[0] @ operands[1].T)
    same_gradients(torch, penalty(tex.torch.op(swish_layer)(*operands)), penalty(theirs), operands)


def test_checkpoints_and_batched_heads(torch, operands):
    op, theirs = tex.torch.op(layer), torch.tanh(operands[0] @ operands[1].T)
    heads = torch.randn(2, *theirs.shape, dtype=theirs.dtype)

    def batched(y):
        return torch.vmap(lambda head: torch.autograd.grad(y, operands, head, retain_graph=True))(heads)

    torch.testing.assert_close(batched(op(*operands)), batched(theirs))
    same_gradients(torch, torch.utils.checkpoint.checkpoint(op, *operands, use_reentrant=False), theirs, operands)


def test_a_bprop_reads_the_saved_output(torch, operands):
    def bprop(x, w, out, dout):
        return topi.matmul(dout * out, w), None

    custom = tex.Custom(layer, func_type="te", bprop=bprop)
    y, saved = saved_by(torch, tex.torch.op(lambda x, w: custom(x, w)), operands)
    assert len(saved) == 1
    torch.testing.assert_close(torch.autograd.grad(y.sum(), operands[0])[0], y @ operands[1])


def test_a_scan_is_not_run_again(torch):
    def recurrence(x):
        state = te.placeholder(x.shape, x.dtype)
        first = te.compute((1, x.shape[1]), lambda _, i: x[0, i])
        return te.scan(first, te.compute(x.shape, lambda t, i: te.tanh(state[t - 1, i] + x[t, i])), state)

    (x,) = leaves(torch, (8, 512))
    rows = [x[0]]
    for row in x[1:]:
        rows.append(torch.tanh(rows[-1] + row))
    y, saved = saved_by(torch, tex.torch.op(recurrence), [x])
    assert len(saved) == 1
    same_gradients(torch, y, torch.stack(rows), [x])


def test_states_that_outgrow_the_operands_are_not_saved(torch):
    def recurrence(x, decay):
        state = te.placeholder((*x.shape, *decay.shape), x.dtype)
        first = te.compute((1, *state.shape[1:]), lambda _, i, n: x[0, i])
        update = te.compute(state.shape, lambda t, i, n: state[t - 1, i, n] * decay[n] + x[t, i])
        return topi.sum(te.scan(first, update, state), 2)

    assert not saved_by(torch, tex.torch.op(recurrence), leaves(torch, (64, 32), (8,)))[1]


def test_the_gradient_of_a_sum_is_a_view(torch):
    (x,) = leaves(torch, (200, 300))
    y = tex.torch.op(lambda x: topi.sum(x, 0) * 2)(x)
    assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0].stride() == (0, 1)
    same_gradients(torch, y, x.sum(0) * 2, [x])


def test_stop_gradient_in_both_modes(torch):
    op = tex.torch.op(lambda x: x * te.stop_gradient(x))
    (x,) = leaves(torch, (5,))
    torch.testing.assert_close(torch.func.jvp(op, (x,), (torch.ones_like(x),))[1], x)
    same_gradients(torch, op(x), x * x.detach(), [x])

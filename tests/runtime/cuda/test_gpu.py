"""Built functions on a real GPU, through each driver and with other libraries' arrays."""

import numpy as np
import pytest

import tex
from tex import te, topi
from tex.runtime.backends.cuda.devices import real_device

pytestmark = pytest.mark.gpu

A_VALUES, B_VALUES = (np.random.default_rng(0).integers(-4, 5, x).astype("float32") for x in [(70, 33), (33, 90)])


@pytest.fixture
def matmul():
    if real_device(0) is None:
        pytest.skip("there is no GPU")
    A, B = te.placeholder(A_VALUES.shape, name="A"), te.placeholder(B_VALUES.shape, name="B")
    C = topi.matmul(A, B)
    return tex.build(topi.cuda.schedule_matmul(C), [A, B, C], "cuda")


def test_timing_uses_the_device(matmul):
    arrays = [tex.nd.array(x, tex.cuda()) for x in (A_VALUES, B_VALUES, np.zeros((70, 90), "float32"))]
    timing = matmul.time_evaluator(matmul.entry_name, tex.cuda(), number=3, repeat=2)(*arrays)
    assert timing.min > 0
    assert not timing.emulated
    np.testing.assert_array_equal(arrays[2].numpy(), A_VALUES @ B_VALUES)


def test_pytorch_tensors_are_arguments(matmul):
    torch = pytest.importorskip("torch")
    a, b, c = torch.from_numpy(A_VALUES).cuda(), torch.from_numpy(B_VALUES).cuda(), torch.zeros(70, 90, device="cuda")
    matmul(a, b, c)
    np.testing.assert_array_equal(c.cpu().numpy(), A_VALUES @ B_VALUES)
    with pytest.raises(tex.TexError, match="B must be contiguous"):
        matmul(a, b.T.contiguous().T, c)


def test_cupy_arrays_are_arguments_and_can_view_ours(matmul):
    cupy = pytest.importorskip("cupy")
    c = tex.nd.empty((70, 90), "float32", tex.cuda())
    matmul(cupy.asarray(A_VALUES), cupy.asarray(B_VALUES), c)
    np.testing.assert_array_equal(cupy.asarray(c).get(), A_VALUES @ B_VALUES)


def test_pycuda_arrays_are_arguments(matmul):
    pytest.importorskip("pycuda.autoprimaryctx")
    from pycuda import gpuarray

    c = gpuarray.empty((70, 90), "float32")
    matmul(gpuarray.to_gpu(A_VALUES), gpuarray.to_gpu(B_VALUES), c)
    np.testing.assert_array_equal(c.get(), A_VALUES @ B_VALUES)


def test_a_graph_of_pytorchs_replays_calls_and_reports_their_faults(matmul):
    torch = pytest.importorskip("torch")
    A, Rows = te.placeholder((70, 90), name="A"), te.placeholder((2,), "int32", name="Rows")
    Sums = topi.sum(te.compute((2, 90), lambda i, j: A[Rows[i], j]), 1)
    sums = tex.jit([A, Rows], [Sums, topi.multiply(Sums, 2)], "cuda", checked=True)
    a, b, c = (torch.zeros(shape, device="cuda") for shape in ((70, 33), (33, 90), (70, 90)))
    rows = torch.tensor([3, 69], dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        matmul(a, b, c)
        _, doubled = sums(c, rows)
    a.copy_(torch.from_numpy(A_VALUES)), b.copy_(torch.from_numpy(B_VALUES))
    graph.replay()
    np.testing.assert_array_equal(doubled.numpy(), 2 * (A_VALUES @ B_VALUES)[[3, 69]].sum(1))
    rows.fill_(1 << 30)
    graph.replay()
    with pytest.raises(tex.TexError, match="outside its shape"):
        doubled.numpy()
    assert torch.ones(1, device="cuda").item() == 1

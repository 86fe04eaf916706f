"""Each formula of the gallery, at a small and ragged size, gives the values and the gradients of its reference."""

import pytest

import tex

pytestmark = pytest.mark.frameworks

CASES = {
    "plain": lambda x: x.attention("float32", 1, 2, 21, 18),
    "causal": lambda x: x.attention("float32", 1, 2, 29, 18, causal=True),
    "grouped": lambda x: x.attention("float32", 2, 6, 19, 8, causal=True, key_heads=2),
    "decoding": lambda x: x.attention("float32", 2, 4, 75, 16, key_heads=2, queries=1),
    "windowed": lambda x: x.windowed("float32", 1, 2, 45, 8, window=7),
    "soft_capped": lambda x: x.soft_capped("float32", 1, 2, 21, 8, cap=2.0),
    "alibi": lambda x: x.alibi("float32", 1, 3, 21, 8),
    "dropout": lambda x: x.dropout("float32", 2, 2, 19, 18, rate=0.3),
    "neighbourhood": lambda x: x.neighbourhood("float32", 1, 2, 4, 5, 16, size=3),
    "cross_entropy": lambda x: x.cross_entropy("float32", 19, 20, 45),
    "kernel_sum": lambda x: x.kernel_sum(21, 35, 3, 2, width=0.8),
    "selective_scan": lambda x: x.selective_scan(2, 11, 5, 4),
    "deformable": lambda x: x.deformable("float32", 2, 16, 5, 16),
    "sparse_times_dense": lambda x: x.sparse_times_dense(30, 50, 7),
    "embedding_bag": lambda x: x.embedding_bag("float32", 20, 9, 30, 50),
    "segment_softmax": lambda x: x.segment_softmax(30, 50, 3),
    "four_bits": lambda x: x.four_bits("float32", 3, 48, 7, group=16),
}
ON_CUDA = {
    "causal": lambda x: x.attention("float16", 1, 1, 37, 16, causal=True),
    "cross_entropy": lambda x: x.cross_entropy("bfloat16", 13, 16, 75),
    "four_bits": lambda x: x.four_bits("float16", 3, 64, 7, group=32),
    "segment_softmax": CASES["segment_softmax"],
}


def check(make, target):
    from benchmarks import cases
    from benchmarks.gallery import operators

    case = make(operators)._replace(trains=True)
    inputs = cases.inputs_of(case, "cpu")
    results = cases.caller(case, tex.torch.op(case.formula, target=target), inputs)()
    assert cases.error_of(results, cases.exact_results(case, inputs)) < cases.TOLERANCES[case.dtype]


@pytest.mark.parametrize("name", CASES)
def test_a_formula_gives_what_its_reference_does(name):
    check(CASES[name], "c")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ON_CUDA)
def test_a_formula_gives_what_its_reference_does_on_cuda(name):
    check(ON_CUDA[name], "cuda")


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("name", ["alibi", "decoding", "neighbourhood", "kernel_sum", "sparse_times_dense", "windowed"])
def test_the_benchmark_compares_like_with_like(name, capsys):
    from benchmarks.contest import Setting, measure
    from benchmarks.gallery import operators

    assert measure(CASES[name](operators), Setting("cpu", "c", compiles=False, by_cpu_time=True)) > 0
    assert "without" not in capsys.readouterr().out


def test_the_benchmark_counts_scratch_memory():
    import torch

    from benchmarks.contest import scratch_of

    A = tex.te.placeholder((100000,), name="A")
    C = A * 2 + 1
    op, a = tex.torch.op(tex.te.create_schedule(C.op), [A, C]), torch.ones(100000)
    assert scratch_of(lambda: [op(a)], [a]) == a.nbytes

"""Each operator of the GPU's benchmark, at a small size: the formula and its gradients give what the peer does."""

import pytest

pytestmark = pytest.mark.frameworks

CASES = [
    ("product", "float16", 20, 33, 70, (2,)),
    ("linear", "bfloat16", 24, 64, 16, "gelu"),
    ("linear", "float32", 24, 64, 16, "residual"),
    ("convolution", "float16", 2, 8, 6, 16, 3, 2, "nhwc", True),
    ("convolution", "float32", 2, 3, 9, 8, 3, 1, "nchw", True),
    ("depthwise", "float32", 2, 3, 9, 5, 2, True),
    *(("of_a_matrix", name, "float16", 9, 50) for name in ("sum of squares", "softmax", "layer norm", "rms norm")),
    ("adder", "float32", 2, 8, 5, 8),
    ("per_sample", "float16", 2, 8, 5, 8),
]


@pytest.mark.parametrize("case", CASES, ids=lambda x: "-".join(map(str, x[:3])))
def test_a_formula_gives_what_its_peer_does_on_cuda(case):
    from benchmarks import operators
    from benchmarks.contest import Setting, checked_runs, inputs_of

    name, *arguments = case
    case = getattr(operators, name)(*arguments)
    runs, _ = checked_runs(case, Setting("cpu", "cuda", compiles=False), inputs_of(case, "cpu"))
    assert list(runs) == ["tex", "eager"]

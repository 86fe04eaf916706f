"""The inner loops of large products, as NVIDIA's assembler makes them.

The limits are the counts of hand-written kernels with the same tiles, whose `wgmma` forms reach 0.91 of cuBLAS and 0.95
of cuDNN on an H200. These are the instructions in one step, by `nvdisasm`:

                                                                matrix    all in tex's    hand-written
    mma.sync, 4096³, tiles of 128 × 128                           128         233             255
    wgmma, 4096³, tiles of 128 × 256                                4         120             132
      with the right operand as [k, n]                              4         118             171
      fed by the copy engine                                        4         115             117
      the same, 8192 × 3072 × 768, in blocks that stay              4         114              98 (a warp only copies)
    3 × 3 convolution in NHWC, without the copy engine              4         161             162
      its data gradient, and its weight gradient                    4         166, 135
"""

import pytest

from tests.support.assembly import disassembled, inner_loop
from tests.support.contractions import convolution, jitted, product, with_gradients

pytestmark = pytest.mark.thorough


def main_loop(func, arch, marker):
    """Find the loop of the product, after checking that no kernel has a spill or a bank conflict."""
    for kernel in func.module.report():
        assert kernel.spill_bytes == 0
        assert {x.conflicts for x in kernel.accesses} <= {1, None}
    loop = inner_loop(disassembled(func.module, arch), marker)
    assert not {"LDG", "STG", "STS", "LDS", "LDL", "STL"} & set(loop)
    print(loop.total(), loop)
    return loop


@pytest.mark.parametrize("order", ["nt", "nn", "tn"])
def test_wgmma_on_cuda(order):
    func = jitted(*product(4096, 4096, 4096, "bfloat16", order), "cuda -arch=sm_90", copy_engine=False)
    loop = main_loop(func, "90a", "HGMMA")
    assert (loop["HGMMA"], loop["WARPGROUP.DEPBAR"]) == (4, 1)  # serialized products would each have a wait
    assert loop.total() <= (132 if order == "nt" else 171)


@pytest.mark.parametrize(("order", "boxes"), [("nt", 2), ("nn", 5), ("tn", 6)])
def test_the_copy_engine_on_cuda(order, boxes):
    loop = main_loop(jitted(*product(4096, 4096, 4096, "bfloat16", order), "cuda -arch=sm_90"), "90a", "HGMMA")
    assert (loop["HGMMA"], loop["WARPGROUP.DEPBAR"], loop["UTMALDG"], loop["BAR"]) == (4, 1, boxes, 1)
    assert not {"LDGSTS", "FENCE", "MEMBAR"} & set(loop)
    assert loop.total() <= 117 + 12 * (boxes - 2)  # only one thread runs those of a box


@pytest.mark.parametrize("out", ["bfloat16", "float32"])
def test_blocks_that_stay_on_cuda(out):
    func = jitted(*product(8192, 3072, 768, "bfloat16", "nt", out=out), "cuda -arch=sm_90")
    loop = main_loop(func, "90a", "HGMMA")
    assert (func.config["C.rounds"], loop["HGMMA"], loop["WARPGROUP.DEPBAR"], loop["UTMALDG"]) == (6, 4, 1, 2)
    assert loop.total() <= 117


def test_mma_on_cuda():
    func = jitted(*product(4096, 4096, 4096, "bfloat16", "nt"), "cuda -arch=sm_80", tile="128x128 by 2x2")
    loop = main_loop(func, 80, "HMMA")
    assert (loop["HMMA"], loop["LDSM"], loop["LDGSTS"], loop["BAR"]) == (128, 32, 16, 1)
    assert loop.total() <= 255


@pytest.mark.parametrize("which", range(3), ids=["forward", "data", "weights"])
def test_a_convolution_and_its_gradients_on_cuda(which):
    inputs, outputs = with_gradients(*convolution(64, 256, 28, 256, 3, layout="nhwc"))
    loop = main_loop(jitted(inputs, outputs[which], "cuda -arch=sm_90"), "90a", "HGMMA")
    assert loop["WARPGROUP.DEPBAR"] == 1
    assert loop.total() <= 1.1 * 162 + 12 * loop["UTMALDG"]  # only one thread runs those of a box

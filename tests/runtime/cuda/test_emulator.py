"""The emulator plays the GPU that code was built for, and refuses what that GPU would."""

import numpy as np
import pytest

import tex
from tests.support.ptx import TensorMap, launch
from tests.support.running import refused
from tex import te
from tex.errors import DeviceError

WORD = np.zeros(1, "int32")


@pytest.fixture(autouse=True)
def _emulated(monkeypatch):
    monkeypatch.setenv("TEX_CUDA", "emulate")


def statement(ptx, arch="90a", threads=32):
    """Run one statement, in which %0 is the address of 64 shared bytes and %1 that of an array."""
    text = f'KERNEL(int *x) {{\n asm volatile("{ptx}" :: "r"(shared(tex_shared)), "l"(x)); }}'
    return launch(text, arch, threads, np.zeros(16, "int32"), shared_bytes=64)


# ---- Architectures ----


@pytest.mark.parametrize(("arch", "number"), [("75", 750), ("90a", 900)])
def test_the_preprocessor_sees_the_architecture_and_may_drop_any_instruction(arch, number):
    text = """KERNEL(int *x) {
    #if __CUDA_ARCH__ >= 1000
      asm volatile("tcgen05.fence::before_thread_sync;");
    #endif
      *x = __CUDA_ARCH__;
    }"""
    assert launch(text, arch, 1, WORD) == [number]


@pytest.mark.parametrize(
    ("arch", "opcode"),
    [
        ("75", "cp.async.wait_all"),
        ("75", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
        ("89", "fence.proxy.async"),
        ("100", "wgmma.fence.sync.aligned"),
    ],
)
def test_an_instruction_that_the_architecture_lacks_is_refused(arch, opcode):
    with refused("not-supported", f"line 2 .* sm_{arch} does not have the instruction {opcode}"):
        statement(f"{opcode};", arch)


def test_shared_memory_is_that_of_the_architecture():
    n = te.var("n")
    A = te.placeholder((n,), "int32")
    B = te.compute((n,), lambda i: A[n - 1 - i])
    s = te.create_schedule(B.op)
    block, _ = s[B].split(B.op.axis[0], nparts=1)
    s[B].bind(block, te.thread_axis("blockIdx.x"))
    s[s.cache_read(A, "shared", [B])].compute_at(s[B], block)
    a = np.arange(227 * 256, dtype="int32")
    arrays = tex.nd.array(a, tex.cuda()), tex.nd.array(np.zeros_like(a), tex.cuda())
    tex.build(s, [A, B], "cuda -arch=sm_90")(*arrays)
    np.testing.assert_array_equal(arrays[1].numpy(), a[::-1])
    with refused("launch-limit", "shared memory"):
        tex.build(s, [A, B], "cuda")(*arrays)


# ---- Instructions ----


@pytest.mark.parametrize(
    ("ptx", "words"),
    [
        ("redux.sync.add.s32 %0, %0, -1;", "does not know the instruction redux.sync.add.s32"),
        ("wgmma.mma_async.sync.aligned.m64n40k32.s32.s8.s8 {%0}, %1, %1, 1;", "does not know the instruction wgmma"),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0}, [%0];", "operands do not fit the instruction ldmatrix"),
        ("cp.async.wait_group %2;", "does not know the PTX operand `%2`"),
        ("cp.async.wait_all", "cannot read the PTX `cp.async.wait_all`"),
        ("cp.async.cg.shared.global [%0], [%1], 8;", "copies 16 bytes alone"),
    ],
)
def test_a_statement_that_cannot_run_is_named(ptx, words):
    with refused("not-supported", f"line 2 .*{words}"):
        statement(ptx)


@pytest.mark.parametrize(
    ("ptx", "threads", "words"),
    [
        ("cp.async.ca.shared.global [%0+4], [%1], 8;", 1, "shared address 0x404 is not a multiple of 8"),
        ("cp.async.ca.shared.global [%0], [%1+8], 16;", 1, "source of cp.async is not at a multiple of 16"),
        ("cp.async.ca.shared.global [%0], [%1], 4, 5;", 1, "reads 5 bytes for a copy of 4"),
        ("cp.async.ca.shared.global [%0+64], [%1], 4;", 1, "outside the block's shared memory"),
        ("mbarrier.arrive.shared.b64 _, [%0];", 1, "mbarrier is not initialized"),
        ("wgmma.fence.sync.aligned;", 40, "for a whole warp is run by one of 8 threads"),
        ("wgmma.wait_group.sync.aligned 0;", 64, "run by a warpgroup of 64"),
    ],
)
def test_a_misused_instruction_is_an_error(ptx, threads, words):
    with pytest.raises(DeviceError, match=f"line 2 .*{words}"):
        statement(ptx, threads=threads)


def test_any_number_of_copies_land_each_at_the_wait_for_its_group(monkeypatch):
    monkeypatch.setenv("TEX_CUDA_RACES", "0")
    text = """KERNEL(const int *in, int *out) {
      __shared__ int room[1000];
      for (int i = 0; i < 1000; ++i) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(shared(room + i)), "l"(in + i));
        if (i % 300 == 299) asm volatile("cp.async.commit_group;");
      }
      asm volatile("cp.async.wait_group 1;");
      for (int i = 0; i < 1000; ++i) out[i] = room[i];
    }"""
    x = np.arange(1000, dtype="int32")
    np.testing.assert_array_equal(launch(text, "80", 1, x, x), np.where(x < 600, x, -1))


@pytest.mark.parametrize(
    ("shape", "box", "words"),
    [
        ((4, 36), (4, 64), "multiples of 16"),
        ((4, 64), (257, 64), "from 1 to 256"),
        ((4, 64), (4, 32), "128 bytes of the swizzle"),
    ],
)
def test_a_tensor_map_is_held_to_the_drivers_limits(shape, box, words):
    with pytest.raises(DeviceError, match=words):
        launch("KERNEL(TensorMap map, int *x) {}", "90", 1, TensorMap(np.zeros(shape, "uint16"), box), WORD)

"""Products whose copies run ahead of them are right, and the emulator shows the loss of any of their waits."""

import re
import sys

import numpy as np
import pytest

from tests.support.ptx import TensorMap, bound, draw, encoded, launch, operands, run
from tex.errors import DeviceError

M, N, K = 128, 64, 320  # of a block

# A slot has 64 terms of the block's 128 rows and then of its 64 columns. Warp w has the sums of 16 rows from 16 * w.
COMMON = r"""
typedef unsigned short bf16;
enum { K = 320, STEPS = K / 64, SLOT_BYTES = 192 * 128 };

HELPER unsigned slot(int index) { return shared(tex_shared) + index * SLOT_BYTES; }
HELPER unsigned chunk(int row, int place) { return row * 128 + (place ^ row % 8) * 16; }

HELPER void start_copies(const bf16 *a, const bf16 *b, int step, unsigned to) {
  for (int row = threadIdx.x / 8; row < 192 && step < STEPS; row += 32) {
    const bf16 *from = row < 128 ? a + (blockIdx.x * 128 + row) * K : b + (row - 128) * K;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :: "r"(to + chunk(row, threadIdx.x % 8)), "l"(from + step * 64 + threadIdx.x % 8 * 8) : "memory");
  }
  asm volatile("cp.async.commit_group;");  // commit of copies
}

template <int groups> HELPER void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(groups) : "memory");
}

HELPER void store(float *c, const float (&d)[32]) {
  float *room = (float *)tex_shared + threadIdx.x / 32 * 1024;
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 32; ++i) room[(lane / 4 + i / 2 % 2 * 8) * 64 + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[i];
  __syncwarp();  // barrier of the warp
  for (int i = lane; i < 1024; i += 32) c[(blockIdx.x * 8 + threadIdx.x / 32) * 1024 + i] = room[i];
}
"""

MMA = r"""
HELPER void load(unsigned (&r)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
}

HELPER void multiply(float *d, const unsigned *a, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
               "{%0,%1,%2,%3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

KERNEL(const bf16 *a, const bf16 *b, float *c) {
  float d[32] = {};
  for (int step = 0; step < 2; ++step) start_copies(a, b, step, slot(step));
  for (int step = 0; step < STEPS; ++step) {
    wait_for_copies<1>();  // wait for copies
    __syncthreads();  // barrier of a step
    start_copies(a, b, step + 2, slot((step + 2) % 3));
    for (int place = threadIdx.x % 32 / 16; place < 8; place += 2) {
      unsigned x[4], y[4];
      load(x, slot(step % 3) + chunk(threadIdx.x / 32 * 16 + threadIdx.x % 16, place));
      for (int j = 0; j < 4; ++j) {
        load(y, slot(step % 3) + chunk(128 + 16 * j + threadIdx.x % 16, place));
        multiply(d + 8 * j, x, y[0], y[2]), multiply(d + 8 * j + 4, x, y[1], y[3]);
      }
    }
  }
  __syncthreads();  // barrier before the store
  store(c, d);
}
"""

PRODUCTS = rf"""
HELPER unsigned long long descriptor(unsigned address) {{ return 1ull << 62 | 64ull << 32 | address / 16; }}

HELPER void start_products(float (&d)[32], unsigned from, int step) {{
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");  // fence of registers
  for (int part = 0; part < 4; ++part)
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
                 "{operands(0, 32)}, %32, %33, p, 1, 1, 0, 0; }}" : {bound("+f", "d", 32)}
                 : "l"(descriptor(from + threadIdx.x / 128 * 8192 + 32 * part)),
                   "l"(descriptor(from + 16384 + 32 * part)), "r"(step + part));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");  // commit of products
}}

template <int groups> HELPER void wait_for_products(float (&d)[32]) {{
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(groups) : "memory");
  for (int i = 0; i < 32 && !groups; ++i) asm volatile("" : "+f"(d[i]) :: "memory");
}}
"""

WGMMA = r"""
KERNEL(const bf16 *a, const bf16 *b, float *c) {
  float d[32] = {};
  for (int step = 0; step < 2; ++step) start_copies(a, b, step, slot(step));
  for (int step = 0; step < STEPS; ++step) {
    wait_for_copies<1>();  // wait for copies
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // fence of copies
    __syncthreads();  // barrier of a step
    start_products(d, slot(step % 4), step);
    start_copies(a, b, step + 2, slot((step + 2) % 4));
    wait_for_products<1>(d);  // wait for the step before
  }
  wait_for_products<0>(d);  // wait for the last step
  __syncthreads();  // barrier before the store
  store(c, d);
}
"""

ROLES = r"""
HELPER unsigned full(int step) { return slot(4) + step % 2 * 8; }
HELPER unsigned empty(int step) { return full(step) + 16; }

HELPER void wait(unsigned mbarrier, int parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               :: "r"(mbarrier), "r"(parity) : "memory");
}

HELPER void arrive(unsigned mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(mbarrier) : "memory");
}

HELPER void start_box(unsigned to, const TensorMap &map, int step, int row, int rows) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%4], %5;"
               "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(to), "l"(&map), "r"(64 * step), "r"(row), "r"(full(step)), "r"(rows * 128) : "memory");
}

KERNEL(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, float *c) {
  for (int i = 0; i < 4 && threadIdx.x == 0; ++i)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 2;" :: "r"(full(0) + 8 * i) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // fence of mbarriers
  __syncthreads();  // barrier after their init
  if (threadIdx.x >= 256) {
    for (int step = 0; step < STEPS && threadIdx.x == 256; ++step) {
      wait(empty(step), step / 2 % 2 ^ 1);  // wait for an empty slot
      start_box(slot(2 + step % 2), a, step, 128 * blockIdx.x, 128);
      start_box(slot(2 + step % 2) + 16384, b, step, 0, 64);
    }
    return;
  }
  float d[32] = {};
  for (int step = 0; step < STEPS; ++step) {
    wait(full(step), step / 2 % 2);  // wait for a full slot
    start_products(d, slot(2 + step % 2), step);
    wait_for_products<1>(d);  // wait for the step before
    if (step && threadIdx.x % 128 == 0) arrive(empty(step - 1));  // arrival
  }
  wait_for_products<0>(d);  // wait for the last step
  store(c, d);
}
"""

KERNELS = {"mma": COMMON + MMA, "wgmma": COMMON + PRODUCTS + WGMMA, "roles": COMMON + PRODUCTS + ROLES}
races = pytest.mark.skipif(sys.platform != "linux", reason="races are found only on Linux")


def is_right(start, name, text):
    a, b = draw("bf16", 3 * M, K), draw("bf16", N, K)
    factors = [encoded(x, "bf16") for x in (a, b)]
    if name == "roles":
        factors = [TensorMap(x, (rows, 64)) for x, rows in zip(factors, (M, N), strict=True)]
    arch, threads = "80" if name == "mma" else "90a", 288 if name == "roles" else 256
    c = np.full((3 * M, N), np.nan, "float32")
    return np.array_equal(start(text, arch, threads, *factors, c, blocks=3, shared_bytes=4 * 192 * 128 + 32), a @ b.T)


def without(name, comment):
    text, count = re.subn(rf"(?m)^.*// {comment}$", "", KERNELS[name])
    assert count == 1
    return text


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setenv("TEX_CUDA", "emulate")
    monkeypatch.setenv("TEX_CUDA_RACES", "0")


@pytest.mark.parametrize("finds_races", ["0", pytest.param("1", marks=races)])
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.thorough
def test_a_pipelined_product_is_right(monkeypatch, name, finds_races):
    monkeypatch.setenv("TEX_CUDA_RACES", finds_races)
    assert is_right(run, name, KERNELS[name])


@pytest.mark.parametrize(
    ("name", "comment"),
    [
        ("mma", "wait for copies"),
        ("mma", "barrier of a step"),
        ("wgmma", "wait for the last step"),
        pytest.param("mma", "commit of copies", marks=pytest.mark.thorough),
        pytest.param("mma", "barrier of the warp", marks=pytest.mark.thorough),
        pytest.param("wgmma", "barrier before the store", marks=pytest.mark.thorough),
        pytest.param("wgmma", "wait for copies", marks=pytest.mark.thorough),
        pytest.param("wgmma", "commit of products", marks=pytest.mark.thorough),
    ],
)
def test_a_missing_wait_gives_wrong_numbers(emulated, name, comment):
    assert not is_right(launch, name, without(name, comment))


@pytest.mark.parametrize(
    ("name", "comment", "words"),
    [
        ("wgmma", "fence of registers", "no wgmma.fence"),
        ("wgmma", "fence of copies", "no fence.proxy.async"),
        ("wgmma", "barrier of a step", "factors in shared memory change"),
        ("wgmma", "wait for the step before", "factors in shared memory change"),
        ("roles", "fence of mbarriers", "new mbarrier, with no fence"),
        ("roles", "barrier after their init", "that another initialized"),
        ("roles", "wait for an empty slot", "has had all of its arrivals"),
        ("roles", "wait for a full slot", "has had all of its arrivals|no fence.proxy.async|deadlocked"),
        ("roles", "wait for the step before", "factors in shared memory change"),
        ("roles", "arrival", "deadlocked"),
    ],
)
@pytest.mark.thorough
def test_a_missing_wait_is_an_error(emulated, name, comment, words):
    with pytest.raises(DeviceError, match=words):
        is_right(launch, name, without(name, comment))


def test_sums_may_not_change_while_a_product_is_in_flight(emulated):
    with pytest.raises(DeviceError, match="sums in registers change"):
        is_right(launch, "wgmma", KERNELS["wgmma"].replace("// wait for the step before", "d[5] += 1;"))


@races
@pytest.mark.parametrize(
    ("name", "comment", "words"),
    [
        ("mma", "wait for copies", r"has started a copy to what thread \(0, 0, 0\) reads"),
        ("mma", "barrier of the warp", r"\(0, 0, 0\) writes what thread \(1, 0, 0\) reads"),
        ("mma", "barrier before the store", "with no barrier between them"),
        ("roles", "wait for a full slot", "has started a copy|no barrier between"),
    ],
)
@pytest.mark.thorough
def test_a_missing_wait_is_a_race_on_request(emulated, monkeypatch, name, comment, words):
    monkeypatch.setenv("TEX_CUDA_RACES", "1")
    with pytest.raises(DeviceError, match=words):
        is_right(launch, name, without(name, comment))


@races
def test_a_write_races_with_a_product_that_only_another_warpgroup_has_waited_for(emulated, monkeypatch):
    late = "if (threadIdx.x == 255) tex_shared[0] = 0; return;"
    monkeypatch.setenv("TEX_CUDA_RACES", "1")
    with pytest.raises(DeviceError, match=r"\(255, 0, 0\) writes what a product of warpgroup 0 reads"):
        is_right(launch, "wgmma", KERNELS["wgmma"].replace("// wait for the last step", late))

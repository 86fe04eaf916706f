"""Running kernels that are written by hand in CUDA with inline PTX, and the layouts that the PTX manual draws."""

import struct
from typing import NamedTuple

import numpy as np
import pytest

from tex.runtime.backends.cuda import compiler, devices
from tex.runtime.devices.backend import KernelInfo

PRELUDE = r"""
#define KERNEL extern "C" __global__ void k
#define HELPER static __device__ __forceinline__
extern __shared__ __align__(1024) unsigned char tex_shared[];
struct __align__(64) TensorMap { char opaque[128]; };
HELPER unsigned shared(const void *pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }
#line 1
"""


class TensorMap(NamedTuple):
    """An argument for the copy engine. Its box is in NumPy's order."""

    array: np.ndarray
    box: tuple[int, ...]

    def packed(self, address):
        columns = [[*x[::-1], 0, 0, 0, 0][:5] for x in (self.array.shape, self.array.strides, self.box)]
        numbers = [number for column in columns for number in column]
        return struct.pack("=Q2i5q5q5i12x", address, self.array.itemsize, self.array.ndim, *numbers)


def launch(text, arch, threads, *values, blocks=1, shared_bytes=0):
    """Run the kernel of a text on arrays and tensor maps, and return the last array as it is then."""
    device = devices.open_device(0)
    own = int(device.compute_version.replace(".", ""))
    if not device.emulated and (own != 90 if arch == "90a" else own < int(arch)):
        pytest.skip(f"the GPU cannot run code for sm_{arch}")
    params = tuple("tensor_map" if isinstance(x, TensorMap) else "pointer" for x in values)
    info = KernelInfo("k", params, True, True, instructions=("wgmma",) * (arch == "90a"))
    program, args, handles = device.load_either(PRELUDE + text, "", [info], arch), [], []
    for value in values:
        array = np.ascontiguousarray(value.array if isinstance(value, TensorMap) else value)
        handles.append(handle := device.allocate(array.nbytes))
        device.upload(handle, array)
        args.append(value.packed(handle) if isinstance(value, TensorMap) else struct.pack("=Q", handle))
    try:
        program.launch(info, (blocks, 1, 1), (threads, 1, 1), shared_bytes, args)
        device.download(handles[-1], result := np.empty_like(array))
    finally:
        for handle in handles:
            device.free(handle)
    return result


def run(text, arch, *args, **options):
    """Launch a kernel that NVIDIA's compiler must accept too, where there is one."""
    if compiler.available():
        compiler.cubin(PRELUDE + text, arch)
    return launch(text, arch, *args, **options)


def operands(first, count):
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def bound(constraint, name, count):
    return ", ".join(f'"{constraint}"({name}[{i}])' for i in range(count))


# ---- Elements ----


def draw(kind, *shape):
    """Whole numbers, of which every sum of products is exact."""
    low, high = {"s8": (-128, 128), "u8": (0, 256)}.get(kind, (-99, 100))
    return np.random.default_rng([*shape, *kind.encode()]).integers(low, high, shape)


def encoded(x, kind):
    if kind == "bf16":
        return (x.astype("float32").view("uint32") >> 16).astype("uint16")
    return x.astype({"f16": "float16", "tf32": "float32", "s8": "int8", "u8": "uint8"}[kind])


# ---- Layouts ----

GROUP, PLACE = np.divmod(np.arange(32)[:, None], 4)  # the manual's groupID and threadID_in_group


def fragments(matrix):
    """Each lane's registers of a left factor, or of the transpose of a right one."""
    words = np.ascontiguousarray(matrix).view("uint32")
    along, down = np.divmod(np.arange(words.size // 32), len(words) // 8)
    return words[GROUP + 8 * down, PLACE + 4 * along]


def sum_fragments(matrix):
    """Each thread's registers of the sums of one warp, or of several that have 16 rows each."""
    if len(matrix) > 16:
        return np.concatenate([sum_fragments(rows) for rows in np.split(matrix, len(matrix) // 16)])
    tile, i = np.divmod(np.arange(matrix.size // 32), len(matrix) // 4)
    return matrix[GROUP + 8 * (i // 2), 8 * tile + 2 * PLACE + i % 2]


def swizzled(array):
    """Its bytes in rows of 128, with chunk c of row r at c ^ (r % 8). A second time undoes the first."""
    chunks = np.ascontiguousarray(array).view("uint8").reshape(-1, 8, 16)
    rows = np.arange(len(chunks))[:, None]
    return chunks[rows, np.arange(8) ^ rows % 8].ravel()

"""The helper functions for the copy engine. Every thread calls them, and the block's first does the work.

In the second build, for memory that the engine cannot take, all threads copy a box as it starts, and nothing waits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tex.dtype import DType
from tex.target.c.helpers import Helpers, short_name
from tex.target.gpu import ptx
from tex.tir.gpu.layouts import CHUNK_BYTES, ROW_BYTES

_TENSOR_MAP = """\
struct __align__(64) tex_tensor_map {  // a CUtensorMap. Only the second build gets these fields, innermost first
  const char *address;
  int itemsize, rank;
  long long shape[5], strides[5], unused[4];
};"""
_BY_ONE_THREAD = """\
#ifndef TEX_UNALIGNED
if (threadIdx.x | threadIdx.y | threadIdx.z) return;
{}
#endif"""
_EACH = 'for (int i = 0; i < count; ++i) asm volatile("{};" :: "r"({}(first + i)) : "memory");'
_WAIT = """\
#ifndef TEX_UNALIGNED
asm volatile("{{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }}"
             :: "r"({}(full)), "r"(parity) : "memory");
#endif"""
_START_BOX = """\
#ifndef TEX_UNALIGNED
if (threadIdx.x | threadIdx.y | threadIdx.z) return;
asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "
             "[%0], [%1, {places}], [%2];"
             :: "r"({address}(to)), "l"(&map), "r"({address}(full)), {corner} : "memory");
#else
const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
for (int i = thread; i < {count}; i += blockDim.x * blockDim.y * blockDim.z) {{
  const long long at[] = {{{element}}};
  const char *from = map.address;
  bool is_inside = true;
  for (int d = 0; d < {rank}; ++d) from += at[d] * map.strides[d], is_inside &= at[d] >= 0 && at[d] < map.shape[d];
  to[i ^ i / {width} % 8 * {lanes}] = is_inside ? *(const {type} *)from : {zero};
}}
{publish}();
#endif"""


def tensor_map(helpers: Helpers) -> str:
    return helpers.define("tex_tensor_map", _TENSOR_MAP)


def open_mbarriers(helpers: Helpers) -> str:
    each = _EACH.format("mbarrier.init.shared::cta.b64 [%0], 1", ptx.shared_address(helpers))
    body = _BY_ONE_THREAD.format(f"{each}\n{ptx.publish(helpers)}();")
    return helpers.function("void", "tex_open_mbarriers", "unsigned long long *first, int count", body)


def close_mbarriers(helpers: Helpers) -> str:
    body = _BY_ONE_THREAD.format(_EACH.format("mbarrier.inval.shared::cta.b64 [%0]", ptx.shared_address(helpers)))
    return helpers.function("void", "tex_close_mbarriers", "unsigned long long *first, int count", body)


def expect_bytes(helpers: Helpers) -> str:
    operands = f':: "r"({ptx.shared_address(helpers)}(full)), "r"(bytes) : "memory"'
    arrival = f'asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"\n             {operands});'
    params = "unsigned long long *full, int bytes"
    return helpers.function("void", "tex_expect_bytes", params, _BY_ONE_THREAD.format(arrival))


def wait_for_boxes(helpers: Helpers) -> str:
    body = _WAIT.format(ptx.shared_address(helpers))
    return helpers.function("void", "tex_wait_for_boxes", "unsigned long long *full, int parity", body)


def start_box(helpers: Helpers, dtype: DType, box: Sequence[int]) -> str:
    """Define the copy of one panel. Its corner is given in the order of the `box`."""
    inwards = range(len(box))
    body = _START_BOX.format(
        rank=len(box),
        places=ptx.group(3, len(box)),
        address=ptx.shared_address(helpers),
        corner=", ".join(f'"r"((int)x{d})' for d in reversed(inwards)),
        count=math.prod(box),
        element=", ".join(f"x{d} + i / {math.prod(box[d + 1 :])} % {box[d]}" for d in reversed(inwards)),
        width=ROW_BYTES // dtype.itemsize,
        lanes=CHUNK_BYTES // dtype.itemsize,
        type=helpers.type(dtype),
        zero=ptx.zero(dtype),
        publish=ptx.publish(helpers),
    )
    corner = (f"long long x{d}" for d in inwards)
    params = f"{helpers.type(dtype)} *to", f"const {tensor_map(helpers)} &map", *corner, "unsigned long long *full"
    name = f"tex_start_box{'x'.join(map(str, box))}_{short_name(dtype)}"
    return helpers.function("void", name, ", ".join(params), body)

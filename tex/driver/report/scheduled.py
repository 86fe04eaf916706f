"""What a kernel's schedule asked for, which its last form no longer shows. Buffers go by name, as passes copy them."""

from __future__ import annotations

from collections.abc import Iterator

from tex.tir.buffer import Buffer
from tex.tir.expr import BufferLoad, Var
from tex.tir.gpu.instructions import Mma
from tex.tir.node import find
from tex.tir.queries.kernels import hardware_loops, result_of
from tex.tir.queries.memory import buffers_read
from tex.tir.stmt import BufferStore, For, ForKind, Stmt


class Scheduled:
    """The stores of one root stage, as `tex.lower` shows them, each with the loops that a thread runs around it."""

    def __init__(self, body: Stmt, stage: str) -> None:
        nests = [x for x in hardware_loops(body) if result_of(x).name == stage]
        self._stores = dict(found for nest in nests for found in _stores_in(nest, ()))
        products = [x for nest in nests for x in find(nest, Mma)]
        self.operands = {x.buffer.name for product in products for x in (product.left, product.right)}

    def is_staged(self, name: str, is_store: bool) -> bool:
        """Tell whether a global buffer is read only into shared memory, or written only from it."""
        if is_store:
            sources = [buffers_read(x.value) for x in self._stores if x.buffer.name == name]
            return all(any(x.scope == "shared" for x in own) for own in sources)
        readers = [x for x in self._stores if any(y.name == name for y in buffers_read(x.value))]
        return all(x.buffer.scope == "shared" for x in readers)

    def is_local(self, name: str) -> bool:
        return any(x.buffer.name == name and x.buffer.scope == "local" for x in self._stores)

    def is_running(self, name: str) -> bool:
        """Tell whether a loop updates the same element of a buffer at each of its steps."""
        for store, loops in self._stores.items():
            if store.buffer.name == name and BufferLoad(store.buffer, store.indices) in set(find(store, BufferLoad)):
                moving = {var for index in store.indices for var in find(index, Var)}
                if any(loop.loop_var not in moving for loop in loops):
                    return True
        return False

    def vectorized(self, name: str, is_store: bool) -> tuple[Buffer, For] | None:
        """Find a vectorized loop that moves along the last dimension of a buffer."""
        for store, loops in self._stores.items():
            places = [BufferLoad(store.buffer, store.indices)] if is_store else find(store.value, BufferLoad)
            for loop in (x for x in loops if x.kind is ForKind.VECTORIZED):
                for place in (x for x in places if x.buffer.name == name and x.indices):
                    if loop.loop_var in place.indices[-1].variables:
                        return place.buffer, loop
        return None


def _stores_in(stmt: Stmt, loops: tuple[For, ...]) -> Iterator[tuple[BufferStore, tuple[For, ...]]]:
    if isinstance(stmt, BufferStore):
        yield stmt, loops
    for body in stmt.bodies:
        yield from _stores_in(body, (*loops, stmt) if isinstance(stmt, For) and not stmt.is_hardware else loops)

"""Buffers that users declare. Each stands in for real memory, and lowering rebinds its accesses to that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from tex.dtype import FLOAT32, INT32, as_dtype, as_vector_dtype, no_vector_here
from tex.errors import ExpressionError, user_line
from tex.tir import expr as e
from tex.tir.buffer import Buffer
from tex.tir.expr import ZERO, BufferLoad, Expr, Var
from tex.tir.external import Address
from tex.tir.indices import as_index, as_list, as_shape
from tex.tir.node import Node, rewrite, substitute
from tex.tir.stmt import BufferStore, Stmt, store_lanes

_ACCESS = {"r": "r", "w": "w", "rw": "rw", "wr": "rw", "": "", 1: "r", 2: "w", 3: "rw"}


class _Scope(str):
    """A buffer's scope, which is read as `buffer.scope` or as `buffer.scope()`."""

    def __call__(self) -> str:
        return str(self)


@dataclass(frozen=True, eq=False, repr=False)
class DeclaredBuffer(Buffer):
    """What `decl_buffer` returns. One index into several dimensions counts the elements in row-major order."""

    elem_offset: Expr = ZERO  # of its first element, from `data`
    offset_factor: int = 0
    data_alignment: int = -1
    base: Address | None = None  # the start of another buffer, of which this one is a second view

    READ, WRITE = 1, 2

    @property
    def data(self) -> Expr:
        return self.access_ptr("", offset=-self.elem_offset)

    def access_ptr(
        self,
        access_mask: str | int,
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: Any = 0,
        extent: Any = None,
    ) -> Address:
        """Make a pointer into the buffer, for external code.

        Args:
            access_mask: what that code does: "r", "w" or "rw".
            ptr_type: accepted as in TVM, with no effect.
            content_lanes: the elements in each step of `offset`.
            offset: how far the pointer is past the first element.
            extent: accepted as in TVM, with no effect.
        """
        if not isinstance(access_mask, str | int) or access_mask not in _ACCESS:
            raise ExpressionError(
                f'the access must be "r", "w" or "rw", not {access_mask!r}',
                fix="say whether the callee reads the buffer, writes it, or both",
            )
        start, step = self.base, as_index(offset, f"an offset into {self.name}") * content_lanes
        if start is None:
            start = Address(self, (ZERO,) * len(self.shape))
        else:
            step += self.elem_offset
        return start.replace(
            indices=(*start.indices[:-1], *(x + step for x in start.indices[-1:])), access=_ACCESS[access_mask]
        )

    def vload(self, begin: Any, dtype: object = None) -> Expr:
        """Read an element, or a vector of them.

        Args:
            begin: the indices of the first element.
            dtype: a vector such as "float32x4", or by default the buffer's own type.
        """
        wanted = as_vector_dtype(dtype or self.dtype)
        if wanted.element is not self.dtype:
            raise ExpressionError(
                f"{self.name} holds {self.dtype}, not {wanted.element}", fix="use .astype", kind="wrong-type"
            )
        return self._element(begin, wanted.lanes)

    def vstore(self, begin: Any, value: Any) -> Stmt:
        """Make the statement that stores an element, or a vector of them.

        Args:
            begin: the indices of the first element.
            value: what to store.
        """
        target = self._element(begin, e.convert(value).dtype.lanes)
        return store_lanes(BufferStore(target.buffer, e.cast(value, target.dtype), target.indices))

    def __getitem__(self, indices: Any) -> Expr:
        return self.vload(indices)

    def __iter__(self) -> Any:
        raise ExpressionError(
            f"{self.name} is one buffer, not a sequence", fix="assign it to one name, or read an element with vload"
        )

    def _element(self, begin: Any, lanes: int) -> BufferLoad:
        given = as_list(begin)
        if given and isinstance(ramp := given[-1], e.Ramp):
            return self._vector(given[:-1], ramp)
        if given and lanes > 1:
            return self._vector(given[:-1], e.Ramp(as_index(given[-1], f"an index of {self.name}"), e.ONE, lanes))
        indices = [as_index(x, f"an index of {self.name}") for x in given]
        if len(indices) not in (1, len(self.shape)):
            what = f"{self.name} has {len(self.shape)} dimension(s), but it is given {len(indices)} indices"
            raise ExpressionError(what, fix="give one index for each dimension, or a single one", kind="index-count")
        buffer: Buffer = self
        if len(indices) != len(self.shape):
            indices = _unravel(indices[0], self.shape)
        if self.base is not None:
            buffer, offsets = self.base.buffer, map(e.Mul, indices, self.element_strides)
            indices = _unravel(reduce(e.Add, offsets, self.elem_offset), buffer.shape)
        return BufferLoad(buffer, tuple(indices))

    def _vector(self, outer: list[Any], ramp: e.Ramp) -> BufferLoad:
        first = self._element([*outer, ramp.base], 1)
        return first.replace(indices=(*first.indices[:-1], *(ramp.replace(base=x) for x in first.indices[-1:])))


def _unravel(flat: Expr, shape: Sequence[Expr]) -> list[Expr]:
    indices: list[Expr] = []
    for extent in reversed(shape[1:]):
        flat, indices = e.fold(e.FloorDiv(flat, extent)), [e.fold(e.FloorMod(flat, extent)), *indices]
    return [flat, *indices] if shape else []


def decl_buffer(
    shape: Any,
    dtype: object = None,
    name: str = "buffer",
    data: Expr | None = None,
    strides: Sequence[Any] | None = None,
    elem_offset: Any = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "",
    axis_separators: object = None,
    span: object = None,
) -> DeclaredBuffer:
    """Say how a tensor lies in memory: for `binds`, `te.extern` and `te.decl_tensor_intrin`.

    Args:
        shape: the extent of each dimension.
        dtype: the type of the elements, by default "float32".
        name: the name that printed programs, generated code and errors show.
        data: `other.data`, which makes this a second view of another buffer.
        strides: the step of each dimension, in elements. A variable takes whatever stride the memory has.
        elem_offset: how many elements the first one is from `data`.
        scope: the memory that it is in, by default "global".
        data_alignment: the alignment of `data` that its user assumes, in bytes.
        offset_factor: a number of which `elem_offset` is a multiple. If it is not 0, the offset is by default a
            variable.
        buffer_type: with "auto_broadcast", a dimension of extent 1 may be read at any index.
        axis_separators: accepted as in TVM, with no effect.
    """
    extents, element = tuple(as_shape(shape, name)), FLOAT32 if dtype is None else as_dtype(dtype)
    if element.lanes > 1:
        raise no_vector_here(element)
    steps = None if strides is None else tuple(as_shape(strides, name)) or None
    if steps is not None and len(steps) != len(extents):
        raise ExpressionError(
            f"{name} has {len(extents)} dimension(s), but {len(steps)} stride(s)",
            fix="give a stride for each dimension, or none",
            kind="bad-shape",
        )
    if buffer_type not in ("", "default", "auto_broadcast"):
        raise ExpressionError(f"unknown buffer_type {buffer_type!r}", fix='use "auto_broadcast"', kind="unknown-name")
    if not isinstance(offset_factor, int | e.IntImm) or offset_factor < 0:
        raise ExpressionError(
            f"the offset_factor of {name} must be a whole number, not {offset_factor!r}",
            fix="leave it out, as 0 is the default",
        )
    base = data.replace(indices=(ZERO,) * len(data.indices)) if isinstance(data, Address) else None
    if base is not None and base.buffer.dtype is not element:
        raise ExpressionError(
            f"{name} cannot view the {base.buffer.dtype} of {base.buffer.name} as {element}",
            fix=f"declare it as {base.buffer.dtype}, and convert elements with tir.reinterpret",
            kind="wrong-type",
        )
    if elem_offset is None:
        elem_offset = Var(f"{name}.elem_offset", INT32) if offset_factor and base is None else 0
    offset = as_index(elem_offset, f"the elem_offset of {name}")
    return DeclaredBuffer(
        str(name),
        element,
        extents,
        _Scope(scope or "global"),
        steps,
        user_line(),
        buffer_type == "auto_broadcast",
        offset,
        int(offset_factor),
        data_alignment,
        base,
    )


class BufferWindow(NamedTuple):
    """The real memory behind a stand-in."""

    buffer: Buffer
    place: Callable[[tuple[Expr, ...]], tuple[Expr, ...]]  # from the stand-in's indices to its own
    is_input: bool


def rebind(body: Stmt, views: Mapping[Buffer, BufferWindow], values: Mapping[Var, Expr]) -> Stmt:
    """Move `body` onto real memory, with the values of the stand-ins' sizes, strides and offsets."""

    def rule(node: Node) -> Node:
        if not isinstance(node, BufferLoad | BufferStore) or (view := views.get(node.buffer)) is None:
            return node
        if not isinstance(node, Address):
            return node.replace(buffer=view.buffer, indices=view.place(node.indices))
        # The last index of a pointer counts elements of memory, whatever the last stride.
        *outer, last = view.place((*node.indices[:-1], ZERO)[: len(node.indices)]) or (ZERO,)
        indices = (*outer, e.Add(last, node.indices[-1]) if node.indices else last)[: len(view.buffer.shape)]
        return Address(view.buffer, indices, None, node.access or ("r" if view.is_input else "rw"))

    return rewrite(substitute(body, values), rule)

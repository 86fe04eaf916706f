"""Users' names as identifiers and string literals. Whatever text a name holds, it stays a name."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from tex.tir.api.rules import MATH
from tex.tir.node import Node
from tex.tir.text import Text, short_name

_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const consteval
    constexpr constinit const_cast continue co_await co_return co_yield decltype default delete do double dynamic_cast
    else enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short
    signed sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef
    typeid typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
    kernel global local constant generic pipe read_only write_only read_write uniform half uchar ushort uint ulong quad
    complex imaginary vec_step barrier popcount vload_half vstore_half get_group_id get_local_id
    threadIdx blockIdx blockDim gridDim warpSize linux unix i386 errno math_errhandling stdin stdout stderr
    NAN INFINITY NULL EOF MAXFLOAT BUFSIZ NZERO NFDBITS WNOHANG WUNTRACED WSTOPPED WEXITED WCONTINUED WNOWAIT
    INTTYPE L_tmpnam L_ctermid L_cuserid P_tmpdir runtime scratch nvcuda fma fmaf mad precise
    atomicAdd atomicMin atomicMax atomicCAS atomic_add atomic_min atomic_max atomic_cmpxchg atom_cmpxchg
"""
_RESERVED = frozenset([*_WORDS.split(), *MATH, *(f"{name}f" for name in MATH)])
_RESERVED_SHAPES = re.compile(
    r"""
      (u?(char|short|int|long|longlong)|float|double|half|bool)\d+ | u?int\d+_t  # types
    | ([iuf]|bf)\d+x\d+ | [a-z][a-z0-9_]{2,}_(([iuf]|bf)(8|16|32|64)|bool)(x\d+)? # tex's vectors and helpers
    | vload\d+ | vstore\d+ | image[123]d\w*_t | (CLK|LLVM|POCL)_\w*                                     # OpenCL's
    | (tex|cl|cles)_\w* | cuda[A-Z]\w*
    | [A-Z][A-Z0-9]+_[A-Z0-9]{2}\w* | M_(E|LOG|LN|PI|SQRT|[12]_)\w* | SNAN\w*     # macros
    """,
    re.VERBOSE,
)


def identifier(name: str) -> str:
    """Find the nearest thing to `name` that is made of ASCII letters, digits and single underscores."""
    letters = unicodedata.normalize("NFKD", name.replace("ß", "ss")).encode("ascii", "ignore").decode()
    text = "_".join(re.findall("[A-Za-z0-9]+", letters))[:120].rstrip("_")
    return text if text[:1].isalpha() else f"v{text}"


def function_stem(name: str) -> str:
    """Make the start of the names of a program's functions, which end in `_compute`, `_task` or `_kernel`."""
    stem = identifier(name)
    return f"my_{stem}" if stem.partition("_")[0] in ("tex", "cl", "cles") else stem


def _unreserved(name: str) -> str:
    """Add an underscore to a reserved name. No language, header or helper ends one so, unless it starts so too."""
    return f"{name}_" if name in _RESERVED or _RESERVED_SHAPES.fullmatch(name) else name


def string_literal(text: str) -> str:
    escaped = re.sub(r'["\\?]', r"\\\g<0>", text).encode(errors="replace")
    plain = (chr(x) if 32 <= x < 127 else f"\\{x:03o}" for x in escaped)
    return f'"{"".join(plain)}"'


class Names:
    """The identifiers in scope. No two things in it share one, and none collides with the language."""

    def __init__(self) -> None:
        self._of: dict[object, str] = {}
        self._taken: set[str] = set()
        self._tried: dict[str, int] = {}  # for each stem, the number below which all are taken
        self.texts: dict[Node, Text] = {}  # of expressions, for as long as the names in them hold

    def __getitem__(self, thing: object) -> str:
        return self._of[thing]

    def __setitem__(self, thing: object, text: str) -> None:
        if thing in self._of:
            self.texts.clear()
        self._of[thing] = text
        self._taken.add(text)

    def reserve(self, *names: str) -> None:
        self._taken.update(names)

    def declare(self, thing: object, name: str) -> str:
        base = identifier(short_name(name))
        options = ((n, _unreserved(f"{base}_{n}" if n else base)) for n in count(self._tried.get(base, 0)))
        self._tried[base], self[thing] = next((n, x) for n, x in options if x not in self._taken)
        return self[thing]

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = dict(self._of), set(self._taken), dict(self._tried)
        yield
        self._of, self._taken, self._tried = outer
        self.texts.clear()

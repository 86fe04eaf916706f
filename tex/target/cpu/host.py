"""The C functions that run on the CPU: a program's own loops, its parallel tasks, and its launches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from tex.dtype import BOOL, DEVICE_CODES, FLOAT32, FLOAT64, HANDLE, INT64, UINT64
from tex.target.c.helpers import Helpers
from tex.target.c.names import string_literal
from tex.target.c.printer import indented, listed
from tex.target.cpu.units import CFunction
from tex.target.cpu.vectors import VectorPrinter
from tex.target.instruction_sets import InstructionSet
from tex.tir.buffer import Buffer
from tex.tir.expr import Expr, IntImm, StringImm, Var, cast
from tex.tir.external import ArrayView, PackedCall
from tex.tir.function import PrimFunc
from tex.tir.gpu.instructions import TensorMap
from tex.tir.node import find
from tex.tir.queries.lifetimes import taking_turns
from tex.tir.queries.memory import buffers_written
from tex.tir.stmt import Allocate, BufferStore, Evaluate, For, Launch, Stmt, statements
from tex.tir.text import Text

RUNTIME = "const tex_runtime *runtime"

# Out of line and marked as malloc, so that the compiler knows that nothing else points into the result.
_SCRATCH = """\
static __attribute__((malloc, noinline)) void *scratch(const tex_runtime *runtime, const char *name, int64_t bytes) {
  return runtime->allocate(name, bytes);
}"""


def _heap_scope(function: PrimFunc) -> Allocate | None:
    body = function.body
    return body if isinstance(body, Allocate) and body.buffers[0].scope == "global" else None


def can_fail(function: PrimFunc) -> bool:
    """Whether a function may fail, and so takes the runtime first and returns a status."""
    calls_back = function.body.calls_out and bool(find(function.body, PackedCall))
    return calls_back or _heap_scope(function) is not None or any(x.sizes for x in _launches(function))


def _launches(function: PrimFunc) -> list[Launch]:
    return [x for x in statements(function.body) if isinstance(x, Launch)]


def is_kernel(function: PrimFunc) -> bool:
    return isinstance(function.body, For) and function.body.is_hardware


def host_functions(
    main: PrimFunc,
    launched: Sequence[PrimFunc],
    helpers: Helpers,
    instructions: InstructionSet,
    device: str,
    is_cold: bool,
) -> list[CFunction]:
    """Print `main`, after the tasks and parts that it calls. Cold ones are not worth the compiler's time."""
    printer = partial(_HostPrinter, helpers, instructions, device, is_cold, {x.name: x for x in launched})
    tasks = {x.function for f in (main, *launched) for x in _launches(f) if x.sizes}
    on_host = [x for x in launched if not is_kernel(x)]
    parts = [printer().task(x) if x.name in tasks else printer().function(x, is_part=True) for x in on_host]
    return [*parts, printer().function(main)]


class _HostPrinter(VectorPrinter):
    def __init__(
        self,
        helpers: Helpers,
        instructions: InstructionSet,
        device: str,
        is_cold: bool,
        callees: Mapping[str, PrimFunc],
    ) -> None:
        super().__init__(helpers, instructions)
        self.device, self.is_cold, self.callees = device, is_cold, callees
        self.on_failure = "return -1;"
        self.names.reserve(*(name + suffix for name in callees for suffix in ("", "_args", "_share")))

    def _written(self, function: PrimFunc) -> list[Buffer]:
        callees = (self.callees[launch.function] for launch in _launches(function))
        return [*buffers_written(function.body), *(buffer for callee in callees for buffer in self._written(callee))]

    def function(self, function: PrimFunc, is_part: bool = False) -> CFunction:
        params = self.parameters(function, self._written(function))
        if can_fail(function):
            head, params, end = f"int {function.name}(", [RUNTIME, *params], ["return 0;"]
        else:
            head, end = f"void {function.name}(", []
        heap = _heap_scope(function)
        body = indented([*self.statement(function.body), *end]) if heap is None else self._with_heap(heap)
        attributes = tuple(name for name, holds in [("cold", self.is_cold), ("noinline", is_part)] if holds)
        return CFunction(attributes, "\n".join(listed(head, params, ")")), "\n".join(["{", *body, "}"]))

    def _with_heap(self, heap: Allocate) -> Iterator[str]:
        self.on_failure, names = "goto done;", []
        status = self.names.declare(heap, "status")
        self.helpers.define("scratch", _SCRATCH)
        # A device's kernels run in order, so one's temporary can lie where an earlier one's did.
        groups = [] if self.device == "cpu" else taking_turns(heap)
        lent = {x: largest for largest, *others in groups for x in others}
        for buffer, size in (x for x in zip(heap.buffers, heap.sizes, strict=True) if x[0] not in lent):
            lines, (size,) = self.prepare(cast(size, INT64))
            names.append(self.names.declare(buffer, buffer.name))
            request = f"runtime, {string_literal(buffer.name)}, {self.bare(size).above(12)} * sizeof *{names[-1]}"
            yield from indented([*lines, f"{self.type(buffer.dtype)} *{names[-1]} = scratch({request});"])
        for buffer, largest in lent.items():
            name = self.names.declare(buffer, buffer.name)
            yield f"  {self.type(buffer.dtype)} *{name} = (void *){self.names[largest]};"
        yield f"  int {status} = -1;"
        yield f"  if ({' || '.join(f'!{name}' for name in names)}) goto done;"
        yield from indented([*self.statement(heap.body), f"{status} = 0;"])
        yield "done:"
        yield from indented([*(f"runtime->release({name});" for name in reversed(names)), f"return {status};"])

    def task(self, task: PrimFunc) -> CFunction:
        """Print the function that the pool calls, with the task itself and the arguments that its threads share."""
        itself, fails, written = self.function(task), can_fail(task), self._written(task)
        fields = {"runtime": RUNTIME} if fails else {}
        for param in task.params[:-2]:
            kind = f"{self.type(param.dtype)} " if isinstance(param, Var) else f"{self.type(param.dtype)} *"
            qualifier = "" if isinstance(param, Var) or param in written else "const "
            fields[self.names[param]] = f"{qualifier}{kind}{self.names[param]}"
        closure = ["typedef struct {", *(f"  {field};" for field in fields.values()), f"}} {task.name}_args;"]
        args = [*(f"args->{name}" for name in fields), "begin", "end"]
        start = f"{task.name}("
        run = listed(f"return {start}", args, ");") if fails else [*listed(start, args, ");"), "return 0;"]
        body = ["{", *indented([f"const {task.name}_args *args = closure;", *run]), "}"]
        signature = f"int {task.name}_share(const void *closure, int64_t begin, int64_t end)"
        return CFunction((), signature, "\n".join(body), str(itself), "\n".join(closure))

    def spell(self, x: Expr) -> Text:
        if not isinstance(x, PackedCall):
            return super().spell(x)
        call = " ".join(map(str.strip, self._call_back(x, "&tex_result")))
        return Text(f"({{ tex_arg tex_result = {{.dtype = {x.dtype.code:#x}}}; {call} (int32_t)tex_result.integer; }})")

    def _call_back(self, call: PackedCall, result: str) -> list[str]:
        records = [f"    {{{self._record(arg)}}}," for arg in call.args] or ["    {0},"]
        head = f"if (runtime->call({string_literal(call.name)}, (const tex_arg[]){{"
        return [head, *records, f"  }}, {len(call.args)}, {result})) {self.on_failure}"]

    def _record(self, x: Expr) -> str:
        """Print the fields of an argument's tex_arg."""
        if isinstance(x, ArrayView):
            dtype = x.start.buffer.dtype
            shape = ", ".join(self.bare(extent).text for extent in x.shape) or "0"
            strides = ", ".join(self.bare(stride * dtype.itemsize).text for stride in x.strides) or "0"
            memory = f".data = {self.text(x.start)}, .dtype = {dtype.code:#x}, .device = {DEVICE_CODES[self.device]}"
            return f"{memory}, .ndim = {len(x.shape)}, .shape = {{{shape}}}, .strides = {{{strides}}}"
        if x.dtype is HANDLE:
            kind = "TEX_TEXT" if isinstance(x, StringImm) else "TEX_HANDLE"
            return f".data = (void *){self.text(x)}, .dtype = {kind}, .ndim = -1"
        widest = FLOAT64 if x.dtype.is_float else x.dtype if x.dtype in (BOOL, UINT64) else INT64
        value = self.bare(cast(x, FLOAT32) if x.dtype.is_float and x.dtype.bits == 16 else x)  # which may be its bits
        return f".{'real' if widest.is_float else 'integer'} = {value}, .dtype = {widest.code:#x}, .ndim = -1"

    def _tensor_map(self, tensor: TensorMap) -> Iterator[str]:
        itemsize, rank = tensor.source.dtype.itemsize, len(tensor.box)
        lines, numbers = self.prepare(tensor.offset, *tensor.shape[::-1], *(x * itemsize for x in tensor.strides[::-1]))
        offset, *layout = (self.bare(x).text for x in numbers)
        arrays = (f"{{{', '.join(map(str, x))}}}" for x in (layout[:rank], layout[rank:], tensor.box[::-1]))
        fields = [f"&{self.names[tensor.source]}[{offset}]", str(itemsize), str(rank), *arrays]
        yield from [
            *lines,
            *listed(f"const tex_tensor_map {self.names.declare(tensor, tensor.name)} = {{", fields, "};"),
        ]

    def loop_hint(self, loop: For) -> str:
        """Keep GCC from unrolling a short loop over a large tile, as what the copies share takes its registers."""
        sums = [x for x in statements(loop.body) if isinstance(x, BufferStore) and x.buffer.dtype.lanes > 1]
        is_short = isinstance(loop.extent, IntImm) and loop.extent.value <= 16
        return "#pragma GCC unroll 1" if is_short and len(sums) >= self.instructions.registers // 2 else ""

    def statement(self, stmt: Stmt) -> Iterator[str]:
        if isinstance(stmt, Evaluate) and isinstance(stmt.value, PackedCall):
            lines, values = self.prepare(*stmt.value.args)
            yield from [*lines, *self._call_back(stmt.value.replace(args=values), "0")]
            return
        if not isinstance(stmt, Launch):
            yield from super().statement(stmt)
            return
        yield from (line for arg in stmt.args if isinstance(arg, TensorMap) for line in self._tensor_map(arg))
        callee, args = self.callees[stmt.function], [self.names[arg] for arg in stmt.args]
        lines, sizes = self.prepare(*stmt.sizes)
        texts = [self.bare(size).text for size in sizes]
        if not sizes:
            yield from listed(f"{callee.name}(", args, ");")
        elif is_kernel(callee):
            number = [name for name, x in self.callees.items() if is_kernel(x)].index(callee.name)
            lines.append(f"// {callee.name}: the grid, the block, and the bytes of dynamic shared memory")
            first, *rest = listed(f"if (runtime->launch({number}, (const int64_t[]){{", texts, "},")
            pointers = listed("    (const void *const[]){", [f"&{arg}" for arg in args], f"}})) {self.on_failure}")
            yield from [*lines, first, *rest, *pointers]
        else:
            head = f"if (runtime->parallel_for({callee.name}_share, &({callee.name}_args){{"
            fields = ["runtime", *args] if can_fail(callee) else args
            yield from lines + listed(head, fields, f"}}, {texts[0]})) {self.on_failure}")

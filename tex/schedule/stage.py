"""A stage: how the loops of one operation run, where they stand, and how their result is stored.

Each primitive checks all that it needs before it changes anything, so one that fails leaves the stage as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tex.arith.poly import integer
from tex.base.chips import Family
from tex.base.notebook_hooks import notebook_hook
from tex.errors import ScheduleError, Span, no_attribute, stage_in_code, user_line, warn
from tex.schedule.groups import Attachment, StageGroup, checked_attachment
from tex.schedule.hints import ITER_TYPES, Alternation, Hint, Lookahead, LoopAttrs, Pragma
from tex.schedule.layouts import StorageLayout
from tex.schedule.leaves import AppliedPrimitive, Leaves, names
from tex.schedule.relations import Slide
from tex.schedule.tensor_cores import RegisterTile, Tile, checked_layout, refusal, whole_numbers
from tex.te.declare import thread_axis
from tex.te.opaque import ExternOp
from tex.te.recurrence import ScanOp
from tex.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, read_tensor, reads_in
from tex.te.tensor_intrin import TensorIntrin
from tex.tir.api.intrinsics import as_condition
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.buffer import checked_scope
from tex.tir.expr import ZERO, Expr, ExprLike, IntImm, StringImm, Var, convert
from tex.tir.gpu.layouts import Fragments
from tex.tir.indices import as_extent, as_list
from tex.tir.stmt import ForKind


class Skip(NamedTuple):
    """What `skip_masked` asks of a loop."""

    unless: Expr
    span: Span


class HostLoop(NamedTuple):
    """The loop that `in_slabs` makes, whose variable is the `number` that other stages have in their rules."""

    leaf: IterVar
    number: Var
    span: Span


class Stage(Leaves):
    """How one operation's loops run, where they stand, and how its result is stored. `s[T]` gives it."""

    schedule: Any = None  # that it is a stage of

    def __init__(self, op: Operation, scope: str = "") -> None:
        self.scope = scope
        self.is_inlined = self.is_doubled = self.is_swizzled = self.sums_in_blocks = self.is_quick = False
        self.has_quick_factors = False
        self.has_reversed_blocks = False
        self.bulk_copy_at: Span | None = None  # the line that gave it to the copy engine
        self.attachment: Attachment | None = None
        self.leader: Attachment | None = None  # the stage whose loops it shares, down to that one
        self.is_running = False  # whether it reads a rolled reduction as far as that has come
        self.store_predicate: Expr | None = None
        self.group: StageGroup | None = None
        self.layout: StorageLayout | None = None
        self.alignments: dict[int, tuple[int, int]] = {}  # for a dimension, the factor and the offset of its stride
        self.kernel_threads: list[IterVar] | None = None  # for a scan whose steps all run in a single launch
        super().__init__(op)

    def restart(self, op: Operation) -> None:
        super().restart(op)
        self.marks: dict[IterVar, ForKind] = {}
        self.bindings: dict[IterVar, IterVar] = {}
        self.intrinsics: dict[IterVar, TensorIntrin] = {}
        self.hints: dict[IterVar, tuple[Hint, ...]] = {}
        self.pipelines: dict[IterVar, int] = {}  # the slots of the shared stages that are attached to a loop
        self.tile_on_tensor_cores: Tile | None = None
        self.host_loop: HostLoop | None = None
        self.tile_in_registers: RegisterTile | None = None
        self.masked: dict[IterVar, Skip] = {}  # the loops that skip what is masked

    @property
    def position(self) -> Attachment | None:
        """The attachment of the stage or of its leader, or else that of the nearest group that has one."""
        holder: Stage | StageGroup = self.leader.stage if self.leader else self
        while holder.attachment is None and holder.group is not None and not self.is_inlined:
            holder = holder.group
        return holder.attachment

    @property
    def input_tensors(self) -> list[Tensor]:
        """What its rule reads, and what decides whether its loops skip."""
        return [
            *self.op.input_tensors,
            *(read_tensor(x) for skip in self.masked.values() for x in reads_in(skip.unless)),
        ]

    @property
    def iter_var_attrs(self) -> dict[IterVar, LoopAttrs]:
        return {leaf: self._attrs_of(leaf) for leaf in (*self.marks, *self.bindings, *self.intrinsics, *self.hints)}

    def _attrs_of(self, leaf: IterVar) -> LoopAttrs:
        intrinsic = self.intrinsics.get(leaf)
        number = IterVar.Tensorized if intrinsic else ITER_TYPES.get(self.marks.get(leaf), IterVar.DataPar)
        pragmas = [hint for hint in self.hints.get(leaf, ()) if isinstance(hint, Pragma)]
        keys, values = [StringImm(x.name) for x in pragmas], [x.value for x in pragmas]
        return LoopAttrs(number, self.bindings.get(leaf), intrinsic, keys, values)

    @property
    def attach_stage(self) -> Stage | None:
        return self.attachment.stage if self.attachment else None

    @property
    def attach_ivar(self) -> IterVar | None:
        return self.attachment.axis if self.attachment else None

    def same_as(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"stage({self.name}, loops=[{names(self._leaves)}])"

    _repr_html_ = notebook_hook("schedules:picture_html")

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __getattr__(self, name):
            raise no_attribute(self, name)

    def _retire(self, axes: Sequence[IterVar], heirs: Sequence[IterVar], primitive: str) -> None:
        for axis in axes:
            self.marks.pop(axis, None)
            self.bindings.pop(axis, None)
            self.intrinsics.pop(axis, None)
            self.pipelines.pop(axis, None)
            self.masked.pop(axis, None)
            for hint in self.hints.pop(axis, ()):
                self._hint(heirs[0], hint)
        super()._retire(axes, heirs, primitive)

    # Saying how a loop runs

    def unroll(self, var: IterVar) -> None:
        """Write a loop's body out once for each iteration.

        Args:
            var: the loop.
        """
        self._mark(var, ForKind.UNROLLED, "unroll")

    def vectorize(self, var: IterVar) -> None:
        """Run a loop's iterations as the lanes of vectors.

        Args:
            var: the loop, which may have any extent.
        """
        self._mark(var, ForKind.VECTORIZED, "vectorize")

    def parallel(self, var: IterVar) -> None:
        """Share a loop's iterations among the CPU's threads.

        Args:
            var: the loop.
        """
        self._mark(var, ForKind.PARALLEL, "parallel")

    def _mark(self, axis: IterVar, kind: ForKind, primitive: str) -> None:
        self.place_of(axis, action := "parallelize" if kind is ForKind.PARALLEL else primitive)
        if kind is not ForKind.UNROLLED:
            self._check_is_unordered(axis, action)
        self.marks[axis] = kind
        self._lead_followers()
        self.history.append(AppliedPrimitive(primitive, (axis,), user_line()))

    def bind(self, ivar: IterVar, thread_ivar: IterVar) -> None:
        """Give each iteration of a loop to its own block, thread or virtual thread.

        Args:
            ivar: the loop.
            thread_ivar: a `te.thread_axis`.
        """
        self.place_of(ivar, "bind")
        self._check_is_unordered(ivar, "bind")
        if not isinstance(thread_ivar, IterVar) or thread_ivar.kind is not AxisKind.THREAD:
            tag = thread_ivar if isinstance(thread_ivar, str) else "threadIdx.x"
            raise ScheduleError(
                f"cannot bind {ivar.name} of {self.name} to {thread_ivar!r}, which is not a thread axis",
                fix=f'make one with te.thread_axis("{tag}")',
            )
        for other, thread in self.bindings.items():
            if self._are_nested(other, ivar) and thread_key(thread) == thread_key(thread_ivar):
                raise ScheduleError(
                    f"cannot bind {ivar.name} of {self.name} to {thread.thread_tag}, which already runs {other.name}",
                    why="one index cannot take two values at once",
                    fix="fuse the two loops and bind the result, or bind this one to another thread axis",
                    kind="thread-conflict",
                )
        self.bindings[ivar] = thread_ivar
        self._lead_followers()
        self.history.append(AppliedPrimitive("bind", (ivar,), user_line()))

    def _are_nested(self, a: IterVar, b: IterVar) -> bool:
        return a is not b

    def tensorize(self, var: IterVar, tensor_intrin: TensorIntrin) -> None:
        """Replace a loop and those inside it with an intrinsic.

        Lowering checks that both compute the same.

        Args:
            var: the outermost of the loops.
            tensor_intrin: what `te.decl_tensor_intrin` returned.
        """
        self.place_of(var, "tensorize")
        self._check_is_unordered(var, "tensorize")
        if not isinstance(tensor_intrin, TensorIntrin):
            raise ScheduleError(
                f"tensorize needs what te.decl_tensor_intrin returns, not {tensor_intrin!r}",
                fix="pass te.decl_tensor_intrin(op, function)",
            )
        self.intrinsics[var] = tensor_intrin
        self.history.append(AppliedPrimitive("tensorize", (var,), user_line()))

    def mma(
        self,
        rows: IterVar,
        columns: IterVar,
        terms: IterVar,
        shape: Sequence[int],
        warps: Sequence[int],
        instruction: Family = "mma",
        *,
        tf32: bool = False,
        flush_every: int | None = None,
        flush_from: int = 0,
        left_in_registers: bool = False,
    ) -> None:
        """Run the three innermost loops of a sum of products on tensor cores, with all the threads of a block.

        The stage must be attached where its reader takes one tile, and its operands must be shared stages. Its sums
        stay in the threads' registers, so its reader takes them with `distribute`. Any size will do.

        Args:
            rows: the one of `op.axis` that the left operand depends on.
            columns: another of `op.axis`, which the right operand depends on.
            terms: a reduce loop.
            shape: the rows, the columns and the terms of a tile. The loops may be shorter.
            warps: how many warps stand down the tile, and how many across.
            instruction: "mma", from sm_75; or "wgmma", which only sm_90 has.
            tf32: whether float32 operands may be cut to 11 bits.
            flush_every: after how many steps the sums move on to ordinary additions, since tensor cores truncate.
                By default they do so only under `sum_in_blocks`, after 4,096 terms.
            flush_from: how many steps come before the first of those.
            left_in_registers: whether the threads compute the left operand, which may be any expression, from
                stages that are `in_registers`. If it is float32 it goes in two pieces, or under `tf32` in one.
        """
        self.places_of((rows, columns, terms), "multiply along")
        places = [n for x in (rows, columns) for n, axis in enumerate(self.op.axis) if axis is x]
        if len(places) < 2 or terms.kind is not AxisKind.REDUCE:
            why = f"{names([rows, columns, terms])} are not two of its axes and a reduce loop"
            raise refusal(self.name, why, "call s.as_matrices, or fuse the loops before s.cache_write")
        height, width, depth = whole_numbers(shape, 3, "the shape of a tile")
        layout = checked_layout(self.name, height, width, warps, instruction)
        every = None if flush_every is None else whole_numbers([flush_every], 1, "flush_every")[0]
        (start,) = whole_numbers([flush_from], 1, "flush_from", least=0)
        loops, options = (rows, columns, terms), (bool(tf32), every, start, bool(left_in_registers))
        self.tile_on_tensor_cores = Tile(loops, layout, depth, instruction, *options, user_line())
        self.history.append(AppliedPrimitive("mma", loops, user_line()))

    def distribute(self, rows: IterVar, columns: IterVar, like: Stage) -> IterVar:
        """Give each element of a tile to the thread whose registers hold its sum, and return the loop over neighbours.

        This splits the two loops, binds a part of each to `threadIdx.x`, and unrolls the rest.

        Args:
            rows: the loop over the tile's rows.
            columns: the loop over its columns, just inside that.
            like: the stage on tensor cores.
        """
        first, second = self.places_of((rows, columns), "distribute")
        layout, loops = _layout_of(like, "distribute"), {}
        if second != first + 1:
            what = f"cannot distribute {rows.name} and {columns.name} of {self.name}, which are not adjacent"
            raise ScheduleError(what, fix="call reorder first", kind="not-adjacent")
        for dimension, rest in enumerate((rows, columns)):
            digits = (x for x in (*layout.thread_digits, *layout.register_digits) if x.dimension == dimension)
            *higher, lowest = sorted(digits, key=lambda x: (-x.step, -x.extent))
            for digit in higher:
                parts = digit.name, lowest.name if digit is higher[-1] else f"{digit.name}.rest"
                loops[digit], rest = self._split(rest, integer(digit.step), parts)
            loops[lowest] = rest
        threads, registers = ([loops[x] for x in own] for own in (layout.thread_digits, layout.register_digits))
        self.reorder(*threads, *registers)
        self.bind(self.fuse(*threads), thread_axis("threadIdx.x"))
        for loop in registers:
            self.unroll(loop)
        return registers[-1]

    def in_registers(self, rows: IterVar | None, columns: IterVar | None, like: Stage) -> None:
        """Run the innermost loops in the threads that hold the same rows and columns of a product's sums.

        An attached stage that has no scope of its own then stays in their registers. It may reduce the columns.

        Args:
            rows: the loop over the tile's rows, or None if the stage is the same in all of them.
            columns: likewise for the columns.
            like: the stage on tensor cores.
        """
        given = tuple(x for x in (rows, columns) if x is not None)
        self.places_of(given, "keep in registers")
        layout = _layout_of(like, "in_registers")
        if not given or self.tile_on_tensor_cores is not None:
            why = "its sums are there already" if given else "it needs a loop for the rows or for the columns"
            raise refusal(f"{self.name} in registers", why, "leave out in_registers" if given else "give one, or both")
        self.tile_in_registers = RegisterTile((rows, columns), layout, user_line())
        self.history.append(AppliedPrimitive("in_registers", given, user_line()))

    def reverse_blocks(self) -> None:
        """Number the blocks of a root stage's kernel from the last down, so that a GPU starts the last ones first."""
        self._check_has_loops("reverse_blocks")
        self.has_reversed_blocks = True

    def quick_math(self, factors: bool = True) -> None:
        """Let a stage in registers or on tensor cores divide the sums of tensor cores by a reciprocal, within 2 ulp.

        Args:
            factors: whether the same goes for each division that is a factor of the stage's value or term, and each
                such `exp` is the GPU's own, which errs by up to 5e-6 of its value.
        """
        self._check_has_loops("quick_math")
        self.is_quick, self.has_quick_factors = True, bool(factors)

    def env_threads(self, threads: IterVar | Sequence[IterVar]) -> None:
        """Run all steps of a scan in one kernel, with barriers between.

        Each block must keep to its own part.

        Args:
            threads: the thread axes of that kernel.
        """
        axes = as_list(threads)
        if not isinstance(self.op, ScanOp) or not all(getattr(x, "kind", None) is AxisKind.THREAD for x in axes):
            raise ScheduleError(
                f"env_threads takes thread axes, and applies only to a scan, not to {self.op!r}",
                fix='call s[scan].env_threads([te.thread_axis("blockIdx.x")]); for other stages, use bind',
            )
        self.kernel_threads = list(axes)

    def sum_in_blocks(self) -> None:
        """Keep a float32 sum within 1e-4 of its terms' magnitudes, however many there turn out to be."""
        if not isinstance(self.op, ComputeOp) or self.op.reduction is None:
            fix = "after cache_write or rfactor, use the stage that has the reduction"
            raise ScheduleError(f"{self.name} is no reduction, so it cannot sum in blocks", fix=fix)
        self.sums_in_blocks = True

    def skip_masked(self, axis: IterVar, if_finite: Sequence[Tensor] = ()) -> None:
        """Leave out the iterations of a loop in which every term is masked, and all that is attached in them.

        A mask is a comparison of indices, such as `j <= i`: in a `where`, or in a choice of 0 or of an infinity that
        makes the term change nothing. Such a term is then absent, although 0 times an infinity would have been NaN.

        Args:
            axis: a reduce loop, or a loop inside one.
            if_finite: tensors that new stages test beforehand. If one holds an infinity or a NaN, or is a divisor and
                holds a 0, nothing is skipped.
        """
        self.place_of(axis, "skip in")
        self.masked[axis] = Skip(self.schedule.test_for_non_finite(as_list(if_finite), self), user_line())
        self.schedule.sort_stages()
        self.history.append(AppliedPrimitive("skip_masked", (axis,), user_line()))

    # Hints, which change no number

    def pragma(self, var: IterVar, pragma_type: str, pragma_value: str | ExprLike | None = None) -> None:
        """Put a note on a loop and all inside it.

        Args:
            var: the loop.
            pragma_type: "auto_unroll_max_step", "import_c", or a word for a pass of your own.
            pragma_value: a number or a text, by default 1.
        """
        if pragma_type in ("unroll", "vectorize"):
            return self.unroll(var) if pragma_type == "unroll" else self.vectorize(var)
        self.place_of(var, "put a pragma on")
        value = (
            StringImm(pragma_value)
            if isinstance(pragma_value, str)
            else convert(1 if pragma_value is None else pragma_value)
        )
        return self._hint(var, Pragma(str(pragma_type), value))

    def prefetch(self, tensor: Tensor, var: IterVar, offset: ExprLike, *, spread: bool = False) -> None:
        """In each iteration of a loop, ask the CPU's cache for what a later one will read.

        Args:
            tensor: the tensor that is read.
            var: the loop.
            offset: how many iterations to look ahead.
            spread: whether to ask for a large block bit by bit, in the steps of the inner loops, and not at once.
        """
        self.place_of(var, "prefetch at")
        if not isinstance(tensor, Tensor):
            raise ScheduleError(f"prefetch needs a tensor, not {tensor!r}", fix="call prefetch(tensor, loop, distance)")
        self._hint(var, Lookahead(tensor, self._split_size(var, offset), bool(spread)))

    def alternate(self, axis: IterVar) -> None:
        """Run a loop of a scan's cell backwards in odd steps, so that each starts with what the cache still has.

        Args:
            axis: the loop, which must be spatial.
        """
        self.place_of(axis, "alternate")
        if axis.kind is not AxisKind.SPATIAL:
            what = f"cannot alternate {axis.name} of {self.name}, as the order of its iterations matters"
            raise ScheduleError(what, fix="give a spatial loop", kind="bad-scan")
        self._hint(axis, Alternation(user_line()))

    def _hint(self, axis: IterVar, hint: Hint) -> None:
        self.hints[axis] = (*self.hints.get(axis, ()), hint)

    def double_buffer(self) -> None:
        """On a GPU, fill a shared stage for the next step of its loop while this step computes."""
        self._check_has_loops("double_buffer")
        self.is_doubled = True

    def pipeline(self, axis: IterVar, stages: int) -> None:
        """On a GPU, fill the shared stages that are attached to a loop several steps before their use.

        Args:
            axis: the loop.
            stages: how many copies of each there are, which are filled in turn. Two are a `double_buffer`.
        """
        self.place_of(axis, "pipeline")
        (self.pipelines[axis],) = whole_numbers([stages], 1, "the stages of a pipeline", least=2)
        self.history.append(AppliedPrimitive("pipeline", (axis,), user_line()))

    # Saying how the result is stored

    def swizzle(self) -> None:
        """Store a shared stage so that neither its rows nor its columns have bank conflicts, 16 bytes at a time."""
        self._check_has_loops("swizzle")
        self.is_swizzled = True

    def bulk_copy(self) -> None:
        """Have the copy engine fill a shared stage, from sm_90. It is then swizzled, and has no loops to bind.

        The stage must copy a box of a global tensor, with zeros past its edges. Use `pipeline` to fetch it ahead.
        """
        self._check_has_loops("bulk_copy")
        self.is_swizzled, self.bulk_copy_at = True, user_line()

    def storage_align(self, axis: IterVar, factor: int, offset: int) -> None:
        """Pad a temporary until a stride is `offset` more than a multiple of `factor`.

        Args:
            axis: the one of `op.axis` whose stride is padded.
            factor: a number of elements, such as the 32 banks of shared memory.
            offset: the remainder that the stride must leave.
        """
        dimensions = [place for place, x in enumerate(self.op.root_axes[: len(self.op.shape)]) if x is axis]
        if not dimensions or not isinstance(self.op, ComputeOp):
            fix = f"give one of {stage_in_code(self.name)}.op.axis, as it was before any split or fuse"
            raise ScheduleError(
                f"cannot align {getattr(axis, 'name', axis)}, which is no dimension of {self.name}",
                fix=fix,
                kind="bad-layout",
            )
        numbers = [as_extent(x, f"the alignment of {self.name}") for x in (factor, offset)]
        if not all(isinstance(x, IntImm) for x in numbers) or int(numbers[0]) < 1:
            raise ScheduleError(
                "storage_align needs a constant factor of at least 1, and a constant offset",
                fix="write, for example, storage_align(axis, 32, 1)",
                kind="bad-layout",
            )
        self.alignments[dimensions[0]] = int(numbers[0]), int(numbers[1])

    def transform_layout(self, mapping_function: Callable[..., Any]) -> list[IterVar] | None:
        """Store the elements in another order.

        An argument must then be given in that layout. A computed tensor gets one loop for each new dimension, and those
        are returned.

        Args:
            mapping_function: a function from an element's indices to those that it is stored at, such as
                `lambda i, j: [j // 4, i, j % 4]`.
        """
        if not isinstance(self.op, ComputeOp | PlaceholderOp):
            raise ScheduleError(
                f"transform_layout needs an input or a te.compute, not {self.op!r}",
                fix="copy it with cache_read, and transform the copy",
                kind="bad-layout",
            )
        old = self.layout or StorageLayout.of(self.op)
        places = self.places_of(tuple(old.axes), "transform") if isinstance(self.op, ComputeOp) else None
        self.layout = new = old.transformed(mapping_function, self.name)
        if places is None:
            return None
        others = [leaf for place, leaf in enumerate(self._leaves) if place not in places]
        self._leaves = [*others[: min(places, default=0)], *new.axes, *others[min(places, default=0) :]]
        self.relations += new.relations[len(old.relations) :]
        self._retire([axis for axis in old.axes if axis not in set(new.axes)], new.axes, "transform_layout")
        return list(new.axes)

    # Saying where the stage runs

    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        """Compute, inside a loop of another stage, just the region that one iteration of that loop reads.

        Args:
            parent: the other stage.
            scope: its loop.
        """
        if isinstance(self.op, ScanOp | ExternOp):
            checked_attachment(self.name, parent, scope)
            warn(f"compute_at has no effect on {self.name}: a scan or an extern is computed whole, at the root")
            return
        self._check_has_loops("compute_at")
        if parent is self:
            fix = "write s[producer].compute_at(s[consumer], axis)"
            raise ScheduleError(f"compute_at needs another stage to put {self.name} in", fix=fix, kind="bad-attachment")
        if isinstance(parent, Stage) and any(scope is thread for thread in parent.kernel_threads or ()):
            self._compute_in_each_step(parent)
        else:
            self.attachment = checked_attachment(self.name, parent, scope)
            self.is_inlined, self.leader = False, None

    def compute_with(self, leader: Stage, axis: IterVar) -> None:
        """Stand where another stage does, and run in its loops down to `axis`, in place of as many of one's own.

        What is attached to those loops is then computed once for both. The loops must have the same extents, and
        neither stage may need the other. They run as the leader's are marked and bound.

        Args:
            leader: the other stage.
            axis: the innermost of the loops to share.
        """
        self._check_has_loops("compute_with")
        if not isinstance(leader, Stage) or leader is self:
            fix = "write s[follower].compute_with(s[leader], axis)"
            raise ScheduleError(f"compute_with needs another stage, not {leader!r}", fix=fix, kind="bad-sharing")
        leader._check_has_loops("compute_with")
        leader.place_of(axis, f"compute {self.name} with")
        self.is_inlined, self.attachment, self.leader = False, None, Attachment(leader, axis, user_line())
        self._take_marks_of(self.leader)

    def _lead_followers(self) -> None:
        for stage in self.schedule.stages:
            if stage.leader is not None and stage.leader.stage is self:
                stage._take_marks_of(stage.leader)

    def _take_marks_of(self, shared: Attachment) -> None:
        """Mark and bind the loops that the stage shares as its leader does."""
        leader, axis, _ = shared
        depth = next((n + 1 for n, x in enumerate(leader._leaves) if x is axis), 0)
        for own, theirs in zip(self._leaves[:depth], leader._leaves, strict=False):
            if theirs in leader.marks:
                self.marks[own] = leader.marks[theirs]
            if theirs in leader.bindings:
                self.bindings[own] = leader.bindings[theirs]

    def follow(self, scan: Tensor) -> IterVar:
        """Make a loop whose iteration `s` reads a scan no further than its row `s`, and return that loop.

        It replaces the loop that moves through the scan's rows, which may then start later or run backwards. A stage
        that reads one fixed row gets a new outermost loop, and must not have been scheduled yet.

        Args:
            scan: the result of a scan, which the stage reads itself or through inlined stages.
        """
        self._check_has_loops("follow")
        pace = self.schedule.pace_of(self, scan)
        step = new_axis(f"{pace.axis.name}.step", Range(ZERO, pace.steps), pace.axis.kind)
        slide = Slide(pace.axis, step, pace.sign, pace.offset, pace.steps)
        self._replace(self.place_of(pace.axis, "follow"), slide, "follow")
        return step

    def carry_along(self, host: Stage, axis: IterVar) -> None:
        """Take one step of a scan in each iteration of its reader's loop, and keep only the rows that are still needed.

        Just the columns that the reader needs there are computed, so the loops around it may run in parallel or on a
        GPU's threads. Other readers join with `compute_with`. The scan's `set_scope` says where its state is kept.

        Args:
            host: the reader's stage.
            axis: its loop, whose iteration `s` computes row `s`. `follow` makes one. If that is split, the inner one.
        """
        if not isinstance(self.op, ScanOp):
            raise ScheduleError(f"carry_along applies only to a scan, not to {self.op!r}", fix="use compute_at")
        self.attachment = checked_attachment(self.name, host, axis)

    def _compute_in_each_step(self, scan: Stage) -> None:
        """Place the stage as near as can be to a scan's threads, in which nothing lives from one step to the next."""
        if self.op.reduce_axis:
            self.compute_at(scan, scan.leaf_iter_vars[-1])
        else:
            self.compute_inline()
        warn(f"{self.name} is computed in each step of {scan.name}: tex keeps nothing in a thread between steps")

    def compute_inline(self) -> None:
        """Store nothing: put the rule itself wherever the tensor is read."""
        if not isinstance(self.op, PlaceholderOp):
            self._check_has_loops("compute_inline")
        if isinstance(self.op, ComputeOp) and self.op.reduction is not None:
            raise ScheduleError(
                f"cannot inline {self.name}, which is a reduction",
                why="a reduction needs loops of its own, and a place to accumulate",
                fix=f"use {stage_in_code(self.name)}.compute_at(s[consumer], axis) with the consumer's innermost axis",
                kind="inlined-reduction",
            )
        self.is_inlined, self.attachment, self.leader = True, None, None

    def compute_root(self) -> None:
        """Compute the whole tensor before its consumers start. This is the default."""
        self.is_inlined, self.attachment, self.leader = False, None, None

    def set_scope(self, scope: str) -> None:
        """Choose the memory that holds the result.

        Args:
            scope: "global", "shared" or "local".
        """
        self.scope = checked_scope(scope)

    def set_store_predicate(self, predicate: ExprLike) -> None:
        """Store only where a condition holds, such as in one of the threads that share a reduction.

        Args:
            predicate: the condition, which may read no tensor.
        """
        self._check_has_loops("set_store_predicate")
        condition = as_condition(predicate)
        if condition.reads:
            raise ScheduleError(
                f"the store predicate of {self.name} reads a tensor",
                fix="choose between values with te.if_then_else in the rule; a predicate only chooses among threads",
            )
        self.store_predicate = condition


def _layout_of(like: object, primitive: str) -> Fragments:
    if not isinstance(like, Stage) or like.tile_on_tensor_cores is None:
        raise ScheduleError(f"{primitive} needs a stage on tensor cores, not {like!r}", fix="call its mma first")
    return like.tile_on_tensor_cores.layout


def thread_key(thread: IterVar) -> object:
    """Return what tells two thread axes apart: one tag is one hardware index, but each virtual thread is its own."""
    return thread.thread_tag if "Idx" in thread.thread_tag else id(thread.var)

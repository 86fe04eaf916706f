"""Any program with any schedule, legal or not, gives NumPy's numbers or is refused.

`TEX_TEST_WILD=5000` draws that many new cases for each test, instead of the usual fixed few.
"""

import copy
import os
import random
from functools import cached_property

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, event, given, note, settings, strategies as st

import tex
from tests.schedule.test_random_schedules import CPUS, UNWRITTEN, call
from tests.support.random_intrinsics import intrinsic_for
from tests.support.random_programs import Declared, Evaluated, Program
from tests.support.random_schedules import RandomLayout, RandomSchedule
from tex import errors, te
from tex.te.tensor import producers_first
from tex.tir import expr as e
from tex.tir.node import find

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore::tex.errors.TexWarning")]

LONG = int(os.environ.get("TEX_TEST_WILD", "0"))
FAULTS = (errors.InternalError, errors.ToolchainError, errors.DeviceError)  # they are TexErrors, but no refusals
TAGS = ["blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.x", "threadIdx.y", "threadIdx.z", "vthread"]
SCOPES = ["global", "shared", "local"]
NONSENSE = [None, 0, -1, 2.5, "x", [], (1, 2)]


def cases(usual):
    return settings(
        max_examples=LONG or usual,
        derandomize=not LONG,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a case grows from a seed, which does not shrink
        suppress_health_check=list(HealthCheck),
    )


def attempt(action, *args, **named):
    """Its result, or its refusal."""
    try:
        return action(*args, **named)
    except FAULTS:
        raise
    except tex.TexError as refusal:
        return refusal


def is_refusal(outcome):
    return isinstance(outcome, tex.TexError)


class Case:
    """A program with a schedule that is legal on the `gpu` or the CPU, or with the default one if that is None."""

    def __init__(self, seed, language, rng, gpu):
        self.rng, self.program = rng, Program(seed, language)
        tensors = self.program.tensors
        self.wanted = [place for place in range(len(tensors) - 1) if rng.random() < 0.25] + [len(tensors) - 1]
        results = [tensors[place] for place in self.wanted]
        self.args = [*self.program.scalars, *self.program.inputs, *results]
        for op in producers_first(x.op for x in tensors):
            note(f"{op} shape={list(op.shape)} over {getattr(op, 'reduce_axis', [])}")
        note(f"args: {', '.join(x.name for x in self.args)}")
        if gpu is None:
            self.s = te.create_schedule([x.op for x in results])
        else:
            legal = RandomSchedule(rng.getrandbits(32), results, self.program.step, gpu)
            self.s = legal.s
            note("\n".join(legal.steps))

    def run(self, func, target, reference):
        """The refusal of the call, if any. Otherwise the numbers are those of `reference`."""
        wanted = [reference.tensors[place] for place in self.wanted]
        arrays = reference.inputs + [np.full_like(x, UNWRITTEN) for x in wanted]
        if is_refusal(after := attempt(call, func, target, reference.scalars, arrays)):
            return after
        for got, want in zip(after, reference.inputs + wanted, strict=True):
            np.testing.assert_array_equal(got, want, f"with step, n, m = {reference.scalars}")
        return None

    def trials(self):
        return [np.random.default_rng(self.rng.getrandbits(32)) for _ in range(5 if self.program.symbolic else 2)]


# Wild schedules


class WildSteps:
    """Primitives with arguments that are mostly of the right type, and right in no other way but by luck."""

    def __init__(self, case):
        self.case, self.s, self.rng = case, case.s, case.rng
        self.axes = []  # all that there have been

    def pick(self, usual, strange=()):
        luck = self.rng.random()
        return self.rng.choice(NONSENSE if luck < 0.02 else (luck < 0.12 and strange) or usual or NONSENSE)

    def axis(self, stage):
        return self.pick(stage.leaf_iter_vars, self.axes)

    def size(self):
        return self.pick([1, 2, 3, 4, 7, self.case.program.step], [*self.case.program.sizes, *self.axes])

    def predicate(self, stage):
        threads = [*stage.bindings.values(), te.thread_axis(self.rng.choice(TAGS))]
        index = self.rng.choice([*threads * 2, *stage.all_iter_vars[:3], self.case.program.step])
        return self.pick([index.equal(0), index.equal(0), index.equal(1), index < 2, index >= 0, index < 4 * index + 1])

    def draw(self):
        """The owner of a primitive, its name and its arguments."""
        s, rng, stages = self.s, self.rng, self.s.stages
        self.axes += [axis for stage in stages for axis in stage.all_iter_vars]
        stage = rng.choice([x for x in stages if x.leaf_iter_vars or rng.random() < 0.1] or stages)
        tensor, later = stage.origin_op.output(0), stages[stages.index(stage) + 1 :]
        parent, loops = rng.choice(later if later and rng.random() < 0.9 else stages), stage.leaf_iter_vars
        axis, scope = self.axis(stage), self.pick(SCOPES)
        readers = [self.pick([stage.op], [x.op for x in stages]) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
        source = self.pick(stage.op.input_tensors, [x.op.output(0) for x in stages])
        if rng.random() < 0.15 and hasattr(stage.op, "axis") and loops:
            axis = rng.choice(loops[-2:])
            return stage, "tensorize", axis, attempt(intrinsic_for, stage, axis, rng)
        if rng.random() < 0.15:
            return self.draw_rarer(stage, axis, source, parent)
        return rng.choice(
            [
                (stage, "split", axis, self.size()),
                (stage, "split", axis, None, self.size()),
                (stage, "tile", axis, self.axis(stage), self.size(), self.size()),
                (stage, "fuse", *rng.choice([loops[:2], loops[-2:], loops, [axis, self.axis(stage)]])),
                (stage, "reorder", *rng.choice([rng.sample(loops, len(loops)), [axis, self.axis(stage)]])),
                *[(stage, rng.choice(["parallel", "vectorize", "unroll"]), axis)] * 2,
                *[(stage, "bind", axis, self.pick([te.thread_axis(tag) for tag in TAGS], self.axes))] * 3,
                *[(stage, "compute_at", self.pick([parent]), self.axis(parent))] * 3,
                (stage, rng.choice(["compute_inline", "compute_root"])),
                (stage, "set_scope", scope),
                (stage, "set_store_predicate", self.predicate(stage)),
                (s, "cache_read", source, scope, readers),
                (s, "cache_write", self.pick([tensor], [[x.op.output(0) for x in later]]), scope),
                (s, "rfactor", tensor, axis, self.pick([0, -1], [1, 5])),
            ]
        )

    def draw_rarer(self, stage, axis, source, parent):
        rng, tensor = self.rng, stage.origin_op.output(0)
        scans = [x for x in self.s.stages if isinstance(x.op, te.ScanOp)] or [stage]
        group = attempt(self.s.create_group, tensor, source, rng.random() < 0.5)
        self.forget_lowered()
        is_argument = any(
            x is y for x in stage.origin_op.outputs for y in self.case.args
        )  # the caller would have to know
        return rng.choice(
            [
                (stage, "transform_layout", self.pick([] if is_argument else [RandomLayout(rng, tensor.ndim)])),
                (stage, "storage_align", self.pick(stage.all_iter_vars), self.size(), self.size()),
                (stage, "prefetch", source, axis, self.size()),
                (stage, "pragma", axis, "auto_unroll_max_step", self.pick([4, 64])),
                (stage, "double_buffer"),
                (stage, "set_scope", "warp"),
                *[(rng.choice(scans), "env_threads", [te.thread_axis(rng.choice(TAGS))])] * 2,
                (stage, "compute_at", scans[0], self.axis(scans[0])),
                (stage if is_refusal(group) else group, "compute_at", parent, self.axis(parent)),
            ]
        )

    @cached_property
    def lowered(self):
        return attempt(tex.lower, self.s, self.case.args)

    def forget_lowered(self):
        vars(self).pop("lowered", None)

    def take_if_accepted(self):
        """Most steps spoil a schedule. Undoing those leads deep among the strange ones that tex accepts."""
        saved = [
            (x, {name: copy.copy(y) if type(y) in (list, dict) else y for name, y in vars(x).items()})
            for x in (self.s, *self.s.stages, *{stage.group for stage in self.s.stages} - {None})
        ]
        before = self.lowered
        self.take()
        if is_refusal(self.lowered) or self.lowered["main"].problems:
            note("  was undone")
            self.lowered = before
            for owner, state in saved:
                vars(owner).update(state)

    def take(self):
        owner, primitive, *args = self.draw()
        name = getattr(owner, "name", "a group")
        words = (getattr(x, "thread_tag", "") or getattr(x, "name", repr(x)) for x in args)
        note(f"{'s' if owner is self.s else f's[{name}]'}.{primitive}({', '.join(words)})")
        before = self.lowered
        self.forget_lowered()
        if is_refusal(attempt(getattr(owner, primitive), *args)):
            note("  was refused")
            assert str(self.lowered) == str(before)


def check_wild_schedule(seed, rng, target):
    is_gpu = target not in CPUS
    case = Case(seed, Declared(), rng, gpu=rng.choice([None, not is_gpu, *[is_gpu] * 5]))
    steps = WildSteps(case)
    take, most = (steps.take_if_accepted, 16) if rng.random() < 0.6 else (steps.take, 6)
    for _ in range(rng.randint(1, most)):
        take()
    if rng.random() < 0.05:
        attempt(tex.build, case.s, rng.sample(case.args, len(case.args) - 1), target)
    if is_refusal(func := attempt(tex.build, case.s, case.args, target)):
        return "refused"
    for numbers in case.trials():
        case.run(func, target, Program(seed, Evaluated(numbers)))
    return "ran"


SEEDS = st.integers(0, 2**32)


@cases(30)
@given(SEEDS, st.sampled_from([*CPUS, "cuda", "cuda", "cuda"]))
def test_any_schedule_is_right_or_refused(seed, target):
    event(check_wild_schedule(seed, random.Random(f"schedule {seed}"), target))


@cases(6)
@given(SEEDS)
def test_any_schedule_is_right_or_refused_on_opencl(seed):
    event(check_wild_schedule(seed, random.Random(f"schedule {seed}"), "opencl"))


def test_opencl_ends_a_symbolic_nest_after_a_barrier(monkeypatch):
    """PoCL would not, without the guards in its loops."""
    monkeypatch.setitem(globals(), "note", print)  # Hypothesis takes notes only in its own tests
    assert check_wild_schedule(2005054, random.Random("schedule 2005054"), "opencl") == "ran"


# Wild reads


class Shifted:
    """A language in which one index of each read of one tensor is moved."""

    def shifted(self, number, dimension, shift):
        self.number, self.dimension, self.shift, self.tensors = number, dimension, shift, []
        return self

    def input(self, *args):
        self.tensors.append(super().input(*args))
        return self.tensors[-1]

    def compute(self, *args):
        self.tensors += (results := super().compute(*args))
        return results

    def read(self, tensor, indices):
        indices = list(indices)
        if indices and any(tensor is x for x in self.tensors[self.number :][:1]):
            place = self.dimension % len(indices)
            indices[place] = self.shift(indices[place])
        return self.read_shifted(tensor, indices)


class ShiftedDeclared(Shifted, Declared):
    read_shifted = Declared.read


class ShiftedEvaluated(Shifted, Evaluated):
    is_outside = False

    def read_shifted(self, array, indices):
        if all(0 <= i < n for i, n in zip(indices, array.shape, strict=True)):
            return array[tuple(indices)]
        self.is_outside = True
        return array.dtype.type(0)


SHIFTS = [lambda i: i + 1, lambda i: i - 1, lambda i: 2 * i, lambda i: 3 - i, lambda i: i // 2 + 1]
SHIFTS += [lambda i: i % 3, lambda i: i + i % 2, lambda i: i * 0 + 4]


def gathers(program):
    """Whether an index or a limit comes from a tensor."""
    ops = [op for op in producers_first(x.op for x in program.tensors) if hasattr(op, "reduce_axis")]
    limits = [limit for op in ops for axis in op.reduce_axis for limit in axis.dom]
    reads = [read for op in ops for part in op.body for read in find(part, e.ProducerLoad)]
    return any(x.reads for x in (*limits, *(index for read in reads for index in read.indices)))


def check_wild_reads(seed, rng):
    change = rng.choice([0, 0, 0, 1, 2, 3]), rng.randrange(3), rng.choice(SHIFTS)
    case = Case(seed, ShiftedDeclared().shifted(*change), rng, gpu=rng.choice([None, None, None, False]))
    func, outcome = attempt(tex.build, case.s, case.args, "c"), "inside"
    for numbers in case.trials():
        reference = Program(seed, language := ShiftedEvaluated(numbers).shifted(*change))
        note(f"step, n, m = {reference.scalars}")
        if language.is_outside and gathers(case.program):
            continue
        refusal = func if is_refusal(func) else case.run(func, "c", reference)
        if language.is_outside:
            # A read that only a scan needs, or that tests itself, is checked just where its value is needed.
            has_scan = any(isinstance(stage.op, te.ScanOp) for stage in case.s.stages)
            assert refusal is not None or has_scan or func.entry_func.entry.checked_reads
            outcome = "outside"
        elif not (is_refusal(func) and case.program.symbolic):  # a build is refused if only empty sizes are safe
            assert " outside " not in str(refusal)
    return outcome


@cases(20)
@given(SEEDS)
def test_a_read_is_refused_exactly_when_it_is_outside(seed):
    event(check_wild_reads(seed, random.Random(f"reads {seed}")))

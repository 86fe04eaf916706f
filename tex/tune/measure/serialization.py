"""Pickles for tex's own workers: a candidate, and what the user has registered that a build or a call may need."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from tex.dtype import HALVES
from tex.runtime.call.packed import register_func, users_functions
from tex.schedule.schedule import Schedule
from tex.target.target import Target, add_kind
from tex.te.tensor import ComputeOp
from tex.tir.api.rules import register_intrin_lowering, users_rules
from tex.tir.node import walk
from tex.tir.transform import PassContext
from tex.tune.measure.samples import Sample
from tex.tune.tasks import Candidate


class PickledCandidate(NamedTuple):
    """A candidate in parts, each of which only the process that needs it opens."""

    program: bytes  # what `build_program` needs
    sample: bytes
    sample_key: str
    arrays: list[Any]  # the sample's, which all candidates share
    narrow: bool  # whether an intrinsic sums halves in their own type


def pack(candidate: Candidate) -> PickledCandidate:
    schedule, sample = candidate.schedule, candidate.sample
    program = (
        schedule,
        candidate.args or sample.args,
        candidate.prepared,
        sample.args,
        candidate.target,
        PassContext.current(),
    )
    parts = list(_leaves_first(schedule))
    bare = replace(sample, arrays=dict.fromkeys(sample.arrays))  # type: ignore[arg-type]
    sums = (x.op for x in schedule.stages if x.intrinsics and isinstance(x.op, ComputeOp) and x.op.reduce_axis)
    narrow = any(op.outputs[0].dtype in HALVES for op in sums)
    pickles = cloudpickle.dumps((parts, program)), cloudpickle.dumps((parts, bare))
    return PickledCandidate(*pickles, sample.key, [*sample.arrays.values()], narrow)


def unpack(content: bytes) -> Any:
    return pickle.loads(content)[1]


def unpack_sample(content: bytes, arrays: Sequence[Any]) -> Sample:
    bare: Sample = unpack(content)
    return replace(bare, arrays=dict(zip(bare.arrays, arrays, strict=True)))


def _leaves_first(schedule: Schedule) -> Iterator[object]:
    """Yield a schedule's nodes from the leaves up, as pickle recurses into whatever it has not yet seen."""
    for op in (op for stage in schedule.stages for op in (stage.origin_op, stage.op)):
        yield from (node for part in (op.expressions if isinstance(op, ComputeOp) else ()) for node in walk(part))
        yield op


def users_settings(target: Target) -> Callable[[], None]:
    """Make a function that repeats the user's registrations in another process, but for any that cannot be pickled."""
    steps: list[Callable[[], object]] = [partial(add_kind, target.kind)]
    steps += [partial(_add_finder, x) for x in sys.meta_path if type(x).__module__.startswith("tex.compat")]
    steps += [partial(register_func, name, function, override=True) for name, function in users_functions().items()]
    steps += [partial(register_intrin_lowering, name, kind, f=f, level=level) for name, kind, level, f in users_rules()]
    pickles = []
    for step in steps:
        with suppress(Exception):
            pickles.append(cloudpickle.dumps(step))
    return partial(_apply, pickles)


def _add_finder(finder: Any) -> None:
    """Install the finder of the name `tvm`, which the user's modules import."""
    sys.meta_path.insert(0, finder)


def _apply(pickles: list[bytes]) -> None:
    for step in pickles:
        with suppress(Exception):
            pickle.loads(step)()

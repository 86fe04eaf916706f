"""TVM's tuners of a graph's layouts. `relay.build` chooses those, so each kernel just keeps its best trial."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tex.autotvm.dispatch import ApplyHistoryBest, Logs
from tex.autotvm.record import Pair, as_pair, from_pair
from tex.base.lazy_imports import export
from tex.runtime.files import AnyPath
from tex.target.target import Target
from tex.tune.best import best_record
from tex.tune.records import append_records

export(__name__)

__all__ = ["DPTuner", "PBQPTuner"]


class DPTuner:
    """The best trial of each kernel in a log, with the methods of TVM's tuner of a graph.

    Args:
        graph: accepted as in TVM, with no effect.
        input_shapes: accepted as in TVM, with no effect.
        records: the log, or its pairs.
        target_ops: accepted as in TVM, with no effect.
        target: the target that the trials must be for.
        args: TVM's other options, which have no effect.
        kwargs: TVM's other options, which have no effect.
    """

    def __init__(
        self, graph: Any, input_shapes: Any, records: Logs, target_ops: Any, target: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._records, self._target = ApplyHistoryBest(records).records, Target(target)

    def benchmark_layout_transform(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, as no config changes the layout of what a kernel reads or writes."""

    def run(self, **kwargs: Any) -> None:
        """Do nothing, as the best config of one kernel does not depend on another's."""

    def get_optimal_records(self) -> list[Pair]:
        """List the best trial of each kernel."""
        by_program = defaultdict(list)
        for record in self._records:
            by_program[record.program].append(record)
        return [as_pair(best) for own in by_program.values() if (best := best_record(own, self._target))]

    def write_opt_sch2record_file(self, record_file: AnyPath = "graph_opt_schedule.log") -> None:
        """Append the best trial of each kernel to a log, for `apply_graph_best`.

        Args:
            record_file: the log.
        """
        append_records(record_file, [from_pair(*x) for x in self.get_optimal_records()])


PBQPTuner = DPTuner

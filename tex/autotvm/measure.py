"""How a template's candidates are built and timed. Options that only concern TVM's own processes have no effect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from tex.base.lazy_imports import export
from tex.errors import ArgumentError, TexError
from tex.tune.measure.bench import Timing

if TYPE_CHECKING:
    from distributed import Client

export(__name__)


@dataclass
class Builder:
    """The options of a build that both of TVM's tuners have. Their defaults differ."""

    timeout: float = 10
    n_parallel: int | None = None


@dataclass
class Runner:
    """The options of a timing that both of TVM's tuners have. Their defaults differ."""

    timeout: float = 10
    number: int = 4
    repeat: int = 3
    min_repeat_ms: float = 0
    cooldown_interval: float = 0.1
    enable_cpu_cache_flush: bool = False


@dataclass
class LocalBuilder(Builder):
    """How a template's candidates are built.

    Args:
        timeout: the most seconds that one build may take.
        n_parallel: the number of processes that build; by default one for each core.
        build_kwargs: accepted as in TVM, with no effect.
        build_func: accepted as in TVM, with no effect.
        do_fork: accepted as in TVM, with no effect.
        runtime: accepted as in TVM, with no effect.
    """

    build_kwargs: object = None
    build_func: object = "default"
    do_fork: bool = False
    runtime: object = None


@dataclass
class LocalRunner(Runner):
    """How a template's candidates are timed.

    Args:
        timeout: the most seconds that one timing may take.
        number: the calls in one measurement.
        repeat: the number of measurements, whose median counts.
        min_repeat_ms: the least length of a measurement.
        cooldown_interval: accepted as in TVM, with no effect.
        enable_cpu_cache_flush: whether the CPU's caches are emptied before each measurement.
        module_loader: accepted as in TVM, with no effect.
        check_correctness: accepted as in TVM. Results are always checked.
        ref_input: an array for each argument, in place of random ones.
    """

    module_loader: object = None
    check_correctness: bool = True
    ref_input: Sequence[Any] | None = None


class RPCRunner(LocalRunner):
    """TVM's remote runner. Scripts make one beside the runner that they use, so only a search refuses it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


def measure_option(
    builder: LocalBuilder | Literal["local"], runner: LocalRunner | Literal["local"], *, client: Client | None = None
) -> dict[str, Any]:
    """Gather the options of measuring, for a tuner's `tune`.

    Args:
        builder: a `LocalBuilder`, or "local" for the default one.
        runner: a `LocalRunner`, or "local".
        client: a Dask client, whose workers then measure.
    """
    builder, runner = LocalBuilder() if builder == "local" else builder, LocalRunner() if runner == "local" else runner
    for given, kind in ((builder, LocalBuilder), (runner, LocalRunner)):
        if not isinstance(given, kind):
            raise ArgumentError(
                f'expected autotvm.{kind.__name__}(...) or "local", not {given!r}',
                fix='pass "local" to get the default',
            )
    return {"builder": builder, "runner": runner, "client": client}


def timing_of(builder: object, runner: object) -> Timing:
    if isinstance(runner, RPCRunner):
        raise TexError(
            "tex does not have RPCRunner's tracker: it measures on other machines with Dask",
            fix='run "dask scheduler" in place of the tracker, and "dask worker ADDRESS" on each machine; then give '
            'a LocalRunner and client=distributed.Client("ADDRESS") to measure_option or TuningOptions',
            kind="not-supported",
        )
    if not isinstance(builder, Builder) or not isinstance(runner, Runner):
        raise ArgumentError(
            f'expected a LocalBuilder and a LocalRunner, or "local", not {builder!r} and {runner!r}',
            fix='make the option with autotvm.measure_option("local", "local")',
        )
    return Timing(
        number=runner.number,
        repeat=runner.repeat,
        min_repeat_ms=runner.min_repeat_ms,
        timeout=runner.timeout,
        build_timeout=builder.timeout,
        builders=builder.n_parallel or None,
        flush_cache=runner.enable_cpu_cache_flush,
    )

"""Templates, and the task of tuning one for certain arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tex.autoschedule.common.choices import Config, Knob
from tex.autoschedule.common.machine import Machine
from tex.autotvm.configs import ConfigEntity, ConfigSpace, FallbackConfigEntity
from tex.autotvm.dispatch import ApplyConfig, DispatchContext, forget_fallbacks
from tex.autotvm.entities import InstantiationError
from tex.autotvm.workloads import args_to_workload, deserialize_args, serialize_args, workload_key
from tex.base.cached_property import cached_property
from tex.base.lazy_imports import export
from tex.driver.parameters import free_inputs
from tex.errors import ArgumentError, suggest
from tex.schedule.schedule import Schedule
from tex.target.target import Target
from tex.te.tensor import PlaceholderOp, Tensor, producers_first
from tex.tir.indices import as_list
from tex.tune.keys import program_key
from tex.tune.measure.samples import Sample, count_operations
from tex.tune.structure import Structure
from tex.tune.tasks import Candidate, Tunable

if TYPE_CHECKING:
    from tex.relay.tuning import (
        extract_from_multiple_program as extract_from_multiple_program,
        extract_from_program as extract_from_program,
    )

export(__name__)

__all__ = [
    "Task",
    "create",
    "extract_from_multiple_program",
    "extract_from_program",
    "get_config",
    "register_topi_compute",
    "register_topi_schedule",
    "template",
]

F = TypeVar("F", bound=Callable[..., Any])

_templates: dict[str, Callable[..., Any]] = {}
_declarations: dict[str, Callable[..., Any]] = {}
_running: ContextVar[ConfigSpace | None] = ContextVar("config", default=None)


@overload
def template(task_name: F) -> F: ...
@overload
def template(task_name: str, func: F) -> F: ...
@overload
def template(task_name: str, func: None = None) -> Callable[[F], F]: ...
def template(task_name: Any, func: Any = None) -> Any:
    """Register a function that returns a schedule and its arguments, whose knobs can then be tuned.

    Args:
        task_name: its name in logs; or the function itself, which then has its own name.
        func: the function. Without it, the result is a decorator.
    """
    if callable(task_name):
        task_name, func = task_name.__name__, task_name
    if func is None:
        return partial(template, task_name)
    if not isinstance(task_name, str) or not callable(func):
        raise ArgumentError("a template is a function with a name", fix='decorate it with @autotvm.template("name")')

    @wraps(func)
    def configured(*args: Any, **named: Any) -> Any:
        args = inspect.signature(func).bind(*args, **named).args if named else args
        token = _running.set(DispatchContext.current.query(Target.current(), args_to_workload(args, task_name)))
        try:
            return func(*args)
        finally:
            _running.reset(token)

    vars(configured)["task_name"], _templates[task_name] = task_name, configured
    forget_fallbacks(task_name)
    return configured


def get_config() -> ConfigSpace:
    """Return the config of the template that is running."""
    config = _running.get()
    return DispatchContext.current.query(Target.current(), None) if config is None else config


def register_topi_compute(task_name: str, func: Callable[..., Any] | None = None) -> Any:
    """Register an operator's declaration, which with its schedule makes a template.

    Args:
        task_name: the template's name.
        func: the declaration, which takes `cfg` first. Without it, the result is a decorator.
    """
    if func is None:
        return partial(register_topi_compute, task_name)

    @wraps(func)
    def declared(*args: Any) -> Any:
        workload = args_to_workload(args, task_name)
        result = func(DispatchContext.current.query(Target.current(), workload), *args)
        as_list(result)[0].op.attrs["workload"] = workload
        return result

    _declarations[task_name] = declared
    forget_fallbacks(task_name)
    return declared


def register_topi_schedule(task_name: str, func: Callable[..., Any] | None = None) -> Any:
    """Register the schedule of an operator that `register_topi_compute` declares.

    Args:
        task_name: the template's name.
        func: a function of `cfg` and the outputs. Without it, the result is a decorator.
    """
    if func is None:
        return partial(register_topi_schedule, task_name)

    @wraps(func)
    def scheduled(outs: Any, *args: Any) -> Any:
        workloads = (op.attrs.get("workload") for op in reversed(producers_first(x.op for x in as_list(outs))))
        if (workload := next((x for x in workloads if x and x[0] == task_name), None)) is None:
            raise ArgumentError(
                f"none of these tensors was declared by the operator {task_name}",
                fix="pass the outputs of the function that register_topi_compute marked with that name",
            )
        return func(DispatchContext.current.query(Target.current(), workload), outs, *args)

    def whole(*args: Any) -> tuple[Schedule, list[Tensor]]:
        schedule = scheduled(outs := as_list(_declarations[task_name](*args)))
        return schedule, [*outs, *free_inputs(schedule)]

    _templates[task_name] = whole
    return scheduled


def create(
    task_name: str | Callable[..., Any],
    args: Sequence[Any],
    target: Target | str,
    target_host: Target | str | None = None,
    template_key: str | None = None,
) -> Task:
    """Make the task of tuning a template for certain arguments.

    Args:
        task_name: the template's name, or the template itself.
        args: its arguments.
        target: the target to build for.
        target_host: the target of a GPU's host code.
        template_key: accepted as in TVM, with no effect.
    """
    if callable(task_name):
        task_name = getattr(task_name, "task_name", None) or vars(template(task_name))["task_name"]
    if not isinstance(task_name, str) or task_name not in _templates:
        fix = suggest(task_name, _templates) if _templates else "decorate its function with @autotvm.template(name)"
        raise ArgumentError(f"there is no template {task_name!r}", fix=fix, kind="unknown-name")
    if not isinstance(args, list | tuple):
        raise ArgumentError(
            f"args must be a tuple of the template's arguments, not {args!r}", fix="write a single argument as (n,)"
        )
    return Task(task_name, args, Target(target, target_host))


class Task(Tunable):
    """A template with its arguments and its target, which TVM's tuners and `tex.tune.search` take."""

    def __init__(self, name: str, args: Sequence[Any], target: Target) -> None:
        self.name, self.args, self.target, self.func = name, serialize_args(args), target, _templates[name]
        self.kwargs: dict[str, Any] = {}
        self.target_host, self._given, self.workload = target.host, args, args_to_workload(args, name)
        self.program, self.device = workload_key(self.workload), ""  # that which it was last tuned on
        self.ref_input: Sequence[Any] = ()
        self.config_space = ConfigSpace()
        schedule, tensors = self._run(self.config_space)
        self.graph = program_key(x for op in schedule.outputs for x in op.outputs)
        self.flop = self.config_space.flop or count_operations(Sample.of(schedule, tensors, {}, {}).results, {})

    starts_untuned = False  # whether even a tuner with an order of its own measures the fallback first
    structure: Structure | None = None  # which a kernel of a model has
    operations = property(lambda self: self.flop)

    def _run(self, config: ConfigSpace) -> tuple[Schedule, list[Any]]:
        with ApplyConfig(config), self.target:
            made = self.func(*deserialize_args(self._given))
        if not isinstance(made, list | tuple) or len(made) != 2 or not isinstance(made[0], Schedule):
            raise ArgumentError(f"the template {self.name} returned {made!r}", fix="return s, [A, B, C]")
        return made[0], made[1]

    def instantiate(self, config: ConfigSpace) -> tuple[Schedule, list[Any]]:
        """Run the template, and return its schedule and its arguments.

        Args:
            config: the config that it gets.
        """
        config.errors.clear()
        made = self._run(config)
        if config.errors:
            raise InstantiationError(
                "; ".join(map(str, config.errors)),
                fix="try another config, or leave this one out of the template's space",
            )
        return made

    @cached_property
    def _untuned(self) -> dict[str, Knob]:
        """The template's own fallback, as far as that lies in the space."""
        guess, knobs = FallbackConfigEntity(), {}
        with suppress(Exception):
            self._run(guess)
        for name, space in self.config_space.space_map.items():
            options = list({repr(x.plain): x.plain for x in space.entities}.values())
            value = guess[name].plain if name in guess else None
            value = [-1, *value[1:]] if value and space[0].kind == "sp" and value not in options else value
            knobs[name] = Knob(value if value in options else options[0], options)
        return knobs

    def knobs(self, config: Config, machine: Machine | None = None) -> dict[str, Knob]:
        return {
            name: knob._replace(value=knob.options[knob.options.index(config[name])])
            if name in config and config[name] in knob.options
            else knob
            for name, knob in self._untuned.items()
        }

    def index_of(self, config: Config) -> int:
        return self.config_space.knob2point(
            [self._places[name][repr(x.value)] for name, x in self.knobs(config).items()]
        )

    def entity_of(self, config: Config) -> ConfigEntity:
        return self.config_space.get(self.index_of(config))

    @cached_property
    def _places(self) -> dict[str, dict[str, int]]:
        """The place of each value among its knob's entities, where one may stand twice."""
        spaces = self.config_space.space_map
        return {name: {repr(x[n].plain): n for n in reversed(range(len(x)))} for name, x in spaces.items()}

    def allows(self, config: Config) -> bool:
        return self.config_space.is_index_valid(self.index_of(config))

    def candidate(self, config: Config, machine: Machine | None = None) -> Candidate:
        schedule, args = self.instantiate(self.entity_of(config))
        given = zip(args, self.ref_input, strict=False)
        arrays = {x: array for x, array in given if isinstance(getattr(x, "op", None), PlaceholderOp)}
        return Candidate(self.knobs(config), schedule, Sample.of(schedule, args, {}, arrays), self.target)

    def notes(self, config: Config) -> dict[str, Any]:
        kinds = {name: space[0].kind for name, space in self.config_space.space_map.items()}
        return {"workload": self.workload, "kinds": kinds, "index": self.index_of(config), "graph": self.graph}

    def __repr__(self) -> str:
        return f"Task(func_name={self.name}, args={self.args}, kwargs={self.kwargs}, workload={self.workload})"

"""From statements to tensors: each is checked, and becomes a stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tex.errors import suggest
from tex.frontend.einstein import syntax as s
from tex.frontend.einstein.blend import BlendText, type_of, words_of
from tex.frontend.einstein.declarations import Declared, check_size
from tex.frontend.einstein.ranges import find_axes, infer_extents
from tex.frontend.einstein.reductions import folded, reduced
from tex.frontend.einstein.scatter import scatter
from tex.frontend.einstein.terms import Terms
from tex.schedule.analysis.reads import find_stray_reads
from tex.te.tensor import ComputeOp, Tensor, read_tensor
from tex.tir.api.intrinsics import choose
from tex.tir.axis import AxisKind, IterVar, Range, new_axis
from tex.tir.expr import ZERO, Expr, convert


def declare_stages(statements: Sequence[s.Statement], inputs: Mapping[str, Declared], blend: BlendText) -> list[Tensor]:
    """Declare a tensor for each statement."""
    tensors, stages = dict(inputs), []
    defined = {statement.target.tensor for statement in statements}
    for statement in statements:
        _check_names(statement, tensors, defined, blend)
        if statement.scatters:
            _check_scatter(statement, inputs, is_last=statement is statements[-1])
        else:
            _check_definition(statement, tensors, blend)
        with statement.target.at.blamed():
            tensors[statement.target.tensor] = stage = _stage(statement, tensors, blend)
        stages.append(stage.tensor)
    return stages


def _stage(statement: s.Statement, tensors: Mapping[str, Declared], blend: BlendText) -> Declared:
    name, extents = statement.target.tensor, infer_extents(statement, tensors)
    check_size([*extents.values()], f"the statement of {name}")
    left = [*extents] if statement.scatters else [x.name for x in statement.target.indices if isinstance(x, s.Axis)]
    axes = {x: _axis(x, size, AxisKind.SPATIAL if x in left else AxisKind.REDUCE) for x, size in extents.items()}
    terms = Terms(statement, tensors, axes, blend)
    _check_reads(statement, [*axes.values()], terms)
    if statement.scatters:
        target = tensors[name]
        return target._replace(tensor=scatter(statement, target.tensor, [*axes.values()], terms, blend.attrs))

    shape = tuple(extents[x] for x in left) or (1,)
    spatial = [axes[x] for x in left] or [_axis("ax0", 1)]
    others, value = [axis for x, axis in axes.items() if x not in left], terms.operand(statement.value)
    parts: Sequence[Expr] = words_of(value)
    if others and statement.fold is None:
        parts = [reduced(statement.sign, terms.number(statement.value), others)]
    elif others and statement.fold is not None:
        parts = folded(statement.fold, value, others, terms)
        if len(parts) > 1:  # which are tensors of their own
            fold, spatial = ComputeOp(f"{name}.fold", spatial, parts, attrs=blend.attrs), [*map(_twin, spatial)]
            parts = [part(*spatial) for part in fold.outputs[: len(words_of(value))]]
    if len(parts) > 1:
        spatial.append(word := _axis("word", len(parts)))
        parts = [choose(word.var, parts)]
    return Declared(ComputeOp(name, spatial, parts, attrs=blend.attrs).output(0), type_of(value), shape)


def _axis(name: str, extent: int, kind: AxisKind = AxisKind.SPATIAL) -> IterVar:
    return new_axis(name, Range(ZERO, convert(extent)), kind)


def _twin(axis: IterVar) -> IterVar:
    return new_axis(axis.name, axis.dom, axis.kind)


# Checks


def _check_names(statement: s.Statement, tensors: Mapping[str, Declared], defined: set[str], blend: BlendText) -> None:
    """Check that each tensor exists by now with an index for each dimension, and that no macro has its name."""
    for name, term in statement.tensor_uses:
        at = term.at._replace(end=term.at.start + len(name))
        if name not in tensors and name in defined and term is not statement.target:
            raise at.error(f"{at} is read before it is computed", f"move this after the statement of {at}")
        if name not in tensors:
            fix = "add it to the inputs" + (f", or else: {suggest(at, [*tensors][:50])}" if tensors else "")
            raise at.error(f"unknown tensor {at}", fix)
        if isinstance(term, s.Element) and max(len(term.indices), 1) != len(shape := tensors[name].shape):
            what = f"{at} has {len(shape)} dimension(s), but it is given {len(term.indices)} index(es)"
            raise term.at.error(what, "give one index for each dimension", f"its shape is {list(shape)}")
    names = [(statement.target.tensor, statement.target), *statement.tensor_uses, *find_axes(statement).items()]
    for name, term in names:
        if name in blend.macros:
            what = f"{name} is also a macro, which would replace it in the kernel"
            raise term.at.error(what, "rename one of the two")


def _check_scatter(statement: s.Statement, inputs: Mapping[str, Declared], is_last: bool) -> None:
    at, name = statement.target.at, statement.target.tensor
    if name not in inputs:
        raise at.error(f"a scatter updates an input, and {name} is computed", "compute it in a program of its own")
    if not is_last:
        raise at.error(f"the scatter into {name} is not the last statement", "move what follows to another program")


def _check_definition(statement: s.Statement, tensors: Mapping[str, Declared], blend: BlendText) -> None:
    target, left = statement.target, set[str]()
    for index in target.indices:
        if not isinstance(index, s.Axis):
            what = f"only an axis can index the left side, not `{index.at}`"
            raise index.at.error(what, "name an axis here and calculate on the right; or scatter, with =. or +=.")
        if index.name in left:
            fix = f"use a new axis, and compare the two on the right: a.when({index.name} == New, 0)"
            raise index.at.error(f"the axis {index.name} stands twice on the left", fix)
        left.add(index.name)
    if target.tensor in tensors:
        fix = "give this result a new name; or, to update an input, scatter with =."
        raise target.at.error(f"{target.tensor} is defined twice", fix)
    if (fold := statement.fold) is not None and not blend.may_define(fold.function.value):
        fix = "use +=! *=! >=! (max) <=! (min) &=! or |=!; or define the function in the text of blend="
        raise fold.at.error(f"unknown reduction {fold.function.at}", fix)
    for axis in find_axes(statement).values():
        if statement.sign == "=" and fold is None and axis.name not in left:
            fix = f"put {axis.name} on the left, or reduce over it, as with +=!"
            raise axis.at.error(f"the axis {axis.name} is not on the left, and = does not reduce", fix)


def _check_reads(statement: s.Statement, axes: Sequence[IterVar], terms: Terms) -> None:
    """Refuse a read outside its tensor. For that, all that a statement evaluates is one rule over all its axes."""
    operands = [*map(terms.operand, statement.terms)]
    body = [word for x in operands if not isinstance(x, int | float) for word in words_of(x)]
    if stray := next(iter(find_stray_reads(ComputeOp(statement.target.tensor, axes, body or [ZERO]))), None):
        read, error = stray
        element = terms.reads[read]
        what = f"`{element.at}` is outside {element.tensor}, whose shape is {read_tensor(read).shape}"
        fix = "shorten a range with where, or guard the element with .when(condition, other)"
        raise element.at.error(what, fix, error.why, "read-out-of-bounds")

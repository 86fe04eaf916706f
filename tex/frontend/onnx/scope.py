"""Translating nodes in order. A function's body, and the branch that an If takes, are translated in its place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tex.errors import TexError, limited_depth
from tex.frontend.onnx.operators.signatures import call
from tex.frontend.onnx.protos import Proto, attribute_value, damaged, onnx, opsets_of, tensor_of, type_of
from tex.frontend.onnx.sizes import assumptions
from tex.frontend.onnx.support import DEFINED, TRANSLATORS, Functions, callee, check_supported
from tex.frontend.onnx.values import (
    converted,
    folded,
    is_known,
    known,
    require,
    settled,
    sizes_in,
    unsupported,
    widened,
)
from tex.te.tensor import Tensor

Operands = Sequence[Tensor | None]  # None is one that is left out


@dataclass
class Scope:
    """The values that the nodes of a graph or of a function can name, and the attributes that they can refer to."""

    functions: Functions
    opsets: Mapping[str, int]
    values: dict[str, Tensor | None]
    attributes: Mapping[str, Proto] = field(default_factory=dict)

    def run_graph(self, graph: Proto) -> list[Tensor]:
        if graph.sparse_initializer:
            raise unsupported("the model has sparse initializers", fix="store them as dense tensors")
        weights = {x.name: tensor_of(x) for x in graph.initializer if x.name not in self.values}
        with limited_depth():
            return replace(self, values={**self.values, **weights}).run(graph.node, [x.name for x in graph.output])

    def run(self, nodes: Iterable[Proto], outputs: Sequence[str]) -> list[Tensor]:
        for node in nodes:
            with _naming(node):
                if strays := [name for name in node.input if name and name not in self.values]:
                    raise damaged(f"nothing before it gives {strays[0]!r}")
                results = self._translate(self._resolved(node), [self.values.get(name) for name in node.input])
                if any(node.output[len(results) :]):
                    raise unsupported(f"tex gives only {len(results)} of its {len(node.output)} outputs")
                self.values |= {name: settled(x) for name, x in zip(node.output, results, strict=False) if name}
        if strays := [name for name in outputs if self.values.get(name) is None]:
            raise damaged(f"nothing gives the output {strays[0]!r}")
        return [x for name in outputs if (x := self.values[name]) is not None]

    def _resolved(self, node: Proto) -> Proto:
        """Copy a node with the caller's attributes in the place of its references to them."""
        if not any(x.ref_attr_name for x in node.attribute):
            return node
        copy = type(node)()
        copy.CopyFrom(node)
        del copy.attribute[:]
        for attribute in node.attribute:
            if given := self.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                copy.attribute.append(given)
                copy.attribute[-1].name = attribute.name
        return copy

    def _translate(self, node: Proto, operands: Operands) -> list[Tensor]:
        if function := self.functions.get(callee(node)):
            return self._inline(function, {x.name: x for x in function.attribute_proto}, node, operands)
        opset = self.opsets.get("", 0)
        schema = _checked_schema(node, opset, operands)
        attributes = {x.name: attribute_value(x) for x in node.attribute}
        if node.op_type == "If":
            (condition,) = filter(None, operands)
            (is_true,) = sizes_in(condition, "condition")
            return self.run_graph(attributes["then_branch" if is_true else "else_branch"])
        if node.op_type in DEFINED:
            results = self._by_definition(schema, opset, node, operands)
        else:
            results = call(TRANSLATORS[node.op_type], operands, attributes, opset=opset, outputs=len(node.output))
        results = _in_declared_types(schema, operands, results)
        if node.op_type == "DequantizeLinear":  # whose readers may want the integers
            return results
        return list(map(folded, results)) if all(x is None or is_known(x) for x in operands) else results

    def _by_definition(self, schema: Proto, opset: int, node: Proto, operands: Operands) -> list[Tensor]:
        """Translate a node as the function that the standard defines it as. Halves are rounded once, at the end."""
        wide = [widened(x) for x in operands]
        body = _definition(schema, opset, node, wide)
        check_supported(body.node, {})
        defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
        return self._inline(body, defaults, node, wide)

    def _inline(self, function: Proto, defaults: Mapping[str, Proto], node: Proto, operands: Operands) -> list[Tensor]:
        require(len(operands) <= len(function.input), f"it takes at most {len(function.input)} operands")
        values = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        attributes = {**defaults, **{x.name: x for x in node.attribute}}
        inner = Scope(self.functions, {**self.opsets, **opsets_of(function)}, values, attributes)
        wanted = [name for name, own in zip(function.output, node.output, strict=False) if own]
        results = iter(inner.run(function.node, wanted))
        return [next(results) if own else known(()) for _, own in zip(function.output, node.output, strict=False)]


def _checked_schema(node: Proto, opset: int, operands: Operands) -> Proto:
    """Find an operator's schema, and check that the node has the operands and the attributes that it asks for."""
    if not 0 < opset < 2**31 or not onnx().defs.has(node.op_type, opset):
        raise damaged(f"opset {opset} has no such operator in onnx {onnx().__version__}")
    schema = onnx().defs.get_schema(node.op_type, opset)
    if not schema.min_input <= len(operands) <= schema.max_input or None in operands[: schema.min_input]:
        raise damaged(f"its operands are {', '.join(x.name for x in schema.inputs)}, not {list(node.input)}")
    types = {x.name: x.type for x in node.attribute}
    if strays := [name for name in types if name not in schema.attributes]:
        raise unsupported(f"it has no attribute {strays[0]!r} in opset {opset}")
    for name, declared in schema.attributes.items():
        if (name in types or declared.required) and types.get(name) != declared.type.value:
            raise damaged(f"its attribute {name!r} must be given as {declared.type.name}")
    return schema


def _in_declared_types(schema: Proto, operands: Operands, results: list[Tensor]) -> list[Tensor]:
    """Give each result the type of the first operand whose constraint it shares, whatever its steps were taken in."""
    given = [(own.type_str, x.dtype) for own, x in zip(schema.inputs, operands, strict=False) if x is not None]
    dtypes = dict(reversed(given))
    typed = [converted(x, dtypes.get(own.type_str, x.dtype)) for own, x in zip(schema.outputs, results, strict=False)]
    return typed + results[len(typed) :]


def _definition(schema: Proto, opset: int, node: Proto, operands: Operands) -> Proto:
    """The function that the standard defines an operator as. It may depend on the node and on its operands' types."""
    types = [type_of(x).SerializeToString() for x in operands]
    try:
        if schema.has_context_dependent_function:
            body = schema.get_context_dependent_function_with_opset_version(opset, node.SerializeToString(), types)
        else:
            body = schema.get_function_with_opset_version(opset)
    except RuntimeError as error:
        raise damaged(error) from None
    function = onnx().FunctionProto.FromString(body)
    if not function.node:
        raise unsupported("the standard gives no definition for these operands and attributes")
    return function


@contextmanager
def _naming(node: Proto) -> Iterator[None]:
    """Say which node an error is about."""
    title = f"named {node.name!r}" if node.name else f"that gives {next(iter(node.output), '')!r}"
    where = f"in the {node.op_type} {title}"
    outer, assumptions().where = assumptions().where, where
    try:
        yield
        assumptions().where = outer
    except TexError as error:
        raise TexError(f"{where}: {error.what}", why=error.why, fix=error.fix, kind=error.kind) from None
    except (ValueError, IndexError, ArithmeticError, MemoryError) as error:  # NumPy's, and those of unequal lists
        what = f"{where}: its operands and attributes do not fit together"
        raise TexError(
            what,
            why=str(error),
            fix="check shapes=, and test the model with onnx.checker.check_model",
            kind="bad-shape",
        ) from error

"""A model's program as JSON. Format 2 has the layout of TVM's graphs, which scripts read.

A *node* is an input, a parameter or a step. An *entry* is one of a node's arrays, and `attrs` has a list for each of
their properties. What TVM has no place for is under "tex".
"""

from __future__ import annotations

import json
from itertools import accumulate, chain, count, pairwise
from typing import Any

from tex.dtype import as_dtype
from tex.errors import ArgumentError, TexError
from tex.runtime.deploy.extents import as_data, from_data
from tex.runtime.deploy.program import KernelCall, ModelProgram, SizeRequirement, Value

FORMAT = 2


def as_json(program: ModelProgram) -> str:
    given, results = [*program.inputs, *program.params], program.results
    rows = [*([n] for n in given), *results]
    entries = {n: [node, place, 0] for node, row in enumerate(rows) for place, n in enumerate(row)}
    nodes: list[dict[str, Any]] = [{"op": "null", "name": program.values[n].name, "inputs": []} for n in given]
    for step, own in zip(program.steps, results, strict=True):
        read = [entries[n] for n in step.args if n not in own]
        attrs = {"func_name": step.function, "num_inputs": str(len(read)), "num_outputs": str(len(own))}
        sizes = {"sizes": step.sizes} if step.sizes else {}
        nodes.append({"op": "tvm_op", "name": step.name, "attrs": attrs, "inputs": read, **sizes})
    values = [program.values[n] for n in entries]
    unshared = count(max((x.storage + 1 for x in values if x.storage is not None), default=0))
    graph = {
        "tex_graph": FORMAT,
        "nodes": nodes,
        "arg_nodes": list(range(len(given))),
        "heads": [entries[n] for n in program.outputs],
        "node_row_ptr": list(accumulate(map(len, rows), initial=0)),
        "attrs": {
            "shape": ["list_shape", [[*map(as_data, x.shape)] for x in values]],
            "dltype": ["list_str", [x.dtype for x in values]],
            "storage_id": ["list_int", [next(unshared) if x.storage is None else x.storage for x in values]],
        },
        "tex": {
            "name": program.name,
            "device": program.device,
            "num_inputs": len(program.inputs),
            "output_names": [program.values[n].name for n in program.outputs],
            "folded": program.folded,
            "requirements": [[as_data(condition), *words] for condition, *words in program.requirements],
        },
    }
    return json.dumps(graph)


def from_json(text: Any) -> ModelProgram:
    try:
        graph = json.loads(text)
        if (version := graph.pop("tex_graph")) > FORMAT:
            raise ValueError(f"it has format {version}, from a later version of tex")
        program = _from_format_1(graph) if version == 1 else _from_format_2(graph)
        _check(program)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, TexError) as error:
        fix = "give the graph that relay.build returned; TVM's own graphs belong to its own libraries"
        raise ArgumentError(
            "this is not the graph of a model of tex's", why=repr(error), fix=fix, kind="bad-file"
        ) from None
    return program


def _from_format_1(fields: dict[str, Any]) -> ModelProgram:
    values = [Value(str(name), (*map(int, shape),), as_dtype(dtype), n) for name, shape, dtype, n in fields["values"]]
    steps = [KernelCall(function, (*args,), (), function) for function, args in fields["steps"]]
    fields.update(values=values, steps=steps)
    return ModelProgram(**fields)


def _from_format_2(graph: dict[str, Any]) -> ModelProgram:
    own, starts = graph["tex"], graph["node_row_ptr"]
    shapes, dtypes, storages = (graph["attrs"][name][1] for name in ("shape", "dltype", "storage_id"))

    def numbers(entries: list[list[int]]) -> list[int]:
        return [starts[node] + place for node, place, _ in entries]

    given, outputs = [starts[node] for node in graph["arg_nodes"]], numbers(graph["heads"])
    inputs, params = given[: own["num_inputs"]], given[own["num_inputs"] :]
    sizes, kept = {x for n in inputs for x in shapes[n] if isinstance(x, str)}, {*given, *outputs}
    names, values, steps = dict(zip(outputs, own["output_names"], strict=True)), list[Value](), []
    for node, (start, end) in zip(graph["nodes"], pairwise(starts), strict=True):
        for n in range(start, end):
            shape, storage = tuple(from_data(x, sizes) for x in shapes[n]), None if n in kept else int(storages[n])
            values.append(Value(str(names.get(n, node["name"])), shape, as_dtype(dtypes[n]), storage))
        if node["op"] != "null":
            args = (*numbers(node["inputs"]), *range(start, end))
            steps.append(KernelCall(node["attrs"]["func_name"], args, (*node.get("sizes", ()),), str(node["name"])))
    needs = tuple(
        SizeRequirement(from_data(x, sizes), str(text), str(why)) for x, text, why in own.get("requirements", ())
    )
    return ModelProgram(own["name"], own["device"], values, inputs, params, outputs, steps, own["folded"], needs)


def _check(program: ModelProgram) -> None:
    """Raise a ValueError unless each array and each size that the program mentions will be there."""
    kept, sizes = {*program.inputs, *program.params, *program.outputs}, set(program.sizes)
    for n in chain(kept, *(step.args for step in program.steps)):
        if type(n) is not int or n < 0 or (program.values[n].storage is None) != (n in kept):
            raise ValueError(f"its array {n!r} has no memory")
    if not isinstance(program.folded, dict):
        raise ValueError("its folded constants are not listed by name")
    if not all(sizes.issuperset(step.sizes) for step in program.steps):
        raise ValueError("a step takes a size that no input has")
    if not all(program.values[n].is_static for n in program.params):
        raise ValueError("the shape of a parameter varies")

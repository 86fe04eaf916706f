"""Generated code in the disk cache, so that a program that was built before is not scheduled and lowered again."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tex import cpuinfo
from tex.runtime.cache import cached
from tex.runtime.export import generated_code
from tex.runtime.function import EntryPoint, Function
from tex.runtime.host_code import HostCode, Prototype, Variant
from tex.runtime.module import Module
from tex.target.target import Target
from tex.te.identity import program_text
from tex.tir.rules import users_rules
from tex.tir.transform import PassContext


def remembered(args: Sequence[object], target: Target, choices: object, build: Callable[[], Module]) -> Module:
    """What `build` gives, which must depend on nothing but the program, the target and the text of `choices`."""
    is_customized = PassContext.current().config or users_rules() or target.kind.passes or target.kind.build
    if is_customized or target.libs or target.kind.device != "cpu" or (program := program_text(args)) is None:
        return build()
    built = cache(build)
    key = program, str(target), repr(choices), cpuinfo.fingerprint(), _compiler_version()
    entry = cached(key, ".json", lambda path: path.write_text(json.dumps(_description(built().entry_func))))
    if built.cache_info().currsize or (found := json.loads(entry.read_text())) is None:
        return built()

    def regenerate(instruction_set: str) -> Variant:
        original = generated_code(built().entry_func).regenerate
        assert original is not None
        return original(instruction_set)

    code = {name: _frozen(value) for name, value in found["code"].items()}
    code |= {"prototype": Prototype(*code["prototype"]), "regenerate": regenerate}
    function = Function(EntryPoint(*_frozen(found["entry"])), HostCode(**code), None)
    function.declared = tuple(args)
    return Module([function])


def _description(function: Function) -> dict[str, Any] | None:
    """None for code that tests its reads, as its messages quote lines that may have moved."""
    if function.entry.checked_reads:
        return None
    return {"entry": function.entry, "code": vars(generated_code(function)) | {"regenerate": None}}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@cache
def _compiler_version() -> str:
    """It changes with any source file of tex."""
    files = sorted(x for x in Path(__file__).parents[1].rglob("*") if x.suffix in (".py", ".h"))
    return repr([(x.name, (status := x.stat()).st_size, status.st_mtime_ns) for x in files])

"""Every name in the tables of docs/compatibility.md is what the page says it is."""

import re
from functools import cache, reduce

import pytest

import tex
from tests.support import ROOT
from tex import te, tir
from tex.base.lazy_imports import fetch
from tex.compat.absent import ADVICE, Absent
from tex.compat.modules import FunctionAndModule
from tex.compat.names import SPELLINGS
from tex.relay.expr import OPERATORS

PAGE = (ROOT / "docs" / "compatibility.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE))


def rows(section, header):
    """The cells of the section's tables that have this header."""
    tables = re.findall(rf"^\| {re.escape(header)} \|\n.*\n((?:\|.*\n)+)", SECTIONS[section], re.MULTILINE)
    assert tables
    return [tuple(line.strip("| ").split(" | ")) for table in tables for line in table.splitlines()]


def words(cell):
    return " ".join(re.findall(r"`(.*?)`", cell)).split()


def look_up(path, start=tex):
    return start if path == "tvm" else reduce(getattr, path.split("."), start)


@cache
def samples():
    A = te.placeholder((4,))
    B = te.compute((4,), lambda i: A[i] + 1)
    s = te.create_schedule(B.op)
    return {
        "a tensor": B,
        "an operation": B.op,
        "an axis": B.op.axis[0],
        "an expression": B.op.body[0],
        "a schedule": s,
        "a stage": s[B],
        "a function": tex.lower(s, [A, B])["main"],
        "a buffer": tir.decl_buffer((4,)),
        "a target": tex.target.cuda(),
        "a device": tex.cuda(),
        "an array": tex.nd.empty((4,)),
        "a module": tex.build(s, [A, B]),
    }


def places(cell):
    return [look_up(path) for path in words(cell)] or [samples()[cell]]


@pytest.mark.parametrize("section", ["The same", "Relay"])
def test_the_names_that_are_the_same_exist(section):
    for where, names in rows(section, "In | Names"):
        for place in places(where):
            for name in words(names):
                assert not isinstance(look_up(name, place), Absent), name


def test_every_operator_of_relay_is_listed():
    listed = {f"{words(where)[0]}.{x}" for where, names in rows("Relay", "In | Names") for x in words(names)}
    assert {f"relay.{name}" for name in OPERATORS} <= listed


def test_a_name_that_moved_is_the_same_object_in_both_places():
    for old, names, new in rows("Old spellings", "Old place | Names | Now in"):
        for place in places(old):
            for name in words(names):
                assert getattr(place, name) is getattr(*places(new), name), name


def test_both_names_of_what_was_renamed_are_one_object():
    for old, new in rows("Old spellings", "Old | New"):
        for a, b in zip(words(old), words(new), strict=True):
            assert look_up(a) is look_up(b), a


def test_what_changed_its_form_exists():
    for names, _ in rows("Old spellings", "Old | Its form"):
        for name in words(names):
            assert not isinstance(look_up(name), Absent), name


def test_what_is_absent_raises_when_it_is_used():
    for where, names in rows("Absent", "In | Names"):
        for place in places(where):
            for name in words(names):
                absent = look_up(name, place)
                with pytest.raises(tex.TexError, match=rf"tex does not have \S*{name}\n(.*\n)  fix: \w") as caught:
                    absent()
                assert caught.value.kind == "not-supported"


def test_the_tables_in_the_code_have_no_stale_entry():
    for package, spellings in SPELLINGS.items():
        for name, path in spellings.items():
            found = look_up(f"{package}.{name}".removeprefix("tex."))
            assert fetch(path) is (found.__wrapped__ if isinstance(found, FunctionAndModule) else found), (
                package,
                name,
            )
    for path in ADVICE:
        assert isinstance(look_up(path.removeprefix("tex.")), Absent), path

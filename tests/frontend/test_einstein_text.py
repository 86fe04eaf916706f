"""How einstein text is read: the wrapper form, pasted text, hostile sizes, and each refusal's message."""

import pickle
import re

import pytest

import tex
from tex.frontend.einstein.wrapper import parse_wrapper
from tex.te.fingerprint import identity

INPUTS = {"grid": "float32[3, 5]", "row": "float32[4]", "n": "int32[4]"}


def refusal(*args, **options):
    with pytest.raises(tex.TexError) as caught:
        tex.einstein(*args, **options)
    assert caught.value.fix
    return caught.value


def underlined(error):
    _, line, carets = error.what.split("\n")
    return line[carets.index("^") : len(carets)]


def same(a, b):
    return identity(a.inputs, a.outputs) == identity(b.inputs, b.outputs)


def check_refusal(marked, words, *args, **options):
    """The carets stand under what is between « and »."""
    error = refusal(re.sub("[«»]", "", marked), *args, **options)
    assert underlined(error) == re.search("«(.*)»", marked)[1]
    assert words in str(error)


MISTAKES = {
    "out[I] = row«[»I + 1.0": "'[' is never closed",
    "out[I] = (row[I]«]»": "expected ')'",
    "out[I] = row[I] «^» 2": "`pow`",
    "out[I] = row[I].call(«`»exp)": "end the string",
    "a[I] = row[I] «out»[I] = a[I]": "; between statements",
    "out[I] = row[I] + «*» 2": "expected a value",
    "«out» = row[0]": "a tensor and its axes",
    "«Out»[I] = row[I]": "lower-case",
    "out[I] = «row» + 1": "row has no indices",
    "out[I] «==» row[I]": "expected a sign",
    "out[I] «=»! row[I]": "names no reduction",
    "row[I] «*=.» 2": "not a scatter",
    "out[I] = «exp»(row[I])": "a.call(`exp`)",
    "out[I] = row[I].«wen»(I, 0)": "did you mean 'when'",
    "out[I] = row[I].«when(I)»": "a.when([conditions], b)",
    "out[I] = row[I] where «i» in 4": "expected an axis",
    "out[I] = row[I] + «`exp`»": "is not a value",
    "out[I] = row[I] + «ghost»[I]": "unknown tensor ghost",
    "out[I] = const(1, «roe».dtype()) + row[I]": "did you mean 'row'",
    "out[I] = row[I].call(«`frobnicate`»)": "unknown function `frobnicate`",
    "out[I] = «row[I].call(`max`)»": "max takes 2 or more",
    "out[I] = row[I].cast(«`float33`»)": "unknown dtype 'float33'",
    "out[I] = row[I].call(`abs`, dtype=«`pair@64`»)": "blend=",
    "out[I] = row[I].when(I, 0, merge_op=«`some`»)": "unknown merge_op",
    "out[] «max»=! row[I]": "unknown reduction max",
    "out[I] = «grid[I]»": "grid has 2 dimension(s), but it is given 1",
    "out[I] = row[I] * «row.val(1)»": "no such dimension",
    "out[I] = row[«I * 0.5»] where I in 4": "an index must be an integer",
    "out[I] = row[I].when(«row[I]», 0)": "a condition must be an integer",
    "out[I] = «row[I].when(I, n[I])»": "is float32, and the other is int32",
    "out[I] = «n[I].when(I, 0.5)»": "cannot hold",
    "out[I] = «n[I] + 5000000000»": "does not fit int32",
    "out[I] = const(«n[I]»)": "const needs a number",
    "out[I] = «row[I] // 2»": "// needs integers",
    "out[I] = «row[I] << 2»": "<< needs integers",
    "out[I] = «row[I] ** 2»": "only bare literals",
    "out[I] = row[I] + «1 / 0»": "divides by zero",
    "out[I] = row[I] + «(-8) ** 0.5»": "not a real number",
    "out[I] = row[I] + 9 ** «9 ** 9 ** 9»": "too large",
    "out[I] = row[I] + («1 << 99999999999»)": "too large",
    "out[I, «Wide»] = row[I]": "Wide has no range",
    "out[«I»] = row[2 * I]": "I has no range",
    "out[I] = row[I] where I in «0»": "the extent of I is 0",
    "out[I] = row[I] where I in «2.5»": "whole number",
    "out[I] = row[I] where I in 2, «I» in 3": "a range twice",
    "out[I] +=! row[I] where «Idle» in 3": "Idle is used nowhere",
    "out[I] +=! grid[I, Mid] * row[«Mid»]": "5 in `grid[I, Mid]`, and 4 in `row[Mid]`",
    "out[I] = grid[I, «Left»]": "Left is not on the left",
    "a[I] = row[I]; «a[I]» = n[I]": "a is defined twice",
    "«row[I]» = n[I]": "row is defined twice",
    "a[I] = «b»[I]; b[I] = row[I]": "b is read before it is computed",
    "out[I, «I»] = row[I]": "twice on the left",
    "out[«I + 1»] = row[I]": "only an axis",
    "«row[n[I]]» =. 1; out[I] = row[I]": "not the last statement",
    "a[I] = row[I]; «a[n[I]]» +=. 1": "updates an input",
    "out[I] = row[I].when(«1 <= I < 3», 0.0)": "chains comparisons",
    "out[I] = row[I].when(I > 0 «and» I < 3, 0.0)": "(a) & (b)",
    "out[I] = (n[I] «or» I)": "(a) | (b)",
    "out[I] = row[I] «if» I else 0": "a.when(condition, b)",
    "out[I] = row[I] + «row[I + 1]»": "index 0 is 4 when I = 3",
    "unused[I] = «row[I - 1]».when(I >= 0, 0) + n[I]; out[] = 1": "outside row",
    "«row[I + 1]» =. n[I]": "outside row",
    "out[I] = row[«_id»]": "internal to Antares",
    "out[I] = row[I].«alter»(`x`)": "internal to Antares",
    **{f"row[I] «{form}» n[I]": "internal to Antares" for form in (":=", "_=", "(=.", ")=.")},
}
OPAQUE_MISTAKES = {
    "out[I] = «p[I]» + 1": "pair@64, which is opaque",
    "out[I] = row[I].cast(«`pair@64`»)": "nothing converts",
    "out[I] = p[I].call(`f`, dtype=«`pair@48`»)": "multiple of 32",
    "out[I] = «p[I].call(`f g`)»": "not the name of a C function",
    "out[] f(«1»)=! p[I]": "cannot start",
    "out[] f(«row[I]»)=! row[I]": "cannot use I",
    "p[I] +=. «p[I]»": "only stored",
}
CALL = 'einstein_v2("out[I] = I where I in 2", {})'
WRAPPER_MISTAKES = {
    f"- «import os»; {CALL}": "only assignments",
    f"- a = «().__class__»; {CALL}": "not executed",
    f"- a = «2 ** 3»; {CALL}": "not executed",
    f"- a = «[x for x in (1, 2)]»; {CALL}": "not executed",
    f"- width = 1; a = «widht»; {CALL}": "did you mean 'width'",
    f"- a = [1]; «a[0]» = 2; {CALL}": "cannot assign",
    f"- «a, b» = 1, 2, 3; {CALL}": "cannot unpack",
    f'- é = "é"; a = «é + 1»; {CALL}': "has no value",
    f'- a = «"x" * 10000000000»; {CALL}': "too large",
    f'- a = «"%999999999d" % 1»; {CALL}': "too wide",
    f'- a = «"%*d" % (999999999, 1)»; {CALL}': "too wide",
    "- «a = 1»": "must end in a call",
    '- einstein_v2«(»"out[] = 1"': "never closed",
    "- «einstein_v2(input_dict={})»": "no expression",
    '- einstein_v2("out[] = 1", «[]»)': "input_dict cannot be",
    '- einstein_v2("out[] = 1", «input_dic={}»)': "did you mean 'input_dict'",
    '- einstein_v2("out[] = 1", «exprss=""»)': "twice",
    '- «einstein_v2("out[] = 1", func_name="a b")»': "not a name in C",
    '- «einstein_v2("out[] = 1", defines={"A": "1\\n2"})»': "one line",
    '- einstein_v2("«out[]» = 1", defines={"out": 1})': "also a macro",
    '- einstein_v2("out[] = «x»[]", {})': "unknown tensor x",
}


@pytest.mark.parametrize("marked", MISTAKES)
def test_a_mistake_is_named_and_underlined(marked):
    check_refusal(marked, MISTAKES[marked], INPUTS)


@pytest.mark.parametrize("marked", OPAQUE_MISTAKES)
def test_a_mistake_with_blend_text_is_named_and_underlined(marked):
    check_refusal(marked, OPAQUE_MISTAKES[marked], INPUTS | {"p": "pair@64[4]"}, blend="// pair")


@pytest.mark.parametrize("marked", WRAPPER_MISTAKES)
def test_a_mistake_in_a_wrapper_is_named_and_underlined(marked):
    check_refusal(marked, WRAPPER_MISTAKES[marked])


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((" ;\n; ",), "expected a statement"),
        ((b"out[] = 1",), "must be text"),
        (("-",), "the wrapper is empty"),
        ((f"- {CALL}", INPUTS), "its own inputs"),
        (("out[] = 1", ["x"]), "must be a dict"),
        (("out[] = 1", {"X": "int8[1]"}), "in the input X, the name"),
        (("out[] = 1", {"x": "int8"}), "not a dtype and a shape"),
        (("out[] = 1", {"x": "int7[1]"}), "unknown dtype 'int7'"),
        (("out[] = 1", {"x": "int8[2, 0]"}), "in the input x, a size is 0"),
        (("out[] = 1", {"x": {"dtype": "int8", "shape": [2**30] * 2}}), "too large"),
        (("out[] = 1", INPUTS, ["row"]), "no statement defines the extra output row"),
        (("out[] = 1", INPUTS, (), 3), "blend must be text"),
    ],
)
def test_wrong_arguments_are_named(args, words):
    assert words in str(refusal(*args))


def test_only_the_statement_at_fault_is_quoted_and_on_one_line():
    error = refusal("a[I] = row[I];\r\n  b[I] =\r\n\ta[I] + ghost[I];\r\n  out[I] = b[I]", INPUTS)
    assert error.what.split("\n")[1:] == ["    b[I] = a[I] + ghost[I]", "                  ^^^^^"]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


# The wrapper form

WRAPPER = """- W, (L, T) = 3, (12, "float32"); O = L // W; \\
    einstein_v2(f"a[I] >=! x[I * {W:d} + K] where I in {O}, K in {W}; \\
                  out[I] = a[I].call('exp')", {"x": "%s[%d]" % (T, L)}, ["a"],
                func_name="pool", comments="## @: no", defines={"JOIN(a, b)": "a ## b"})  ## @: plan/c-cuda=a,b | fast
"""


def test_the_wrapper_form_is_never_executed(tmp_path):
    marker = tmp_path / "marker"
    assert "not executed" in refusal(f"- f = open({str(marker)!r}, 'w'); {CALL}").what
    assert not marker.exists()


def test_a_program_keeps_what_its_wrapper_said_and_can_be_made_again():
    program = tex.einstein(WRAPPER)
    again = tex.einstein(program.wrapper)
    for each in (program, again):
        assert (each.name, each.defines) == ("pool", {"JOIN(a, b)": "a ## b"})
        assert each.options == ["plan/c-cuda=a,b", "fast"]
    assert same(program, again)
    assert again.wrapper == program.wrapper
    assert not {"\n", "'"} & set(program.wrapper)


def test_a_wrapper_can_be_read_without_its_expression():
    assert parse_wrapper('- einstein_v2("nonsense", defines={"A": 1})').defines == {"A": "1"}


@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: f"\n\n  {text}\n\n",
        lambda text: text.replace("\n", "  \n"),
        lambda text: text.replace("\n", " "),
        lambda text: text.replace("; O", "\n\n  O"),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: re.sub("'(.*?)'", "‘\\1’", re.sub('"(.*?)"', "“\\1”", text, flags=re.DOTALL)),
        lambda text: "–" + text[1:],
    ],
    ids=["bom", "crlf", "cr", "blank-lines", "trailing", "unfolded", "indented", "nbsp", "curly", "dash"],
)
def test_text_is_read_as_people_save_and_paste_it(as_saved):
    assert tex.einstein(as_saved(WRAPPER)).wrapper == tex.einstein(WRAPPER).wrapper


# Sizes


@pytest.mark.thorough
def test_long_sums_and_long_programs_are_read():
    assert tex.einstein("out[I] = " + " + ".join(["row[I]"] * 3000), INPUTS).outputs[0].dtype == "float32"
    tests = ", ".join(f"I != {n}" for n in range(4, 3000))
    assert tex.einstein(f"out[I] = row[I].when([{tests}], 0) where I in 3000", INPUTS).outputs[0].shape == [3000]
    chain = "a0[I] = row[I]; " + "; ".join(f"a{n + 1}[I] = a{n}[I]" for n in range(1100))
    assert tex.einstein(chain, INPUTS).outputs[0].name == "a1100"


@pytest.mark.parametrize(
    "text",
    [
        "out[] = " + "(" * 5000 + "1" + ")" * 5000,
        "out[] = " + "-" * 5000 + "1",
        "out[] = " + "1 ** " * 5000 + "1",
        "out[] = " + "9" * 5000,
        "out[] = 1" + " " * 200_000 + "+ 1",
        "out[I] = row[" + "(I + 1) // 2 + (" * 90 + "I" + ")" * 90 + "] where I in 4",
        "- a = " + "[" * 5000 + "]" * 5000,
        "- a = " + "1 + " * 20_000 + "1",
        "- a = " + "-" * 20_000 + "1",
        "- a = [0]; " + "a = [a, a]; " * 60 + CALL,
        "- a = 99; " + "a = a * a; " * 60 + CALL,
        '- a = f"{1:{999999999}}"; ' + CALL,
        '- a = "%(a)s" * 9000 % {"a": "x" * 90000}; ' + CALL,
        "- a = '\0'",
    ],
    ids=lambda text: text[:16],
)
def test_what_is_too_large_is_refused_briefly(text):
    assert len(str(refusal(text, None if text.startswith("-") else INPUTS))) < 1500

"""What `maskd check` says beyond yes or no."""

import re

import pytest
from support import MODEL, PERSON, closed

import maskd_client as mc
from maskd.cli import models
from maskd.cli.main import main

SET = {"type": "array", "uniqueItems": True}
LOOSE = {"type": "object", "properties": {"a": {"type": "null"}, "b": {"type": "null"}}}
TYPES = """
import dataclasses, maskd_client
@dataclasses.dataclass
class Pet:
    name: str
class Plain: ...
@dataclasses.dataclass
class Picky(Pet):
    def __post_init__(self):
        raise ValueError("no such pet")
DIGIT = maskd_client.Regex("[0-9]")
"""


def places(report):
    return {(refusal["tool"], refusal["pointer"]) for refusal in report["refusals"]}


def test_every_refusal_is_listed_once_whatever_its_kind(check):
    faults = {
        "a/b": ({"type": "text"}, "type"),
        "set": (SET, "uniqueItems"),
        "echo": ({"type": "string", "pattern": r"(a)\1"}, "pattern"),
        "far": ({"$ref": "other.json"}, "$ref"),
        "none": ({"type": "null", "const": 1}, "const"),
        "negated": ({"not": {"pattern": "("}}, "not/pattern"),
    }
    schema = closed(bare="string", **{name: inner for name, (inner, _) in faults.items()})
    status, [report] = check({"s.json": schema}, "--json")
    pointers = [f"/properties/{n.replace('/', '~1')}/{k}" for n, (_, k) in faults.items()]
    assert sorted(r["pointer"] for r in report["refusals"]) == sorted(["/properties", *pointers])
    assert (status, report["error"]) == (1, report["refusals"][0])
    assert check({"s.json": schema})[1].count("s.json: refused: ") == 7
    assert len(check({"s.json": schema}, "--json", "--best-effort")[1][0]["refusals"]) == 5


def test_each_schema_of_a_request_or_a_tag_has_its_refusals_listed(check, monkeypatch):
    monkeypatch.setenv("MASKD_BEST_EFFORT", "false")
    schemas = {"a": closed(x=SET, y=SET), "b": PERSON, "c": closed(x={"minimum": "low"})}
    tools = [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()
    ]
    answer = {"type": "json_schema", "json_schema": {"name": "r", "schema": SET}}
    structures = [
        {"begin": f"<function={n}>", "schema": s, "end": "</function>"} for n, s in schemas.items()
    ]
    files = {
        "request.json": {"model": "m", "messages": [], "tools": tools, "response_format": answer},
        "tag.json": {
            "type": "structural_tag",
            "structures": structures,
            "triggers": ["<function="],
        },
    }
    request, tag = check(files, "--json")[1]
    expected = {("a", f"/properties/{key}/uniqueItems") for key in "xy"}
    assert places(tag) == expected | {("c", "/properties/x/minimum")}
    assert places(request) == places(tag) | {(None, "/uniqueItems")}


def test_what_best_effort_passes_over_in_a_tool_is_a_refusal_without_it(check):
    parameters = closed(x={"$ref": "#/missing"}, y={"type": "text"})
    files = {"t.json": [{"name": "f", "parameters": parameters}]}
    status, out = check(files)
    assert (status, out.count("refused: tool 'f'"), "best" in out) == (1, 2, False)
    status, out = check(files, "--best-effort")
    assert (status, out.count("  passed over: tool 'f'")) == (0, 2)


@pytest.mark.parametrize(
    ("content", "meant"),
    [
        (closed(a={"items": {"maxLenght": 3}}), "a/items/maxLenght: .* maxLength"),
        ({"tpye": "string"}, "did you mean type"),
        ({"anyOf": [{"min_items": 1}]}, "did you mean minItems"),
        ({"$ref": "#/parts/a", "parts": {"a": {"max": 1}}}, "did you mean maximum"),
        ({"type": "string", "format": "datetime"}, "did you mean 'date-time'"),
        (closed(name={}) | {"required": ["nmae"]}, "did you mean 'name'"),
        ({"type": "string", "nullable": True}, 'add "null"'),
        ([{"name": "f", "paramters": {}}], "tool 'f'.* 'parameters'"),
    ],
)
def test_a_misspelling_is_a_warning(check, content, meant):
    [report] = check({"s.json": content}, "--json")[1]
    [warning] = report["warnings"]
    assert re.search(meant, warning)


def test_names_values_and_annotations_are_no_misspellings(check):
    schema = closed(maxLenght={"enum": [{"tpye": 1}], "example": 1, "x-type": 1, "_format": 1})
    assert check({"s.json": schema}, "--json")[1][0]["warnings"] == []


def test_only_what_can_lose_data_is_a_warning_and_strict_makes_it_fail(check):
    empty = {"type": "object", "additionalProperties": False}
    harmless = {f"k{n}": LOOSE for n in range(9)} | {"free": {"properties": {}}}
    harmless |= {"untyped": {"properties": {"c": {}}}, "mixed": empty | {"allOf": [LOOSE]}}
    files = {
        "s.json": LOOSE | {"properties": harmless},
        "t.json": [{"name": "f", "parameters": empty}],
    }
    status, out = check(files, "--strict")
    assert (status, "warning" in out) == (0, False)

    lossy = {"labels": empty, "more": {"items": empty}, "shown": LOOSE | {"default": {"c": 1}}}
    files = {"s.json": LOOSE | {"properties": harmless | lossy}, "top.json": {"properties": {}}}
    status, (nested, top) = check(files, "--json")
    assert [re.search(r"#(\S*): .*({}|'c')", w).groups() for w in nested["warnings"]] == [
        ("/properties/labels", "{}"),
        ("/properties/more/items", "{}"),
        ("/properties/shown", "'c'"),
    ]
    assert "can only be {}" in top["warnings"][0]
    assert (status, check(files, "--strict")[0]) == (0, 1)
    assert check({"top.json": files["top.json"]}, "--strict", "--extra-properties")[0] == 0


def test_a_rejected_text_is_shown_with_the_flags_that_would_accept_it(check):
    files = {"s.json": LOOSE | {"required": ["a", "b"]}}
    assert check(files, '--text={"b":null ,"a":null}')[1].splitlines()[2:5] == [
        '    1 | {"b":null ,"a":null}',
        "          ^",
        "  it is accepted with --whitespace flexible --key-order any",
    ]
    assert "accepted with" not in check({"s.json": LOOSE}, '--text={"a": 1}')[1]


def test_python_types_by_name(check, tmp_path):
    (tmp_path / "pets.py").write_text(TYPES)
    names = ["pets:Pet", "pets.py:Pet", "pets:DIGIT", "pets:Plain", "pets:Cat", "cats:Cat"]
    reports = check({}, *names, "--json", '--text={"name": "Rex"}')[1]
    statuses = ["ok", "ok", "text_rejected", "refused", "unreadable", "unreadable"]
    assert [report["status"] for report in reports] == statuses
    status, out = check({}, "pets:Picky", '--text={"name": "Rex"}')
    assert (status, "fails at the end" in out, "no such pet" in out) == (1, True, True)


def test_the_id_is_the_one_that_an_engine_gets_and_the_log_shows(
    check, daemon, client, tokenizer, monkeypatch
):
    monkeypatch.setattr(models, "load_tokenizer", lambda _: tokenizer)
    shown = client.compile(mc.JsonSchema(LOOSE)).id[:12]
    assert f"grammar {shown}," in check({"s.json": LOOSE}, "--tokenizer", MODEL)[1]
    assert f'grammar="{shown}"' in daemon.log()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("g.gbnf", '# größe\r\nroot ::= "é" b\r\n', "b ::= missing"),
        ("g.LARK", '// größe\r\nstart: "é" b\r\n', 'b: "x" )'),
    ],
)
def test_a_grammar_file_from_windows_works_and_its_mistake_is_shown(
    check, encoding, name, good, bad
):
    rule = 'b ::= "x"' if "::=" in bad else 'b: "x"'
    assert check({name: (good + rule).encode(encoding)}, "--text=éx")[0] == 0
    files = {name: f"{good}{bad}\r\n".encode(encoding)}
    assert f"\n    3 | {bad}\n" in check(files)[1]
    assert check(files, "--json")[1][0]["error"]["line"] == 3


@pytest.mark.parametrize(
    ("name", "text", "line", "has_caret"),
    [
        ("g.lark", 'start: "line 1" a\n\na: %json {"type": "line 2"}\n', 3, False),
        ("g.gbnf", "root ::= Token(5) a\n\na ::= Token(5) )\n", 3, True),
        ("g.gbnf", "\nroot ::= " + "(" * 2000 + '"a"' + ")" * 2000, 2, False),
    ],
    ids=["in a schema", "read by xgrammar", "at a limit"],
)
def test_the_place_is_the_mistakes_whoever_finds_it(check, name, text, line, has_caret):
    error = check({name: text.encode()}, "--json")[1][0]["error"]
    assert (error["line"], error["excerpt"][-1].endswith("^")) == (line, has_caret)


def test_a_file_cannot_send_commands_to_the_terminal(check, capsys):
    out = check({"s.json": closed(**{"\x1b[2J[red]": SET})})[1]
    assert r"#/properties/\x1b[2J[red]/uniqueItems" in out
    assert main(["generate", "--model=m", "--schema=\x1b[2J", "Hi"]) == 1
    assert r"cannot read \x1b[2J" in capsys.readouterr().err

import json

import pytest
from support import MODEL, PERSON, PERSON_TEXT, closed

from maskd.cli.errors import CommandError
from maskd.cli.files import read_data

TAGS = closed(tags={"type": "array", "uniqueItems": True})
TOOL = {"name": "greet", "parameters": PERSON}
YAML = "# größe\ntype: object\nproperties:\n  on: {enum: ['no', 2024-01-01, 1e3, null]}\n"
YAML_DATA = {"type": "object", "properties": {"on": {"enum": ["no", "2024-01-01", 1000, None]}}}


def test_it_reports_each_kind_of_file(check):
    files = {
        "schema.json": PERSON,
        "schema.yaml": YAML,
        "format.json": {"type": "json_schema", "json_schema": {"schema": PERSON}},
        "request.json": {"messages": [], "response_format": {"type": "json_object"}},
        "tools.json": [TOOL],
        "tool.json": TOOL,
        "g.gbnf": 'root ::= "yes"',
        "g.lark": 'start: "yes" | "no"',
        "g.regex": "[a-z]+\n",
    }
    status, reports = check(files, "--json")
    assert (status, [report["file"] for report in reports]) == (0, list(files))
    assert [r["backend"] for r in reports] == ["llguidance"] * 9
    assert all(report["exact"] and report["compile_seconds"] > 0 for report in reports)
    assert [report["forced_share"] for report in reports[-3::2]] == [1, 0]


def test_the_exit_status_tells_refused_from_unreadable(check):
    status, out = check({"a.json": PERSON, "b.json": TAGS})
    assert status == 1
    assert "a.json: exact, llguidance" in out
    assert "b.json: refused: uniqueItems at #/properties/tags/uniqueItems" in out
    assert check({"b.json": TAGS, "c.json": "{"})[0] == 2
    impossible = {"type": "json_schema", "schema": False}
    assert check({"d.json": {"tools": [TOOL], "response_format": impossible}})[0] == 1


def test_options_reach_the_compile(check):
    status, out = check(
        {"b.json": TAGS}, "--best-effort", "--backend=xgrammar", '--text={"tags": [1, 1]}'
    )
    assert status == 1
    assert all(part in out for part in ("not exact, xgrammar", "checked at the end", "violates"))
    text = '--text={"name": "greet", "parameters": {"name":"A","age_in_years":1}}'
    flags = ["--tool-format=llama", "--whitespace=compact"]
    request = {"tools": [TOOL], "tool_choice": "required"}
    assert [check({"t.json": request}, text, *more)[0] for more in (flags, flags[1:])] == [0, 1]
    text = '--text={"age_in_years": 1, "name": ""}'
    assert [check({"s.json": PERSON}, text, *f)[0] for f in (["--key-order=any"], [])] == [0, 1]


@pytest.mark.parametrize("flags", [[], ["--tokenizer", MODEL]])
@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ('{"name": "é", "age_in_years": x}', 31, ['"-"', '"0" to "9"']),
        ('{"nome": ', 4, None),
        (PERSON_TEXT + "!", 36, ["the end"]),
        (PERSON_TEXT[:-1], 35, [*map(json.dumps, "\t\n\r "), '"0" to "9"', '"}"']),
    ],
)
def test_a_text_is_followed_to_where_it_leaves(check, flags, text, column, expected):
    status, [report] = check({"s.json": PERSON}, "--json", "--text", text, *flags)
    assert (status, report["status"], report["text"]["column"]) == (1, "text_rejected", column)
    assert report["text"]["expected"] == expected or report["text"]["expected"][0].startswith(
        '"ame'
    )


def test_the_forced_share_of_an_accepted_text(check):
    status, out = check({"s.regex": "abc[xy]"}, "--text", "abcx")
    assert status == 0
    assert "75% of bytes forced\n  the text is accepted" in out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["s.json", "s.yml", "json", "yaml"])
def test_files_as_people_save_them(tmp_path, encoding, name):
    text = json.dumps(YAML_DATA, indent=1) if "json" in name else YAML
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_data(str(tmp_path / name)) == YAML_DATA


def test_yaml_anchors_merges_and_tags(tmp_path):
    (tmp_path / "s.yaml").write_text("a: &x {k: 1, j: !!str 1}\nb: {<<: *x, k: 2}\n---\n")
    assert read_data(str(tmp_path / "s.yaml"))["b"] == {"k": 2, "j": "1"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.yaml", b"type: string\nenum: [SE, NO]", "line 2: NO is ambiguous"),
        ("s.yaml", b"const: 010", "010 is ambiguous"),
        ("s.yaml", b"a: 1\na: 2", "line 2: the key"),
        ("s.yaml", b"a: 1\n---\nb: 1", "2 YAML documents"),
        ("s.yaml", b"a: &x [*x]", "alias"),
        ("s.yaml", b"a: [", "not valid YAML"),
        ("s.json", b'{"a": 1, "a": 2}', "appears twice"),
        ("s.json", b'{"a": 1,\n}', "line 2.*remove the comma"),
        ("s.json", b"// note\n{}", "no comments"),
        ("s.yaml", "a:\xa01\nb: 2".encode(), "no-break space"),
        ("s.json", b'{\n"const": "gr\xf6\xdfe"}', "line 2: not UTF-8"),
        ("s.json", b" ", "empty"),
    ],
)
def test_an_ambiguous_file_gets_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CommandError, match=message):
        read_data(str(tmp_path / name))

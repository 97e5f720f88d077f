"""From an input file to ids and prompts."""

import pytest

from maskd.cli.batch.items import prompt_of, read_items
from maskd.cli.batch.rows import read_input
from maskd.cli.batch.template import Template
from maskd.cli.errors import CommandError

CSV = 'id,text\n007,"Zoë, 34"\na2,"said ""hi""\nand left"\n'
JSONL = '{"id": "007", "text": "Zoë, 34"}\n{"id": "a2", "text": "said \\"hi\\"\\nand left"}\n'
READ = [("007", "Zoë, 34"), ("a2", 'said "hi"\nand left')]


@pytest.fixture
def read(tmp_path):
    def run(content, name="in.csv", prompt="{text}", id_column=None, encoding=None):
        path, template = str(tmp_path / name), prompt and Template(prompt)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        items = read_items(path, read_input(path, encoding), template, id_column, "")
        return [
            (i.line, i.fault) if i.fault else (i.id, prompt_of(i.cells, template, str))
            for i in items
        ]

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("in.csv", CSV), ("in.jsonl", JSONL), ("in", JSONL)])
def test_any_system_may_save_it(read, encoding, newline, name, text):
    assert read(text.replace("\n", newline).encode(encoding), name) == READ


@pytest.mark.parametrize(
    "text",
    [
        'id;text\n007;Zoë, 34\na2;"said ""hi""\nand left"',
        'id\ttext\n007\tZoë, 34\na2\t"said ""hi""\nand left"',
        "sep=,\n" + CSV,
        "Export of May,\n,\n" + CSV + ",\n\n",
        CSV.replace("id,text", "ID, Text ,,"),
        CSV.replace("a2", "id,text\na2"),
    ],
    ids=["semicolons", "tabs", "sep", "title", "header", "joined"],
)
def test_any_spreadsheet_may_save_it(read, text):
    assert read(text) == READ


def test_another_encoding_has_to_be_named(read):
    with pytest.raises(CommandError, match=r"line 2: not UTF-8.*--encoding"):
        read(CSV.encode("cp1252"))
    assert read(CSV.encode("cp1252"), encoding="cp1252") == READ


def test_one_column_keeps_its_commas_and_its_rows_are_numbered(read):
    assert read("text\na, b\ntext\n") == [(1, "a, b"), (2, "text")]
    assert read("key,text\nk,a\n", id_column="key") == [("k", "a")]


def test_a_cell_is_never_read_as_a_template(read):
    prompt = '{a} {{a}} {"n": {b}}'
    assert read('{"a": "{b}", "b": [1]}', "in.jsonl", prompt) == [(1, '{b} {a} {"n": [1]}')]


def test_without_a_template_a_row_holds_a_prompt_or_a_chat(read):
    rows = '{"prompt": "a\u2028b"}\n{"messages": [{"role": "user"}]}'
    assert read(rows, "in.jsonl", None) == [(1, "a\u2028b"), (2, [{"role": "user"}])]


def test_a_bad_row_is_named_by_its_line_and_the_others_stay(read):
    *good, extra, short, empty = read(CSV + "b,c,d\nb\nb,\n")
    assert (good, extra[0], short[0], empty[0]) == (READ, 5, 6, 7)
    assert "3 cells" in extra[1]
    broken, listed, lacking, *good = read('{"text": \n\n[1]\n{"id": 1}\n' + JSONL, "in.jsonl")
    assert (good, broken[0], listed[0], lacking) == (READ, 1, 3, (4, "the row has no 'text'"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,kind\n1,text\n2,b\n", {}, "no column 'text'; it has 'id', 'kind'"),
        ("text,Text\na,b\n", {}, "line 1: two columns"),
        (CSV + 'b,"open\nc,d\n', {}, "line 5: a quoted cell"),
        ("text\n", {}, "has no rows"),
        ("\n", {}, "is empty"),
        (b"PK\x03\x04", {}, "workbook"),
        ('[{"text": 1}]', {"name": "in.json"}, "JSON list"),
        (CSV, {"prompt": "Hi"}, "names no column"),
        (CSV, {"prompt": None}, "Give a prompt"),
        (CSV, {"id_column": "key"}, "no column 'key'"),
    ],
)
def test_what_spoils_the_whole_file_stops_it(read, content, options, message):
    with pytest.raises(CommandError, match=message):
        read(content, **options)

"""From an input file to ids and prompts."""

import contextlib
import gzip

import pytest

from maskd.cli.batch.items import Items
from maskd.cli.batch.tables import Layout
from maskd.cli.batch.template import Template
from maskd.cli.errors import CommandError

CSV = 'id,text\n007,"Zoë, 34"\na2,"said ""hi""\nand left"\n'
JSONL = '{"id": "007", "text": "Zoë, 34"}\n{"id": "a2", "text": "said \\"hi\\"\\nand left"}\n'
READ = [("007", "Zoë, 34"), ("a2", 'said "hi"\nand left')]


@pytest.fixture
def read(tmp_path):
    def run(content, name="in.csv", prompt="{text}", id_column=None, encoding=None, **layout):
        path, template = str(tmp_path / name), prompt and Template(prompt)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        items = Items(path, template, id_column, encoding, Layout(**layout))
        with contextlib.closing(items):
            run.remarks, run.ids = list(items.remarks()), [item.id for item in items.all]
            pairs = zip(items.all, items.prompts(str), strict=True)
            return [(i.line, i.fault) if i.fault else (i.id, prompt) for i, prompt in pairs]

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
        "\ufeff" + CSV.replace("a2", '\ufeff"ID",text\na2'),
    ],
    ids=["semicolons", "tabs", "sep", "title", "header", "joined", "joined with marks"],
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


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("in.tsv", ['k\t"Big screen', "l\tFine", 'm\tIt is 55"', "n\tOK"]),
        ("in.csv", ['k,"Big screen', "l,Fine", 'm,It is 55"']),
        ("in.tsv", ['k\t"Fine", they say', "l\tOK"]),
    ],
)
def test_a_stray_quote_never_swallows_a_row(read, name, rows):
    delimiter = rows[0][1]
    text = "\n".join([f"id{delimiter}text", *rows])
    with pytest.raises(CommandError, match=r"line 2: a quote.*--quotes=text"):
        read(text, name)
    assert read(text, name, quotes="text") == [(row[0], row[2:]) for row in rows]


def test_a_cell_may_have_lines_that_look_like_rows(read):
    assert read('id,text\nk,"Dear Bo,\nthanks, Al"\n') == [("k", "Dear Bo,\nthanks, Al")]
    assert read('id,text\nk,"a\nb,c"\n', quotes="csv") == [("k", "a\nb,c")]


@pytest.mark.parametrize(
    "text", ['text\na\n""\nc\n', "text\na\n\nc\n\n", "text,n\na,1\n,\n\nc,3\n,\n"]
)
def test_an_empty_row_keeps_its_number(read, text):
    assert read(text) == [(1, "a"), (3, "the row is empty"), (3, "c")]


def test_an_empty_last_row_from_pandas_counts(read):
    assert read('text\na\n""\n') == [(1, "a"), (3, "the row is empty")]


def test_a_joined_file_of_one_column_is_known_by_its_mark(read):
    assert read("\ufefftext\na\n\ufefftext\nb\n") == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("header", ["id,text,note", "id,text,,"])
def test_a_text_is_never_cut_at_its_comma(read, header):
    (_, fault), good = read(f"{header}\nk,Bo Ek, 51,\nl,Al,\n")
    assert (fault.startswith("too many cells"), good) == (True, ("l", "Al"))


@pytest.mark.parametrize(
    ("title", "table", "name"),
    [
        ("Sales,May\n", "id,text\nk,a\n", "k"),
        ("Notes\n\n", "text\na\n", 1),
        ("Text\n", "id;text\nk;a", "k"),
    ],
)
def test_a_title_that_may_be_the_header_has_to_be_named(read, title, table, name):
    line = title.count("\n") + 1
    with pytest.raises(CommandError, match=f"title row.*--header-line={line}"):
        read(title + table)
    assert read(title + table, header_line=line) == [(name, "a")]


def test_nan_is_a_missing_value_and_numbers_keep_every_digit(read):
    rows = ['{"id": 1, "text": NaN}', '{"id": 2, "text": "b", "x": NaN, "x": 1e999}']
    rows += ['{"id": 1.10, "text": [12345678901234567.89, 19.90]}', '{"text": "a", "text": "b"}']
    assert read("\n".join(rows), "in.jsonl") == [
        (1, "the row has nothing in 'text'"),
        ("2", "b"),
        ("1.10", "[12345678901234567.89, 19.90]"),
        (4, "the row has 'text' twice, with different values"),
    ]
    assert read.ids[0] == "1"


def test_duplicate_and_blank_ids_are_named_and_each_row_stays(read):
    assert read("id,text\nk,a\n,b\nk,c\n") == [("k", "a"), ("", "b"), ("k", "c")]
    blank, duplicate = read.remarks
    assert ("blank ids: 1, the first on line 3" in blank, "lines 2 and 4" in duplicate) == (
        True,
        True,
    )
    assert (read(CSV), read.remarks) == (READ, [])


def test_a_bad_byte_is_named_by_its_line_far_into_a_file(read):
    with pytest.raises(CommandError, match="line 5002: not UTF-8"):
        read(b"text\n" + b"abcdef\n" * 5000 + b"\xe9\n")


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
        ("id,kind\n1,a\n2,b\n", {}, "no column 'text'; it has 'id', 'kind'"),
        ("id,kind\n1,text\n2,b\n", {}, "line 1 may be the header"),
        ("id,text\n1,a\ntext,id\nb,2\n", {}, "line 3: a second header"),
        ("id,text\n1,a\nid,date,text\n2,May,b\n", {}, "line 3: a second header"),
        (CSV, {"header_line": 9}, "no header on line 9"),
        (JSONL, {"name": "in.jsonl", "quotes": "csv"}, "go with a CSV"),
        (b"PAR1\x15\xff", {}, "Parquet"),
        (gzip.compress(b"text", mtime=0), {"name": "in.csv.gz"}, "gzip; unpack"),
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

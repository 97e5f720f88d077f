"""The output file, across runs."""

import contextlib
import csv

import pytest
from support import closed

from maskd.cli.batch.formats import format_for
from maskd.cli.batch.items import read_items
from maskd.cli.batch.results import Results
from maskd.cli.errors import CommandError

SCHEMA = closed(id={"type": "integer"}, note={})
NOTES = ['é "quoted",\r\nabcdefghijklmnop\n', "b", "c"]
ITEMS = read_items("in.csv", "id,prompt\nx,a\ny,b\ny,b\n", None, None, "job")


def opened(path, items=ITEMS):
    return contextlib.closing(Results(str(path), format_for(str(path), SCHEMA), items))


def finish(path):
    """Answers last first, and returns how many rows were left."""
    with opened(path) as results:
        results.tidy()
        left = [(n, item) for n, item in enumerate(ITEMS) if not results.has(item)]
        for n, item in reversed(left):
            results.add(item, {"id": n, "note": NOTES[n]}, None)
        results.tidy()
    return len(left)


@pytest.fixture(params=["out.jsonl", "out.csv"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_a_file_cut_at_any_byte_is_completed_to_the_same_file(path):
    assert finish(path) == 3
    whole, left = path.read_bytes(), []
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        left.append(finish(path))
        assert path.read_bytes().replace(b"\r", b"") == whole.replace(b"\r", b""), size
    assert (left == sorted(left, reverse=True), set(left)) == (True, {0, 1, 2, 3})
    assert list(path.parent.iterdir()) == [path]


def test_a_result_is_on_disk_at_once_and_a_failure_is_tried_again(path):
    with opened(path) as results:
        results.tidy()
        results.add(ITEMS[1], {"id": 1, "note": "kept"}, None)
        results.add(ITEMS[0], None, "too long")
        assert "too long" in path.read_text()
    assert finish(path) == 2
    assert ("kept" in path.read_text(), "too long" in path.read_text()) == (True, False)


def test_a_file_from_elsewhere_or_from_another_job_is_left_alone(path):
    finish(path)
    other = read_items("in.csv", "id,prompt\nx,a\n", None, None, "another job")
    for content, message in ((path.read_bytes(), "another row"), (b"a,b\n", "not what this")):
        path.write_bytes(content)
        with pytest.raises(CommandError, match=message):
            opened(path, other)
        assert path.read_bytes() == content


def test_two_runs_cannot_share_a_file(path):
    with opened(path) as results:
        results.tidy()
        with pytest.raises(CommandError, match="another run"):
            opened(path)


def test_text_in_a_csv_stays_text(tmp_path):
    formulas = ["=1+1", " @A1", "+A1", "-2+3", "\tx", "\uff1d1"]
    notes = [*formulas, "-2", -2.5, "a=b", ["=1"], None, True]
    form = format_for("out.csv", SCHEMA)
    rows = [form.write("=id", {"note": note}, "@error", "a" * 16) for note in notes]
    (tmp_path / "out.csv").write_bytes(b"".join([form.header, *rows]))
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        read = list(csv.DictReader(file))
    assert list(read[0]) == ["id", "value.id", "note", "error", "fingerprint"]
    assert (read[0]["id"], read[0]["error"]) == ("'=id", "'@error")
    plain = ["-2", "-2.5", "a=b", '["=1"]', "", "true"]
    assert [row["note"] for row in read] == [f"'{text}" for text in formulas] + plain


@pytest.mark.parametrize("schema", [None, {"type": "array"}, SCHEMA | {"additionalProperties": {}}])
def test_a_value_whose_keys_are_not_known_gets_one_column(schema):
    assert format_for("out.csv", schema).header == b"id,value,error,fingerprint\r\n"

"""The output file, across runs."""

import contextlib
import csv

import pytest
from support import closed

from maskd.cli.batch.fingerprints import Fingerprint, Job
from maskd.cli.batch.formats import format_for
from maskd.cli.batch.items import Item
from maskd.cli.batch.results import Results
from maskd.cli.errors import CommandError

SCHEMA = closed(id={"type": "integer"}, note={})
NOTES = ['é "quoted",\r\nabcdefghijklmnop\n', "b", "c"]
ITEMS = [Item(2, name, name * 12, "") for name in "xyz"]
STAMP = str(Fingerprint("a" * 12, Job(*["b" * 6] * 3), 24, "1_cccccc"))


def opened(path):
    return contextlib.closing(Results(str(path), format_for(str(path), SCHEMA), ITEMS))


def record(name, value, error=None):
    return {"id": name, "value": value, "error": error, "fingerprint": STAMP}


def finish(path):
    """Answers last first, and returns how many rows were left."""
    with opened(path) as results:
        found = {each.id: each for each in results.read()}
        results.placed = [found.get(item.id) for item in ITEMS]
        results.tidy()
        left = [n for n, old in enumerate(results.placed) if not old]
        for n in reversed(left):
            results.add(n, record(ITEMS[n].id, {"id": n, "note": NOTES[n]}))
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
        results.add(1, record("y", {"id": 1, "note": "kept"}))
        results.add(0, record("x", None, "too long"))
        assert "too long" in path.read_text()
    assert finish(path) == 2
    assert ("kept" in path.read_text(), "too long" in path.read_text()) == (True, False)


def test_a_file_from_elsewhere_is_left_alone(path):
    path.write_bytes(b"a,b\n")
    with pytest.raises(CommandError, match="not what this"):
        finish(path)
    assert path.read_bytes() == b"a,b\n"


def test_two_runs_cannot_share_a_file(path):
    with opened(path) as results:
        results.tidy()
        with pytest.raises(CommandError, match="another run"):
            opened(path)


def test_text_in_a_csv_stays_text(tmp_path):
    formulas = ["=1+1", " @A1", "+A1", "-2+3", "\tx", "\uff1d1"]
    notes = [*formulas, "-2", -2.5, "a=b", ["=1"], None, True]
    form = format_for("out.csv", SCHEMA)
    rows = [form.write(record("=id", {"note": note})) for note in notes]
    rows.append(form.write(record("a", None, "@error")))
    (tmp_path / "out.csv").write_bytes(b"".join([form.header, *rows]))
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        read = list(csv.DictReader(file))
    assert list(read[0]) == ["id", "value.id", "note", "error", "fingerprint"]
    assert (read[0]["id"], read.pop()["error"]) == ("'=id", "'@error")
    plain = ["-2", "-2.5", "a=b", '["=1"]', "", "true"]
    assert [row["note"] for row in read] == [f"'{text}" for text in formulas] + plain


@pytest.mark.parametrize("schema", [True, {"type": "array"}, SCHEMA | {"additionalProperties": {}}])
def test_a_value_whose_keys_are_not_known_gets_one_column(schema):
    assert format_for("out.csv", schema).header == b"id,value,error,fingerprint\r\n"

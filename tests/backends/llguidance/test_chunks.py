"""What compiles can be written to its end, however long."""

import json

import pytest
from in_process import Loaded, allowed, tokens_in

from maskd.backends.llguidance import chunks

TEXT = {"type": "string"}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", 3)


def is_cut(grammar):
    return f"{{{chunks.SIZE},{chunks.SIZE}}}".encode() in grammar.compiled.payload


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("low", "high"), [(0, 12), (0, 14), (1, 13), (6, 15), (12, 12), (13, 14), (14, 15), (13, None)]
)
def test_chunks_count_exactly(low, high):
    bounds = {"minLength": low} | ({"maxLength": high} if high else {})
    string, regex = Loaded(TEXT | bounds), Loaded(f"[aé]{{{low},{high or ''}}}")
    assert (is_cut(string), is_cut(regex)) == (True, True)
    for length in range(20):
        fits = low <= length <= (high or length)
        assert string.takes(json.dumps(('é"\n🦜a' * 4)[:length])) == fits
        assert regex.takes(("aé" * 10)[:length]) == fits


@pytest.mark.usefixtures("small_chunks")
def test_a_string_is_not_cut_where_another_may_be_under_way():
    long, pattern = TEXT | {"maxLength": 20}, TEXT | {"pattern": "x"}
    members = [{"properties": {"a": value}, "required": ["a"]} for value in (long, pattern)]
    for schema, value in [
        ({"anyOf": [long, pattern]}, "a" * 20),
        ({"anyOf": members}, {"a": "a" * 20}),
        ({"items": {"anyOf": [long, {"type": "null"}]}, "contains": pattern}, ["a" * 20, "x"]),
    ]:
        assert Loaded(schema).takes(json.dumps(value))
    assert is_cut(
        Loaded({"properties": {"a": long, "b": {"anyOf": [TEXT | {"minLength": 1}, pattern]}}})
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "is_alone"),
    [
        (TEXT | {"maxLength": 100_000}, True),
        (TEXT | {"minLength": 100_000}, True),
        (TEXT | {"maxLength": 100_000, "pattern": "^w"}, False),
        ('"[^"]{100000}"', False),
    ],
)
def test_a_hundred_thousand_characters_are_sampled_under_the_masks(source, is_alone):
    grammar = Loaded(source)
    cursor = grammar.open()
    for offset, token in enumerate(tokens_in(json.dumps("words" * 20_000))):
        cursor.raw_mask()
        assert offset % 1000 or token in allowed(cursor)
        assert cursor.push(token)
    assert is_cut(grammar) == is_alone

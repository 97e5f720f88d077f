"""The final check agrees with jsonschema, and does not compare members in pairs."""

import random
from unittest import mock

import generators
import jsonschema
import pytest

from maskd.grammar.schema.validator import validator_for

DRAFTS = [f"https://json-schema.org/draft/{name}/schema" for name in ("2019-09", "2020-12")]


def test_it_agrees_with_the_library_on_the_keywords_that_it_replaces():
    verdicts = []
    for seed in range(400):
        rng = random.Random(seed)
        schema = {
            "$schema": rng.choice(DRAFTS),
            "anyOf": [
                {"properties": {"a": {}}, "contains": {"type": "number"}},
                {"enum": [[1], {}]},
            ],
            rng.choice(["unevaluatedItems", "unevaluatedProperties"]): rng.choice(
                [False, {"enum": [1, "a"]}]
            ),
            "uniqueItems": True,
        }
        value = generators.value(rng)
        verdicts.append(jsonschema.validators.validator_for(schema)(schema).is_valid(value))
        assert validator_for(schema).is_valid(value) == verdicts[-1], seed
    assert 30 < verdicts.count(False) < 370


@pytest.mark.parametrize(
    ("items", "is_unique"),
    [
        ([1, 1.0], False),
        ([{"a": [0], "b": 1}, {"b": 1, "a": [-0.0]}], False),
        ([1, True, "1", [1], [True], None, "None", {}, [], 2**53 + 1, float(2**53)], True),
    ],
)
def test_items_are_compared_as_json_values(items, is_unique):
    assert validator_for({"uniqueItems": True}).is_valid(items) == is_unique


def test_no_two_items_are_compared_even_after_a_reference_to_the_root():
    schema = {"$schema": DRAFTS[1], "uniqueItems": True, "additionalProperties": {"$ref": "#"}}
    with mock.patch("jsonschema._utils.equal") as equal:
        assert validator_for(schema).is_valid({"inner": [{"id": n} for n in range(500)]})
    assert not equal.called

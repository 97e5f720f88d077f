"""Values from an independent generator pass the masks."""

import pytest
from support import closed

from benchmarks.values import stopped, valid_values

TEXT = {"type": "string"}
SCHEMAS = {
    "formats": closed(
        **{name: TEXT | {"format": name} for name in ("email", "hostname", "date-time", "uri")}
    ),
    "numbers": closed(
        any={"type": "number"},
        large={"type": "integer", "minimum": 2**100},
        even={"type": "integer", "multipleOf": 2},
        share={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    ),
    "containers": closed(
        free={"type": "object", "properties": {}},
        tags={"type": "array", "items": TEXT | {"maxLength": 3}, "uniqueItems": True},
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_no_valid_value_is_stopped(bytewise, name):
    values = valid_values(SCHEMAS[name], 15, seed=0)
    assert len(values) > 5
    assert list(stopped(bytewise, SCHEMAS[name], values)) == []


def test_it_says_where_a_value_is_stopped(bytewise):
    assert list(stopped(bytewise, TEXT | {"maxLength": 1}, ["a", "ab"])) == ["""'"a' then 'b"'"""]

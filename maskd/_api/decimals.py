"""pydantic reads a JSON number through a float, so one for a `Decimal` is spelled another way."""

import json
from decimal import Decimal
from typing import Any

import pydantic

from maskd._api.places import Place, listed_values, places, takes
from maskd_client._api.type_schemas import DECIMAL, FORMAT


def validate(adapter: pydantic.TypeAdapter[Any], schema: Any, text: str) -> Any:
    """As `validate_json`, with every digit. Raises ValueError, or what a validator raises."""
    data = text.encode()
    quoted, split, rounded = dict[range, str](), dict[range, str](), list[str]()
    for place in places(data, schema):
        if data[place.start] not in b"-0123456789" or not _is_for_a_decimal(place):
            continue
        span, literal = range(place.start, place.end), data[place.start : place.end].decode()
        if literal.lstrip("-").isdigit():
            continue
        if _may_be_quoted(place, literal):
            quoted[span] = f'"{literal}"'
            continue
        # pydantic also takes a Decimal's sign, digits and exponent, which no `str` would.
        if not any(takes(each, "array") for each in place.schemas):
            split[span] = json.dumps(Decimal(literal).as_tuple())
        if Decimal(literal) != Decimal(repr(float(literal))):
            rounded.append(literal)
            if span not in split:
                raise _would_round(literal)
    if split:
        try:
            return adapter.validate_json(_respelled(data, quoted | split))
        # A strict Decimal takes no such list, nor does any in an older pydantic.
        except pydantic.ValidationError:
            pass
    value = adapter.validate_json(_respelled(data, quoted))
    if rounded:
        raise _would_round(rounded[0])
    return value


def _is_for_a_decimal(place: Place) -> bool:
    """Beside a `float`, pydantic chooses that."""
    numbers = [each for each in place.schemas if takes(each, "number")]
    return bool(numbers) and all(each.get(FORMAT) == DECIMAL for each in numbers)


def _may_be_quoted(place: Place, literal: str) -> bool:
    """A union gives a string to the first member that takes it."""
    for each in place.schemas:
        if each.get(FORMAT) == DECIMAL:
            break
        if takes(each, "string") and literal in (listed_values(each) or [literal]):
            return False
    return True


def _respelled(data: bytes, spellings: dict[range, str]) -> bytes:
    parts, done = [], 0
    for span in sorted(spellings, key=lambda span: span.start):
        parts += [data[done : span.start], spellings[span].encode()]
        done = span.stop
    return b"".join([*parts, data[done:]])


def _would_round(literal: str) -> ValueError:
    return ValueError(f"pydantic would round {literal:.80}; put Decimal first in its union")

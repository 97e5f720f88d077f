"""A row of the input, and the rows of a JSON Lines file."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from maskd.cli.batch import exact
from maskd.cli.batch.template import plain_name
from maskd.cli.errors import CommandError

_MAX_NAMED = 100


class Row(NamedTuple):
    line: int
    # By the names that were asked for. A column that the row lacks is left out.
    cells: dict[str, Any]
    # Why the row cannot be trusted, if it cannot.
    fault: str = ""


class MissingColumn(CommandError):
    def __init__(self, path: str, name: str, columns: Iterable[str]) -> None:
        listed = ", ".join(map(repr, columns))
        super().__init__(f"{path} has no column {name!r}; it has {listed:.300}")
        self.name = name


class _Object(dict[str, Any]):
    """Keeps the keys that it has twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def json_rows(
    path: str, lines: Iterable[str], needed: list[str], optional: list[str]
) -> Iterator[Row]:
    """Raises CommandError for what spoils the whole file. Blank lines are no rows."""
    seen: dict[str, None] = {}
    lacking, first_fault = list(needed), ""
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        if isinstance(value := _read(line), str):
            first_fault = first_fault or f"{path}, line {number}: {value}"
            yield Row(number, {}, value)
            continue
        if len(seen) < _MAX_NAMED:
            seen |= dict.fromkeys(value)
        cells, fault = {}, ""
        for name in needed + optional:
            found = [item for key, item in value.pairs if key == name] or [
                item for key, item in value.pairs if plain_name(key) == plain_name(name)
            ]
            if any(item != found[0] for item in found):
                fault = f"the row has {name!r} twice, with different values"
            elif found:
                cells[name] = found[0]
        lacking = [name for name in lacking if name not in cells]
        yield Row(number, cells, fault)
    if first_fault and not seen:
        raise CommandError(f"{first_fault}; JSON Lines has one object on each line")
    if lacking:
        raise MissingColumn(path, lacking[0], seen)


def _read(line: str) -> _Object | str:
    """The object, or what is wrong with the line."""
    try:
        value = exact.loads(line, _Object)
    except json.JSONDecodeError as error:
        return f"the row is not valid JSON: {error.msg}: column {error.colno}"
    except RecursionError:
        return "the row nests too deeply"
    return value if isinstance(value, _Object) else "the row is not a JSON object"

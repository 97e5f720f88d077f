"""Reading the rows of a JSON Lines or CSV file, as programs and spreadsheets save them."""

import csv
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from maskd.cli.batch.template import plain_name
from maskd.cli.errors import CommandError
from maskd.cli.files import read_text
from maskd.grammar.spec import Refused, read_json

_DELIMITERS = ",;\t|"
# In a file of one column, a comma is part of the text.
_NO_DELIMITER = "\x1f"
# A title and notes may come before the header.
_MAX_ROWS_ABOVE = 20
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


class MissingColumn(CommandError):
    """No row has a column that was asked for."""


class Row(NamedTuple):
    line: int
    # By the names that were asked for. A column that the row lacks is left out.
    cells: dict[str, Any]
    # Why the row cannot be trusted, if it cannot.
    fault: str = ""


def read_input(path: str, encoding: str | None) -> str:
    advice = "save it as UTF-8, or pass --encoding: Excel's plain CSV is often cp1252"
    return read_text(path, encoding, advice)


def read_rows(path: str, text: str, needed: list[str], optional: list[str]) -> Iterator[Row]:
    """Raises CommandError for what spoils the whole file. Empty rows are skipped."""
    suffix = Path(path).suffix.lower()
    if not (start := text.lstrip()[:1]):
        raise CommandError(f"{path} is empty")
    if suffix in (".csv", ".tsv") or (suffix not in (".jsonl", ".ndjson") and start not in "[{"):
        return _csv_rows(path, text, needed, optional)
    if start == "[":
        raise CommandError(f"{path} is a JSON list; JSON Lines has one object on each line")
    return _json_rows(path, text, needed, optional)


def _lines(text: str) -> Iterator[str]:
    """Not `splitlines`, which also cuts at characters that a JSON string may hold."""
    return (found[0] for found in re.finditer(r".*\n|.+", text))


def _json_rows(path: str, text: str, needed: list[str], optional: list[str]) -> Iterator[Row]:
    seen: dict[str, None] = {}
    first_fault = ""
    for number, line in enumerate(_lines(text), 1):
        # Files that were joined keep a byte-order mark each.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            if not isinstance(value := read_json(line, "row"), dict):
                raise Refused("the row is not a JSON object")
        except (Refused, RecursionError) as error:
            fault = re.sub(r"line 1 (column \d+) \(char \d+\)", r"\1", str(error))
            first_fault = first_fault or f"{path}, line {number}: {fault}"
            yield Row(number, {}, fault)
            continue
        seen |= dict.fromkeys(value)
        keys = {plain_name(key): key for key in value}
        found = {n: n if n in value else keys.get(plain_name(n)) for n in needed + optional}
        yield Row(number, {name: value[key] for name, key in found.items() if key is not None})
    if first_fault and not seen:
        raise CommandError(f"{first_fault}; JSON Lines has one object on each line")
    _require(path, needed, list(seen))


def _csv_rows(path: str, text: str, needed: list[str], optional: list[str]) -> Iterator[Row]:
    csv.field_size_limit(sys.maxsize)
    delimiters = _DELIMITERS
    if declared := _SEPARATOR_LINE.match(text):
        delimiters, text = declared[1], "\n" + text[declared.end() :]
    delimiter, header_line, header = _find_header(text, delimiters, needed)
    _require(path, needed, [name.strip() for name in header if name.strip()])
    names, places = list(map(plain_name, header)), {}
    for name in needed + optional:
        if names.count(plain_name(name)) > 1:
            raise CommandError(f"{path}, line {header_line}: two columns are named {name!r}")
        if plain_name(name) in names:
            places[name] = names.index(plain_name(name))
    if len(header) == 1:
        delimiter = _NO_DELIMITER

    end = header_line - 1
    lines = itertools.islice(_lines(text), end, None)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in reader:
            line, end = end + 1, header_line - 1 + reader.line_num
            # Exports that were joined repeat their header.
            is_header = line == header_line or (len(header) > 1 and cells == header)
            if is_header or not any(map(str.strip, cells)):
                continue
            fault = ""
            if any(map(str.strip, cells[len(header) :])):
                fault = (
                    f"the row has {len(cells)} cells, and the header {len(header)}; "
                    f"put quotes around a cell that holds {delimiter!r}"
                )
            yield Row(line, {n: cells[i] for n, i in places.items() if i < len(cells)}, fault)
    except csv.Error as error:
        # The start of the next row cannot be found, so the whole file is refused.
        raise CommandError(
            f"{path}, line {end + 1}: a quoted cell does not end where it should ({error}); "
            'close its quote, and write a quote inside it as ""'
        ) from None


def _find_header(text: str, delimiters: str, needed: list[str]) -> tuple[str, int, list[str]]:
    """The first row that names most of the columns, under the delimiter that splits it most."""
    wanted = set(map(plain_name, needed))
    best: tuple[Any, tuple[str, int, list[str]]] = (), (delimiters[0], 1, [])
    for delimiter in delimiters:
        reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
        end = above = 0
        for cells in itertools.islice(reader, _MAX_ROWS_ABOVE + 1):
            line, end = end + 1, reader.line_num
            found, filled = len(wanted & set(map(plain_name, cells))), sum(map(bool, cells))
            # A row as full as one above it is data, even if a cell spells a column's name.
            if filled <= above:
                continue
            above = filled
            score = (found, -line, len(cells)) if found else (0, min(filled, 2), -line, filled)
            if score > best[0]:
                best = score, (delimiter, line, cells)
    return best[1]


def _require(path: str, needed: list[str], columns: list[str]) -> None:
    present = set(map(plain_name, columns))
    for name in needed:
        if plain_name(name) not in present:
            raise MissingColumn(
                f"{path} has no column {name!r}; it has {', '.join(map(repr, columns)):.300}"
            )

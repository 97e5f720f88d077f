"""The rows of a CSV or TSV file. Where it can be read in two ways, a flag has to say which."""

import csv
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from maskd.cli.batch.rows import MissingColumn, Row
from maskd.cli.batch.template import plain_name
from maskd.cli.errors import CommandError

_DELIMITERS = ",;\t|"
# In a file of one column, a comma is part of the text.
_NO_DELIMITER = "\x1f"
# A title and notes may come before the header.
_MAX_LINES_ABOVE = 20
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_PLAIN_QUOTES = "pass --quotes=text if quotes in this file are plain text"


class Layout(NamedTuple):
    """What the user has said of the file."""

    header_line: int | None = None
    # "csv" if they enclose cells, or "text".
    quotes: str | None = None


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    # The most filled cells in a row above it.
    above: int

    @property
    def names(self) -> list[str]:
        return list(map(plain_name, self.cells))

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))


class Table:
    """Raises CommandError for what spoils the whole file."""

    def __init__(
        self, path: str, lines: Iterator[str], needed: list[str], optional: list[str], given: Layout
    ) -> None:
        csv.field_size_limit(sys.maxsize)
        self._path, self._given, self._needed = path, given, needed
        start = list(itertools.islice(lines, (given.header_line or 0) + _MAX_LINES_ABOVE + 1))
        self._header = header = self._find_header(start)
        self._lines = itertools.chain(start[header.line - 1 :], lines)
        self._names, self._places = header.names, dict[str, int]()
        self._named = max(place for place, name in enumerate(self._names) if name) + 1
        self._header_text = start[header.line - 1]
        for name in needed + optional:
            if self._names.count(plain_name(name)) > 1:
                raise CommandError(f"{path}, line {header.line}: two columns are named {name!r}")
            if plain_name(name) in self._names:
                self._places[name] = self._names.index(plain_name(name))

    def rows(self, are_numbered: bool) -> Iterator[Row]:
        """Where rows go by their numbers, an empty one counts, unless only such rows follow."""
        empty, width = list[int](), len(self._names)
        for line, cells in self._records():
            if any(map(str.strip, cells)):
                if not self._is_header(line, cells):
                    yield from (Row(each, {}, "the row is empty") for each in empty)
                    yield self._row(line, cells)
                empty = []
            elif are_numbered and width == 1 and cells == [""]:
                # pandas writes `""` for a missing value, and a spreadsheet a blank line.
                yield from (Row(each, {}, "the row is empty") for each in [*empty, line])
                empty = []
            elif are_numbered and (len(cells) > 1 or width == 1):
                empty.append(line)

    def has(self, name: str) -> bool:
        return name in self._places

    def _row(self, line: int, cells: list[str]) -> Row:
        named, fault = self._named, ""
        # Even an empty cell too many shows that the others may have moved.
        if len(cells) > len(self._names) or any(map(str.strip, cells[named:])):
            fault = (
                f"too many cells: the row has {len(cells)} cells, and the header {named}; put "
                f"quotes around a cell that holds {self._header.delimiter!r}, or name more columns"
            )
        return Row(line, {n: cells[i] for n, i in self._places.items() if i < len(cells)}, fault)

    def _is_header(self, line: int, cells: list[str]) -> bool:
        """Exports that were joined repeat their header."""
        if len(self._names) == 1:
            return False
        names = list(map(plain_name, cells))
        if names == self._names:
            return True
        is_like_one = all(self._names[place] in names for place in self._places.values())
        if is_like_one and len({*names} & {*self._names} - {""}) > 1:
            raise CommandError(
                f"{self._path}, line {line}: a second header, whose columns differ from those of "
                f"line {self._header.line}; give each part a file of its own"
            )
        return False

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Those after the header, each with its first line."""
        raw, line, width = list[str](), self._header.line, len(self._names)
        delimiter = self._header.delimiter if width > 1 else _NO_DELIMITER

        def noted() -> Iterator[str]:
            for text in self._lines:
                raw.append(text)
                yield text.lstrip("\ufeff")

        try:
            for cells in self._reader(noted(), delimiter, strict=True):
                if len(raw) > 1 and not self._given.quotes and self._are_rows(raw):
                    raise CommandError(
                        f"{self._path}, line {line}: a quote opens a cell that runs to line "
                        f"{line + len(raw) - 1}, but those lines look like rows; {_PLAIN_QUOTES}, "
                        "or --quotes=csv if it is one cell"
                    )
                # In one column, only its byte-order mark tells a second header from a text.
                is_joined = raw[0][:1] == "\ufeff" and list(map(plain_name, cells)) == self._names
                if line != self._header.line and not is_joined:
                    yield line, cells
                line += len(raw)
                raw.clear()
        except csv.Error as error:
            # The start of the next row cannot be found, so the whole file is refused.
            raise CommandError(
                f"{self._path}, line {line}: a quoted cell does not end where it should ({error}); "
                f'close its quote and write a quote inside it as "", or {_PLAIN_QUOTES}'
            ) from None

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether each line has a row's cells, if quotes are plain text."""
        delimiter, width = self._header.delimiter, len(self._names)
        if width == 1:
            return not self._path.lower().endswith(".csv")
        # Prose has a space after a comma, and so does only a table whose header has.
        is_spaced = delimiter == "\t" or f"{delimiter} " in self._header_text
        between = re.compile(re.escape(delimiter) + ("" if is_spaced else "(?! )"))
        return all(len(between.findall(line)) >= width - 1 for line in lines if line.strip())

    def _reader(self, lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
        quoting: Any = csv.QUOTE_NONE if self._given.quotes == "text" else csv.QUOTE_MINIMAL
        return csv.reader(
            lines, delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=True
        )

    def _find_header(self, start: list[str]) -> _Header:
        """The first row that has the columns, under the delimiter that splits it most."""
        wanted, given = set(map(plain_name, self._needed)), self._given.header_line
        rows = sorted(self._possible_headers(start), key=lambda row: (row.line, -len(row.cells)))
        if not rows:
            raise CommandError(f"{self._path} has no header{f' on line {given}' if given else ''}")
        if not (fitting := [row for row in rows if wanted <= {*row.names}]):
            best = max(rows, key=lambda row: (len(wanted & {*row.names}), min(row.filled, 2)))
            lacking = next(name for name in self._needed if plain_name(name) not in best.names)
            raise MissingColumn(self._path, lacking, filter(None, map(str.strip, best.cells)))
        header = fitting[0]
        if header.filled == 1:
            # A title may spell a column's name.
            header = next((row for row in fitting if row.filled > 1), header)
        if header.filled <= header.above or header.line != fitting[0].line:
            raise CommandError(
                f"{self._path}: line {rows[0].line} may be the header, or a title row above the "
                f"header on line {header.line}; if it is a title, pass --header-line={header.line}"
            )
        return header

    def _possible_headers(self, start: list[str]) -> Iterator[_Header]:
        first, delimiters = (self._given.header_line or 1) - 1, _DELIMITERS
        if declared := _SEPARATOR_LINE.match(start[0]):
            first, delimiters = max(first, 1), declared[1]
        for delimiter in delimiters:
            reader, line, above = self._reader(start[first:], delimiter), first + 1, 0
            for cells in itertools.islice(reader, 1 if self._given.header_line else None):
                if (header := _Header(line, delimiter, cells, above)).filled:
                    yield header
                line, above = first + reader.line_num + 1, max(above, header.filled)

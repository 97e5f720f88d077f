"""How a result is written in JSON Lines and in CSV, and how it is read back."""

import contextlib
import csv
import io
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import maskd_client as mc
from maskd._api.places import branches, takes
from maskd.cli.batch import exact
from maskd.cli.batch.fingerprints import OLD_PATTERN, PATTERN
from maskd.cli.errors import CommandError

# A result has these only if they say something.
STEERED, CONFIDENCE, CHOICES = EXTRAS = ("steered", "confidence", "choices")

_FINGERPRINT = re.compile(f"{PATTERN}|{OLD_PATTERN}")
_ROW_END = re.compile(rf",({_FINGERPRINT.pattern})\r?\n".encode())
# A spreadsheet would run these as a formula.
_FORMULA = re.compile(
    r"(?![-+]\d+(\.\d+)?([eE][-+]?\d+)?\Z)(\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r])"
)
_OPEN = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
_OPEN |= {"$ref", "allOf", "anyOf", "oneOf", "if", "not", "minProperties"}
_OPEN |= {"dependencies", "dependentRequired", "dependentSchemas", "enum", "const"}
_VALUE = "value."

# With the keys "id", "value", "error", any extras and "fingerprint".
Record = dict[str, Any]


class Found(NamedTuple):
    """A good result in a file: its first line, its bytes, and what a rerun goes by."""

    line: int
    start: int
    end: int
    id: str
    fingerprint: str
    # The extras that it has and, in a CSV, its other columns that today's value lacks.
    extras: tuple[str, ...]


class Foreign(Exception):
    """Raised where the file holds something other than this command's results."""


class JsonLines:
    header, is_as_read = b"", True

    def read(self, file: BinaryIO) -> Iterator[Found]:
        """Leaves out failures, and a last line that a killed run cut short."""
        end = 0
        for number, line in enumerate(file, 1):
            start, end = end, end + len(line)
            try:
                record = exact.loads(line) if line.strip() else None
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and b'{"id": '.startswith(line[:7]):
                    return
                raise Foreign(number) from None
            match record:
                case {"id": name, "value": _, "error": error, "fingerprint": str(fingerprint)}:
                    extras = tuple(key for key in EXTRAS if key in (record or ()))
                    if error is None:
                        yield Found(number, start, end, exact.as_text(name), fingerprint, extras)
                case _ if line.strip():
                    raise Foreign(number)

    def lay_out(self, extras: Collection[str]) -> None:
        pass

    def write(self, record: Record) -> bytes:
        return _bytes(exact.dumps(record) + "\n")

    def carry(self, data: bytes, name: Any) -> bytes:
        """A result that was read, for the next file, under this id."""
        if exact.as_text((record := exact.loads(data))["id"]) != exact.as_text(name):
            return self.write(record | {"id": name})
        return data.removesuffix(b"\n") + b"\n"

    def settle(self) -> None:
        pass

    def value_in(self, data: bytes) -> Any:
        return exact.loads(data)["value"]

    def as_stored(self, value: Any) -> Any:
        return value


class Csv:
    """A column for each key if the schema lists them all, or else one for the whole value."""

    def __init__(self, schema: Any) -> None:
        self._keys = _keys(schema)
        parts = [schema["properties"].get(key, True) for key in self._keys] or [schema]
        self._schemas = [branches(part, schema) for part in parts]
        self._values = [_VALUE + _cell(key) for key in self._keys or ["value"]]
        # The columns of the file as it is, and as it is to be.
        self._read: list[str] = []
        self.lay_out(())

    @property
    def is_as_read(self) -> bool:
        return self._read == self._columns

    def read(self, file: BinaryIO) -> Iterator[Found]:
        """Leaves out failures, and a last row that a killed run cut short."""
        csv.field_size_limit(sys.maxsize)
        reader = csv.reader(_decoded(line) for line in iter(file.readline, b""))
        line, start = 1, 0
        try:
            for cells in reader:
                end = file.tell()
                if line == 1 and (columns := _columns_of(cells)):
                    self._read = columns
                elif cells and len(cells) == len(self._read) and _FINGERPRINT.fullmatch(cells[-1]):
                    row = dict(zip(self._read, cells, strict=True))
                    known = "id", "fingerprint", *self._values
                    extras = tuple(name for name in row if row[name] and name not in known)
                    if not row["error"]:
                        yield Found(line, start, end, _text(cells[0]), cells[-1], extras)
                elif any(cells) or line == 1:
                    file.seek(start)
                    if not self._is_cut(file.read(), is_first=line == 1, size=end - start):
                        raise Foreign(line)
                line, start = reader.line_num + 1, end
        except csv.Error:
            raise Foreign(line) from None

    def lay_out(self, extras: Collection[str]) -> None:
        """A column of an earlier run stays for as long as a result needs it."""
        old = [name for name in self._read if name in extras and name not in EXTRAS]
        own = ["error", *(name for name in EXTRAS if name in extras), "fingerprint"]
        self._columns = ["id", *self._values, *old, *own]
        keys = [name.removeprefix(_VALUE) for name in (*self._values, *old)]
        names = [_VALUE + key if key.lower() in ("id", *own) else key for key in keys]
        self.header = _row(["id", *names, *own])

    def write(self, record: Record) -> bytes:
        """Raises ValidationFailed."""
        cells = {name: _cell(record.get(name)) for name in self._columns}
        if not record["error"]:
            cells |= zip(self._values, self._cells(record["value"]), strict=True)
        return _row(cells.values())

    def carry(self, data: bytes, name: Any) -> bytes:
        """A result that was read, for the next file, under this id."""
        row = self._row_in(data) | {"id": _cell(name)}
        return _row(row.get(column, "") for column in self._columns)

    def settle(self) -> None:
        """The next file has taken the place of the one that was read."""
        self._read = self._columns

    def value_in(self, data: bytes) -> Any:
        row = self._row_in(data)
        return self._value([row.get(name, "") for name in self._values])

    def as_stored(self, value: Any) -> Any:
        """Raises ValidationFailed."""
        return self._value(self._cells(value))

    def _row_in(self, data: bytes) -> dict[str, str]:
        [cells] = csv.reader(io.StringIO(_decoded(data), newline=""))
        return dict(zip(self._read, cells, strict=True))

    def _cells(self, value: Any) -> list[str]:
        if self._keys and not (isinstance(value, dict) and value.keys() <= {*self._keys}):
            raise mc.ValidationFailed("the value does not fit its type's columns; write .jsonl")
        return [_cell(value.get(key)) for key in self._keys] or [_cell(value)]

    def _value(self, cells: list[str]) -> Any:
        """A cell does not say its type, so this is the likeliest reading."""
        values = list(map(_read_cell, cells, self._schemas))
        if not self._keys:
            return values[0]
        pairs = zip(self._keys, values, self._schemas, strict=True)
        return {k: v for k, v, schemas in pairs if v is not None or _takes(schemas, "null")}

    def _is_cut(self, rest: bytes, is_first: bool, size: int) -> bool:
        if is_first:
            return self.header.startswith(rest)
        in_a_cell = rest.count(b'"') % 2 == 1
        return len(rest) == size and not _ROW_END.search(rest) and (in_a_cell or rest[-1:] != b"\n")


Format = JsonLines | Csv


def format_for(path: str, schema: Any) -> Format:
    """`schema` is that of every value."""
    match Path(path).suffix.lower():
        case ".jsonl" | ".ndjson":
            return JsonLines()
        case ".csv":
            return Csv(schema)
    raise CommandError(f"--output is a file ending in .jsonl or .csv, not {path}")


def _keys(schema: Any) -> list[str]:
    """All the keys that a value can have, or none if it may be anything else."""
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return []
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict) or any(schema.get(k, False) is not False for k in _OPEN):
        return []
    names = (
        [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    )
    return list(dict.fromkeys([*properties, *names]))


def _columns_of(header: list[str]) -> list[str]:
    """With a prefix on each of the value's. Empty if it is no header of ours."""
    if header[:1] != ["id"] or header[-1] != "fingerprint" or "error" not in header:
        return []
    keys, own = header[1 : header.index("error")], header[header.index("error") :]
    if not {*own[1:-1]} <= {*EXTRAS}:
        return []
    has_prefix = {_VALUE + name for name in ("id", *own)}
    return ["id", *(key if key.lower() in has_prefix else _VALUE + key for key in keys), *own]


def _takes(schemas: list[dict[str, Any]], kind: str) -> bool:
    return any(takes(each, kind) for each in schemas)


def _read_cell(cell: str, schemas: list[dict[str, Any]]) -> Any:
    is_text = _takes(schemas, "string")
    if not cell:
        return "" if is_text and not _takes(schemas, "null") else None
    if not is_text:
        with contextlib.suppress(ValueError, RecursionError):
            return exact.loads(cell)
    return _text(cell)


def _cell(value: Any) -> str:
    text = exact.as_text(value)
    return "'" + text if _FORMULA.match(text) else text


def _text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def _row(cells: Iterable[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return _bytes(text.getvalue())


def _bytes(text: str) -> bytes:
    # JSON may spell half of a surrogate pair, which UTF-8 cannot.
    return text.encode(errors="backslashreplace")


def _decoded(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace")

"""How a result is written in JSON Lines and in CSV, and how a rerun knows it again."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from maskd.cli.errors import CommandError

_FINGERPRINT = re.compile(r"[a-z2-7]{16}")
_ROW_END = re.compile(rb",[a-z2-7]{16}\r?\n")
# A spreadsheet would run these as a formula.
_FORMULA = re.compile(r"(?![-+]\d+(\.\d+)?\Z)(\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r])")
_OWN_COLUMNS = ("id", "error", "fingerprint")
_OPEN = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
_OPEN |= {"$ref", "allOf", "anyOf", "oneOf", "if", "not", "minProperties"}
_OPEN |= {"dependencies", "dependentRequired", "dependentSchemas", "enum", "const"}


class Found(NamedTuple):
    """A whole result in a file: its first line, and its bytes."""

    line: int
    start: int
    end: int
    fingerprint: str
    failed: bool


class Foreign(Exception):
    """Raised where the file holds something other than this command's results."""


class JsonLines:
    header = b""

    def write(self, name: Any, value: Any, error: str | None, fingerprint: str) -> bytes:
        record = {"id": name, "value": value, "error": error, "fingerprint": fingerprint}
        return _bytes(json.dumps(record, ensure_ascii=False) + "\n")

    def read(self, file: BinaryIO) -> Iterator[Found]:
        """Leaves out a last line that a killed run cut short."""
        end = 0
        for number, line in enumerate(file, 1):
            start, end = end, end + len(line)
            try:
                record = json.loads(line) if line.strip() else None
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and b'{"id": '.startswith(line[:7]):
                    return
                raise Foreign(number) from None
            match record:
                case {"fingerprint": str(fingerprint), "error": error}:
                    yield Found(number, start, end, fingerprint, error is not None)
                case _ if line.strip():
                    raise Foreign(number)


class Csv:
    """A column for each of `keys`, or else one for the whole value."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = keys
        names = [f"value.{key}" if key.lower() in _OWN_COLUMNS else key for key in keys]
        self._names = [
            _cell(name) for name in ("id", *(names or ["value"]), "error", "fingerprint")
        ]
        self.header = _row(self._names)

    def write(self, name: Any, value: Any, error: str | None, fingerprint: str) -> bytes:
        values = [(value or {}).get(key) for key in self._keys] or [value]
        return _row([_cell(cell) for cell in (name, *values, error, fingerprint)])

    def read(self, file: BinaryIO) -> Iterator[Found]:
        """Leaves out a last row that a killed run cut short."""
        csv.field_size_limit(sys.maxsize)
        reader = csv.reader(
            line.decode("utf-8-sig", "replace") for line in iter(file.readline, b"")
        )
        line, start = 1, 0
        try:
            for cells in reader:
                end = file.tell()
                if line == 1 and cells == self._names:
                    pass
                elif (
                    line > 1
                    and len(cells) == len(self._names)
                    and _FINGERPRINT.fullmatch(cells[-1])
                ):
                    yield Found(line, start, end, cells[-1], bool(cells[-2]))
                elif any(cells):
                    file.seek(start)
                    if not self._is_cut(file.read(), is_first=line == 1, size=end - start):
                        raise Foreign(line)
                elif line == 1:
                    raise Foreign(line)
                line, start = reader.line_num + 1, end
        except csv.Error:
            raise Foreign(line) from None

    def _is_cut(self, rest: bytes, is_first: bool, size: int) -> bool:
        if is_first:
            return self.header.startswith(rest)
        in_a_cell = rest.count(b'"') % 2 == 1
        return len(rest) == size and not _ROW_END.search(rest) and (in_a_cell or rest[-1:] != b"\n")


Format = JsonLines | Csv


def format_for(path: str, schema: Any) -> Format:
    """`schema` is that of every value, or None."""
    match Path(path).suffix.lower():
        case ".jsonl" | ".ndjson":
            return JsonLines()
        case ".csv":
            return Csv(_keys(schema))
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


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return "'" + value if _FORMULA.match(value) else value


def _row(cells: list[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return _bytes(text.getvalue())


def _bytes(text: str) -> bytes:
    # JSON may spell half of a surrogate pair, which UTF-8 cannot.
    return text.encode(errors="backslashreplace")

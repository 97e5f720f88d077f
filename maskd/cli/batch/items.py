"""From the input file to the work that its rows stand for. Only an index stays in memory."""

import itertools
import json
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from maskd.cli.batch import exact
from maskd.cli.batch.fingerprints import ROW, digest
from maskd.cli.batch.rows import MissingColumn, Row, json_rows
from maskd.cli.batch.tables import Layout, Table
from maskd.cli.batch.template import Template
from maskd.cli.errors import CommandError
from maskd.cli.files import read_lines

# Without a template, a row holds its whole prompt.
_PROMPT, _CHAT, _ID = "prompt", "messages", "id"
_ADVICE = "save it as UTF-8, or pass --encoding: Excel's plain CSV is often cp1252"


class Item(NamedTuple):
    line: int
    id: Any
    # Of its id, unless that is its number, and of the cells in its prompt.
    digest: str
    fault: str


class Items:
    """The file is read once, so it may be a pipe, or change during the run. Raises CommandError."""

    def __init__(
        self,
        path: str,
        template: Template | None,
        id_column: str | None = None,
        encoding: str | None = None,
        layout: Layout = Layout(),  # noqa: B008
    ) -> None:
        self.path, self._template, self._id = path, template, id_column or _ID
        self.all, self.has_ids, self._has_chats = list[Item](), False, False
        self._cells = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._read(read_lines(path, encoding, _ADVICE), bool(id_column), layout)
        except BaseException:
            self.close()
            raise

    def prompts(self, escape: Callable[[str], str]) -> Iterator[Any]:
        """One for each item, and None for a faulty one."""
        self._cells.seek(0)
        for item in self.all:
            cells = pickle.load(self._cells)
            if item.fault:
                yield None
            elif self._template is None:
                [prompt] = cells.values()
                # A chat's numbers, as in a tool's arguments, become plain ones again.
                yield json.loads(exact.dumps(prompt)) if isinstance(prompt, list) else prompt
            else:
                yield self._template.fill({k: escape(exact.as_text(v)) for k, v in cells.items()})

    def remarks(self) -> Iterator[str]:
        """On ids that will not tell the results apart."""
        first, blank, repeated = dict[str, int](), list[int](), list[str]()
        for item in self.all if self.has_ids else ():
            if not (name := exact.as_text(item.id).strip()):
                blank += [item.line] * (not item.fault)
            elif first.setdefault(name, item.line) != item.line:
                repeated.append(f"{name!r:.40} on lines {first[name]} and {item.line}")
        advice = "each row gets its own result, and --id-column names another column"
        if blank:
            yield f"{self.path}: blank ids: {len(blank)}, the first on line {blank[0]}; {advice}"
        if repeated:
            yield f"{self.path}: duplicate ids: {len(repeated)}, such as {repeated[0]}; {advice}"

    def close(self) -> None:
        self._cells.close()

    def _read(self, lines: Iterator[str], needs_id: bool, layout: Layout) -> None:
        needed = [self._id] * needs_id + (self._template.columns if self._template else [_PROMPT])
        try:
            for row in self._rows(lines, needed, layout):
                self._add(row)
        except MissingColumn as error:
            if self._template or error.name != _PROMPT:
                raise
            if not self._has_chats:
                hint = 'Give a prompt that names its columns, as in "Extract: {text}"'
                raise CommandError(f"{error}. {hint}") from None
        except OSError as error:
            raise CommandError(f"cannot write a temporary file: {error.strerror}") from None
        if not self.all:
            raise CommandError(f"{self.path} has no rows")
        for index, item in enumerate(() if self.has_ids else self.all):
            self.all[index] = item._replace(id=index + 1)

    def _rows(self, lines: Iterator[str], needed: list[str], layout: Layout) -> Iterator[Row]:
        blank, suffix = 0, Path(self.path).suffix.lower()
        while (first := next(lines, None)) is not None and not first.strip():
            blank += 1
        if first is None:
            raise CommandError(f"{self.path} is empty")
        lines, start = itertools.chain(["\n"] * blank, [first], lines), first.lstrip()[0]
        if suffix in (".csv", ".tsv") or (
            suffix not in (".jsonl", ".ndjson") and start not in "[{"
        ):
            table = Table(self.path, lines, needed, [self._id], layout)
            return table.rows(are_numbered=not table.has(self._id))
        if start == "[":
            raise CommandError(
                f"{self.path} is a JSON list; JSON Lines has one object on each line"
            )
        if any(layout):
            raise CommandError("--header-line and --quotes go with a CSV or TSV file")
        # Files that were joined keep a byte-order mark each.
        lines = (line.lstrip("\ufeff") for line in lines)
        return json_rows(self.path, lines, needed, [self._id] + [_CHAT] * (not self._template))

    def _add(self, row: Row) -> None:
        is_chat = row.cells.get(_PROMPT) is None and _CHAT in row.cells
        columns = self._template.columns if self._template else [_CHAT if is_chat else _PROMPT]
        cells = {name: row.cells[name] for name in columns if name in row.cells}
        self.has_ids |= self._id in row.cells
        self._has_chats |= isinstance(cells.get(_CHAT), list)
        name = row.cells.get(self._id)
        texts = [exact.as_text(value) for value in (name, *cells.values())]
        fault = row.fault
        if missing := [name for name in columns if name not in cells]:
            fault = fault or f"the row has no {missing[0]!r}"
        elif not any(map(str.strip, texts[1:])):
            fault = fault or f"the row has nothing in {' or '.join(map(repr, columns))}"
        self.all.append(Item(row.line, name, digest(texts, ROW), fault))
        pickle.dump(cells, self._cells)

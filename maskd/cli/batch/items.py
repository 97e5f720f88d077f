"""From rows to the work that each stands for: an id, a prompt, and a fingerprint of both."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from maskd.cli.batch.rows import MissingColumn, Row, read_rows
from maskd.cli.batch.template import Template
from maskd.cli.errors import CommandError

# Without a template, a row holds its whole prompt.
_PROMPT, _CHAT, _ID = "prompt", "messages", "id"


class Item(NamedTuple):
    line: int
    id: Any
    cells: dict[str, Any]
    # A result with this fingerprint is the answer to this row, and to no other.
    fingerprint: str
    fault: str


def read_items(
    path: str, text: str, template: Template | None, id_column: str | None, job: str
) -> list[Item]:
    """`job` is all else that an answer depends on. A row without an id gets its number."""
    ids = [id_column] if id_column else []
    if template is not None:
        rows = list(read_rows(path, text, [*template.columns, *ids], [_ID]))
    else:
        rows = _whole_prompts(path, text, ids)
    if not rows:
        raise CommandError(f"{path} has no rows")
    has_ids = any((id_column or _ID) in row.cells for row in rows)
    items, seen = [], Counter[bytes]()
    for number, row in enumerate(rows, 1):
        name = row.cells.get(id_column or _ID) if has_ids else number
        fault = row.fault or _fault(row, template.columns if template else [_whole(row.cells)])
        prompt = None if fault else prompt_of(row.cells, template, str)
        digest = hashlib.sha256(json.dumps([job, name, prompt]).encode()).digest()
        # Rows may repeat, ids and all.
        seen[digest] += 1
        digest = hashlib.sha256(b"%b%d" % (digest, seen[digest])).digest()
        fingerprint = base64.b32encode(digest[:10]).decode().lower()
        items.append(Item(row.line, name, row.cells, fingerprint, fault))
    return items


def prompt_of(
    cells: dict[str, Any], template: Template | None, escape: Callable[[str], str]
) -> Any:
    if template is not None:
        return template.fill(lambda name: escape(_text(cells[name])))
    return cells[_whole(cells)]


def _whole_prompts(path: str, text: str, ids: list[str]) -> list[Row]:
    try:
        return list(read_rows(path, text, [_PROMPT, *ids], [_CHAT, _ID]))
    except MissingColumn as error:
        try:
            rows = list(read_rows(path, text, [_CHAT, *ids], [_ID]))
        except MissingColumn:
            rows = []
        if any(isinstance(row.cells.get(_CHAT), list) for row in rows):
            return rows
        hint = '. Give a prompt that names its columns, as in "Extract: {text}"'
        raise CommandError(f"{error}{hint if repr(_PROMPT) in str(error) else ''}") from None


def _whole(cells: dict[str, Any]) -> str:
    return _CHAT if _PROMPT not in cells and _CHAT in cells else _PROMPT


def _fault(row: Row, columns: list[str]) -> str:
    if missing := [name for name in columns if name not in row.cells]:
        return f"the row has no {missing[0]!r}"
    if not any(_text(row.cells[name]).strip() for name in columns):
        return f"the row has nothing in {' or '.join(map(repr, columns))}"
    return ""


def _text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False)

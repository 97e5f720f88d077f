"""Pointing at a place in a grammar file or in a text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import maskd_client as mc

_AROUND = 60


def place_of(refusal: mc.GrammarError, spec: mc.Spec) -> dict[str, Any]:
    """The `line` that a refusal of GBNF or Lark names, and its `excerpt`. Otherwise empty."""
    import maskd_client as mc

    line = refusal._line
    if not isinstance(spec, mc.Ebnf | mc.Lark) or not 0 < line <= spec.text.count("\n") + 1:
        return {}
    return {"line": line, "excerpt": excerpt(spec.text, line, refusal._column or None)}


def excerpt(source: str, line: int, column: int | None) -> list[str]:
    """The line with its number, and a caret under the column."""
    from rich.cells import cell_len

    text, margin = source.split("\n")[line - 1], f"    {line} | "
    at = max(0, (column or 1) - 1)
    start = max(0, at - _AROUND)
    shown = "".join(c if c.isprintable() else " " for c in text[start : start + 2 * _AROUND])
    if column is None:
        return [margin + shown]
    return [margin + shown, " " * (len(margin) + cell_len(shown[: at - start])) + "^"]

"""The commands' tables and colour, drawn by rich. It is imported late: `maskd serve` needs none."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table

# Wide enough that rich never wraps or cuts a line. A terminal wraps by itself.
_WIDTH = 100_000


def console(stderr: bool = False, color: bool | None = None) -> Console:
    """Prints strings as they are, never as markup. By default only a terminal gets colour."""
    from rich.console import Console

    return Console(
        file=sys.stderr if stderr else sys.stdout,
        force_terminal=color,
        color_system="auto" if color is None else "standard" if color else None,
        no_color=False if color else None,
        width=_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )


def table(header: Sequence[str], rows: Iterable[Sequence[RenderableType]], left: int = 1) -> Table:
    """The first `left` columns are aligned to the left, and the others to the right."""
    from rich.table import Table

    result = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        result.add_column(name, justify="left" if index < left else "right")
    for row in rows:
        result.add_row(*row)
    return result


def show(*parts: RenderableType, stderr: bool = False) -> None:
    """Each string, `rich.text.Text` or table on lines of its own."""
    out = console(stderr)
    for part in parts:
        out.print(part)

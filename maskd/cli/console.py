"""The commands' tables and colour, drawn by rich. It is imported late: `maskd serve` needs none."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table

# Wide enough that rich never wraps or cuts a line. A terminal wraps by itself.
_WIDTH = 100_000
# Characters that a terminal would take as commands, or that cannot be encoded.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def console(stderr: bool = False) -> Console:
    """Prints strings as they are, never as markup. Only a terminal gets colour."""
    from rich.console import Console

    return Console(
        file=sys.stderr if stderr else sys.stdout,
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


def show_styled(lines: Iterable[tuple[str, str]]) -> None:
    """Each line in its style. It may quote a user's file."""
    out = console()
    for line, style in lines:
        out.print(inert(line), style=style)


def paint(text: str, style: str) -> str:
    """Colours a model's output without a console, which would expand its tabs."""
    from rich.color import ColorSystem
    from rich.style import Style

    return Style.parse(style).render(text, color_system=ColorSystem.STANDARD)


def tell(text: str) -> None:
    """A plain message on stderr, at once. It may quote a user's file."""
    print(inert(text), file=sys.stderr, flush=True)


def inert(text: str) -> str:
    """With control characters spelled out, but for tabs and line ends."""
    return _NOT_TEXT.sub(lambda found: found[0].encode("unicode_escape").decode(), text)

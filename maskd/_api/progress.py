"""How far a run is, on stderr: a bar on a terminal, and a line for each tenth elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def counting(total: int, done: int = 0) -> Iterator[Callable[[bool], None]]:
    """Yields what to call as each item ends, with whether it failed."""
    console, failures = Console(stderr=True), 0
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("[red]{task.description}"),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=300,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=total, completed=done)

    def count(failed: bool) -> None:
        nonlocal done, failures
        done, failures = done + 1, failures + failed
        bar.update(task, completed=done, description=f"{failures} failed" if failures else "")
        if not console.is_interactive and 10 * done // total > 10 * (done - 1) // total:
            print(f"{done} of {total}", file=sys.stderr, flush=True)

    with bar if console.is_interactive else contextlib.nullcontext():
        yield count

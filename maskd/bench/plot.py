"""The plots of the README and the manual."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

_COLOURS = {
    "unconstrained": "#666666",
    "xgrammar": "#e69f00",
    "llguidance": "#cc79a7",
    "glrmask": "#009e73",
    "maskd": "#0072b2",
}

# By batch size, a figure for each side.
Series = Mapping[int, Mapping[str, float]]


def draw(steps: dict[str, Any], path: Path) -> None:
    times = {row["batch"]: row["cpu_ms"] for row in steps["batches"]}
    labels = {"xlabel": "batch size", "ylabel": "ms (lower is better)", "yscale": "log"}
    _draw_lines(times, "{}, in process", path, title="Engine CPU time per step", **labels)


def _draw_lines(series: Series, peer_label: str, path: Path, **settings: Any) -> None:
    batches = sorted(series)
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, colour in _COLOURS.items():
        if name in series[batches[0]]:
            label = name if name in ("maskd", "unconstrained") else peer_label.format(name)
            values = [series[batch][name] for batch in batches]
            axes.plot(batches, values, "o-", color=colour, label=label, lw=1.5 + (name == "maskd"))
    axes.set(xscale="log", **settings)
    axes.set_xticks(batches, map(str, batches))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)

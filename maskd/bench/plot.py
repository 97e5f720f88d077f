"""The README's plot: engine CPU time per step, by batch size."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

_COLOURS = {
    "xgrammar": "#e69f00",
    "llguidance": "#cc79a7",
    "glrmask": "#009e73",
    "maskd": "#0072b2",
}


def draw(steps: dict[str, Any], path: Path) -> None:
    rows = sorted(steps["batches"], key=lambda row: row["batch"])
    batches = [row["batch"] for row in rows]
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, colour in _COLOURS.items():
        if name in rows[0]["cpu_ms"]:
            label = name if name == "maskd" else f"{name}, in process"
            times = [row["cpu_ms"][name] for row in rows]
            axes.loglog(batches, times, "o-", color=colour, label=label, lw=1.5 + (name == "maskd"))
    axes.set(xlabel="batch size", ylabel="ms (lower is better)", title="Engine CPU time per step")
    axes.set_xticks(batches, map(str, batches))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)

"""Draws the README's plot from the last lines of `make bench-serving`, one panel for each."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

# Each side's label and colour. A panel's speeds are relative to its first side.
_SIDES = {
    "xgrammar": ("stock xgrammar", "#e69f00"),
    "xgrammar+lookup": ("stock xgrammar, with its look-up drafter", "#666666"),
    "maskd": ("maskd", "#0072b2"),
}


def draw(panels: dict[str, dict[str, dict[str, int]]], path: Path) -> None:
    figure = Figure(figsize=(4 * len(panels), 3.6), layout="constrained")
    [row] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (title, by_load) in zip(row, panels.items(), strict=True):
        for number, (side, (label, colour)) in enumerate(_SIDES.items()):
            places = [place + 0.28 * (number - 1) for place in range(len(by_load))]
            ratios = [speeds[side] / speeds["xgrammar"] for speeds in by_load.values()]
            bars = axes.bar(places, ratios, 0.28, color=colour, label=label)
            axes.bar_label(bars, fmt="{:.2f}" if number else "", fontsize=7)
        axes.set(title=title, xlabel="requests in flight")
        axes.set_xticks(range(len(by_load)), by_load)
    row[0].set_ylabel("tokens per second, against stock")
    figure.suptitle("vLLM's engine core over a modelled H100, not a real one")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, facecolor="white")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="SVG or PNG")
    parser.add_argument("panels", nargs="+", metavar="TITLE=OUTPUT", help="a run's saved output")
    args = parser.parse_args()
    given = (panel.rpartition("=") for panel in args.panels)
    last_lines = {title: Path(output).read_text().splitlines()[-1] for title, _, output in given}
    draw({title: json.loads(line) for title, line in last_lines.items()}, args.file)


if __name__ == "__main__":
    main()

"""The benchmark's results as text."""

import io
from collections.abc import Callable
from typing import Any


def render(results: dict[str, Any]) -> str:
    sections = [write(results[name]) for name, write in _SECTIONS.items() if results.get(name)]
    return "\n\n".join(sections)


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _model(model: dict[str, Any]) -> str:
    rows = [
        [side, f"{model[side]['seconds']:.2f}", f"{model[side]['forward_passes']:.1f}"]
        for side in ("maskd", "xgrammar")
    ]
    return (
        f"Five-field extraction with {model['name']}, per prompt\n"
        + _table(["", "seconds", "forward passes"], rows)
        + f"\nxgrammar takes {model['speedup']:.2f} times as long"
    )


def _steps(steps: dict[str, Any]) -> str:
    batches = sorted(steps["batches"], key=lambda row: row["batch"])
    cpu = [
        [
            str(b["batch"]),
            *(f"{figure:.3f}" for figure in (*b["cpu_ms"].values(), b["cpu_ratio"])),
            f"{b['hit_share']:.2%}",
        ]
        for b in batches
    ]
    waits = [
        [str(b["batch"]), *(f"{w['median']:.2f} / {w['p99']:.2f}" for w in b["wait_ms"].values())]
        for b in batches
    ]
    losses = [b["batch"] for b in batches if b["cpu_ratio"] >= 1]
    wins = [b["batch"] for b in batches if b["batch"] > max(losses, default=0)]
    verdict = [f"Masking in process costs less at batch {str(losses)[1:-1]}."] if losses else []
    verdict += [f"Offloading pays from batch {wins[0]}."] if wins else []
    return (
        "Engine-process CPU per step, ms\n"
        + _table(["batch", *batches[0]["cpu_ms"], "maskd / fastest", "cache hits"], cpu)
        + f"\n{' '.join(verdict)}\n\n"
        + f"Wait left after a simulated {steps['forward_ms']:g} ms forward pass, "
        + "and for the spans before it: median / p99, ms\n"
        + _table(["batch", *batches[0]["wait_ms"]], waits)
    )


def _apply(runs: list[dict[str, Any]]) -> str:
    rows = [
        [r["transport"], str(r["batch"]), f"{r['maskd_ms']:.3f}", f"{r['xgrammar_ms']:.3f}"]
        for r in runs
    ]
    return f"Applying masks on {runs[0]['device']}, ms\n" + _table(
        ["transport", "batch", "maskd", "xgrammar"], rows
    )


def _scaling(scaling: dict[str, Any]) -> str:
    rows = [
        [f"{run['size']} {name}", f"{run['seconds']:.2f}", f"{run['megabytes']:.1f}"]
        for name, runs in scaling.items()
        for run in runs
    ]
    return "Scaling\n" + _table(["", "seconds", "added MB"], rows)


def _growth(runs: list[dict[str, Any]]) -> str:
    def cells(seconds: list[float]) -> list[str]:
        return [*(f"{1000 * each:.1f}" for each in seconds), f"{seconds[1] / seconds[0]:.1f}"]

    rows = [
        [
            run["kind"],
            str(run["sizes"][0]),
            *cells(run["compile_seconds"]),
            *cells(run["step_seconds"]),
            *(f"{each:.1f}" for each in run["megabytes"]),
        ]
        for run in runs
    ]
    header = ["", "size", "compile", "at 10x", "ratio", "all steps", "at 10x", "ratio"]
    header += ["MB", "at 10x"]
    return "Growth, in ms of CPU and MB of memory\n" + _table(header, rows)


def _grammar_files(runs: list[dict[str, Any]]) -> str:
    def cells(run: dict[str, Any]) -> list[str]:
        ours, peer = run["maskd_ms"], run["llguidance_ms"]
        compared = [f"{peer:.3f}", f"{ours / peer:.2f}"] if peer else ["-", "-"]
        return [f"{ours:.3f}", *compared, f"{run['worst_document_ms']:.2f}"]

    rows = [[run["file"], f"{run['compile_ms']:.0f}", *cells(run)] for run in runs]
    header = ["", "compile", "median mask", "llguidance", "ratio", "worst document"]
    return "Grammar files, ms of CPU\n" + _table(header, rows)


_SECTIONS: dict[str, Callable[[Any], str]] = {
    "setup": _pairs,
    "workload": _pairs,
    "model": _model,
    "steps": _steps,
    "memory": (
        "Client memory for {schemas} schemas: {states_mb:.1f} MB beside {masks_mb:.1f} MB of "
        "masks; the state cache counts {counted_mb:.1f} MB"
    ).format_map,
    "apply": _apply,
    "throughput": (
        "Masks per second: {per_worker:.0f} per worker, {bare_loop:.0f} from {backend} in a loop"
    ).format_map,
    "inline": (
        "Bytes per step inline, batch 64: {cold_bytes:.0f} cold, {warm_bytes:.0f} warm, "
        "{whole_bytes} as whole masks"
    ).format_map,
    "first_mask": (
        "First mask of a new schema, median: {maskd_ms:.1f} ms; llguidance in process "
        "{llguidance_ms:.1f} ms; a round trip {round_trip_ms:.2f} ms"
    ).format_map,
    "tools": (
        "{tools} tools, to the first mask and through one call: {cold_ms:.0f} and "
        "{cold_call_ms:.0f} ms cold, {one_changed_ms:.0f} and {one_changed_call_ms:.0f} ms with "
        "one changed; lazy xgrammar in process {xgrammar_cold_ms:.0f} and "
        "{xgrammar_cold_call_ms:.0f} ms, {xgrammar_one_changed_ms:.0f} and "
        "{xgrammar_one_changed_call_ms:.0f} ms"
    ).format_map,
    "scaling": _scaling,
    "growth": _growth,
    "grammar_files": _grammar_files,
    "substring": (
        "Compiling a substring of {characters} characters: {ms:.0f} ms; of ten times as many, "
        "{at_10x_ms:.0f} ms"
    ).format_map,
}


def _table(header: list[str], rows: list[list[str]]) -> str:
    # Imported late: `maskd serve` imports this module, and draws no table.
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, justify="right") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    plain = Console(file=(text := io.StringIO()), width=1000, color_system=None, markup=False)
    plain.print(table)
    return text.getvalue().rstrip()

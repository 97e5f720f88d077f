"""The benchmark's results as text."""

from typing import Any


def render(results: dict[str, Any]) -> str:
    sections = [", ".join(f"{name} {value}" for name, value in results["setup"].items())]
    if model := results.get("model"):
        rows = [
            [side, f"{model[side]['seconds']:.2f}", f"{model[side]['forward_passes']:.1f}"]
            for side in ("maskd", "xgrammar")
        ]
        sections.append(
            f"Five-field extraction with {model['name']}, per prompt\n"
            + _table(["", "seconds", "forward passes"], rows)
            + f"\nxgrammar takes {model['speedup']:.2f} times as long"
        )
    if steps := results.get("steps"):
        batches = steps["batches"]
        cpu = [
            [str(b["batch"])]
            + [f"{b['cpu_ms'][side]:.2f}" for side in ("maskd", "xgrammar")]
            + [f"{b['cpu_ratio']:.2f}", f"{b['cpu_ms']['maskd_jump']:.2f}"]
            for b in batches
        ]
        sections.append(
            f"Engine-process CPU per step, ms ({steps['documents']} documents, "
            f"{steps['vocab_size']} tokens, {steps['transport']})\n"
            + _table(["batch", "maskd", "xgrammar", "ratio", "maskd, jumping"], cpu)
        )
        columns = [(side, figure) for side in ("maskd", "xgrammar") for figure in ("median", "p99")]
        waits = [
            [str(b["batch"])] + [f"{b['wait_ms'][side][figure]:.2f}" for side, figure in columns]
            for b in batches
        ]
        sections.append(
            f"Wait left after a simulated {steps['forward_ms']:g} ms forward pass, ms\n"
            + _table(["batch", *map(" ".join, columns)], waits)
        )
    return "\n\n".join(sections)


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in [header, *rows])

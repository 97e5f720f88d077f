"""Prompts through `maskd generate --input`, against Outlines on the same model and batch size.

Each side is one whole program, from its start to its last result on disk: imports, loading the
model, compiling, and for maskd its private daemon. Both decode greedily in float32, with the
same linear layers. Outlines allows no line break in JSON, so maskd is also timed with that layout.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jsonschema
import psutil

from maskd.bench.extraction import MODEL, SCHEMA
from maskd.cli.console import show, table

TEMPLATE = "Extract the person as JSON. {text}"
MAX_TOKENS = 128

FIRST = ["Maria", "Tom", "Aiko", "Omar", "Lena", "Ravi", "Chloe", "Diego", "Ingrid", "Kwame"]
LAST = ["Silva", "Becker", "Tanaka", "Haddad", "Novak", "Patel", "Martin", "Rojas", "Berg"]
CITIES = ["Lisbon", "Hamburg", "Osaka", "Cairo", "Prague", "Pune", "Lyon", "San Jose", "Oslo"]
JOBS = ["nurse", "teacher", "bus driver", "chemist", "software engineer", "baker", "pilot"]
FORMS = [
    "{name}, {age}, is a {state} {job} who lives in {city}.",
    "{name} is a {state}, {age}-year-old {job} from {city}.",
    "{name}, a {state} {job} aged {age}, has a home in {city}.",
]


def documents(count: int) -> list[str]:
    rng = random.Random(0)
    return [
        rng.choice(FORMS).format(
            name=f"{rng.choice(FIRST)} {rng.choice(LAST)}",
            age=rng.randint(20, 69),
            state=rng.choice(["married", "single"]),
            job=rng.choice(JOBS),
            city=rng.choice(CITIES),
        )
        for _ in range(count)
    ]


def run_outlines(folder: Path, name: str, batch_size: int) -> None:
    import outlines
    import torch
    import transformers

    from maskd._api.kernels import prepare_for_cpu

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prepare_for_cpu(model)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    wrapped = outlines.from_transformers(model, tokenizer)
    generator: Any = outlines.Generator(wrapped, outlines.types.JsonSchema(SCHEMA))
    rows = [json.loads(line) for line in (folder / "in.jsonl").read_text().splitlines()]
    with (folder / "outlines.jsonl").open("w") as out:
        for start in range(0, len(rows), batch_size):
            prompts = [TEMPLATE.format_map(row) for row in rows[start : start + batch_size]]
            for text in generator.batch(prompts, max_new_tokens=MAX_TOKENS, do_sample=False):
                try:
                    value = json.loads(text)
                except ValueError:
                    value = None
                print(json.dumps({"value": value}), file=out, flush=True)


def timed(command: list[str], folder: Path) -> tuple[float, float]:
    """Wall and CPU seconds. The daemon's workers outlive their parents, so all are watched."""
    began, cpu = time.perf_counter(), dict[int, float]()
    # Outlines would otherwise read a compiled grammar from an earlier run.
    env = os.environ | {"OUTLINES_CACHE_DIR": str(folder / "cache")}
    process = psutil.Popen(command, env=env)
    while process.poll() is None:
        try:
            for member in [process, *process.children(recursive=True)]:
                times = member.cpu_times()
                cpu[member.pid] = times.user + times.system
        except psutil.Error:
            continue
        time.sleep(0.1)
    # maskd exits with 1 if a row failed, which the table then shows.
    if process.returncode not in (0, 1):
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - began, sum(cpu.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--outlines-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.outlines_in:
        run_outlines(args.outlines_in, args.model, args.batch_size)
        return

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lines = [json.dumps({"text": text}) + "\n" for text in documents(args.prompts)]
        (folder / "in.jsonl").write_text("".join(lines))
        (folder / "schema.json").write_text(json.dumps(SCHEMA))
        shared = [f"--model={args.model}", f"--batch-size={args.batch_size}"]
        ours = [sys.executable, "-m", "maskd", "generate", *shared, f"--max-tokens={MAX_TOKENS}"]
        ours += [f"--schema={folder}/schema.json", f"--input={folder}/in.jsonl", TEMPLATE]
        commands = {
            "maskd": [*ours, f"--output={folder}/maskd.jsonl"],
            "spaced": [*ours, f"--output={folder}/spaced.jsonl", "--whitespace=spaced"],
            "outlines": [sys.executable, __file__, *shared, f"--outlines-in={folder}"],
        }
        times = {side: timed(command, folder) for side, command in commands.items()}
        values = {
            side: [json.loads(line)["value"] for line in (folder / f"{side}.jsonl").open()]
            for side in commands
        }

    is_valid = jsonschema.Draft202012Validator(SCHEMA).is_valid
    rows = []
    for side, (wall, cpu) in times.items():
        same = sum(a == b for a, b in zip(values[side], values["outlines"], strict=True))
        speed, valid = times["outlines"][0] / wall, sum(map(is_valid, values[side]))
        rows.append([side, f"{wall:.1f}", f"{cpu:.1f}", f"{speed:.2f}", str(same), str(valid)])
    show(
        f"{args.prompts} prompts, {args.model}, batch size {args.batch_size}",
        table(["", "wall s", "CPU s", "speed", "same as Outlines", "valid"], rows),
    )


if __name__ == "__main__":
    main()

"""The time to the first mask for real tools, beside xgrammar's, with the Llama 3 vocabulary.

    python benchmarks/tools.py TOOLS.jsonl

Each line of the file has a tool's `name` and `parameters`. Each round starts a new daemon.
"""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import maskd
import maskd_client as mc
from maskd.bench import first_mask, llama3

# A daemon goes on starting processes after its first step.
_SETTLING_SECONDS = 2


def take(tools: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Where there are too few, they come again, changed so that no cache knows them."""
    taken = []
    for index, tool in enumerate(itertools.islice(itertools.cycle(tools), count)):
        name, schema = tool["name"], tool["parameters"]
        if lap := index // len(tools):
            members = schema.get("properties", {}) | {f"lap_{lap}": {"type": "string"}}
            name, schema = f"{name}_{lap}", schema | {"properties": members}
        taken.append({"type": "function", "function": {"name": name, "parameters": schema}})
    return taken


def measure(tokenizer: Any, tools: list[dict[str, Any]], family: str) -> dict[str, Any]:
    with maskd.private_daemon() as target, mc.connect(target, tokenizer) as client:
        client.step([client.open(client.compile(mc.Json()))]).wait()
        time.sleep(_SETTLING_SECONDS)
        return first_mask.of_tools(client, tokenizer, tools, family)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the first mask of a tool list.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--count", type=int, default=100, help="tools in the list")
    parser.add_argument("--skip", type=int, default=0, help="start at this line, and wrap around")
    parser.add_argument("--format", default="qwen_3", help="one that xgrammar has too")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    lines = args.file.read_text().splitlines()
    tools = take(
        [json.loads(line) for line in lines[args.skip :] + lines[: args.skip]], args.count + 1
    )
    tokenizer = llama3.load()
    rounds = [measure(tokenizer, tools, args.format) for _ in range(args.rounds)]
    print(json.dumps({key: round(statistics.median(r[key] for r in rounds)) for key in rounds[0]}))


if __name__ == "__main__":
    main()

"""Starts a daemon, and runs the comparison in vLLM's environment."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.serving import options
from maskd import private_daemon


def main() -> int:
    args, given = options.parse(), sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        if args.tokenizer is None or args.traffic is None:
            given += _defaults(args.tokenizer, args.traffic, Path(folder))
        with private_daemon() as target:
            variables = {"MASKD_TARGET": target, "PYTHONPATH": str(args.environment / "current")}
            command = [args.environment / "bin/python", "-m", "benchmarks.serving.compare"]
            return subprocess.call([*command, *given], env=os.environ | variables)


def _defaults(tokenizer_folder: Path | None, traffic_file: Path | None, folder: Path) -> list[str]:
    from transformers import AutoTokenizer

    from maskd.bench import llama3

    added = []
    if tokenizer_folder is None:
        (tokenizer := llama3.load()).save_pretrained(folder)
        # After `--`, an option that takes a list cannot take it too.
        added = ["--", str(folder)]
    else:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    if traffic_file is None:
        from benchmarks.serving import traffic

        (folder / "traffic.json").write_text(json.dumps(traffic.make("recurring", tokenizer, None)))
        added = ["--traffic", str(folder / "traffic.json"), *added]
    return added


sys.exit(main())

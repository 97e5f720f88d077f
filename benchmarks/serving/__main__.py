"""Serving throughput at a GPU's pace: maskd, vLLM's two stock backends, and no constraint."""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.serving import traffic
from maskd import private_daemon
from maskd.bench import corpus, llama3, plot


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("environment", type=Path, help="vLLM's, as scripts/engine_environment.sh makes it")
    add("--corpus", type=Path, help="schemas in MaskBench's format (default: the built-in ones)")
    add("--plot", type=Path, metavar="FILE", help="draw the throughput, as SVG or PNG")
    args, for_the_engine = parser.parse_known_args()
    cases = corpus.read_folder(args.corpus) if args.corpus else corpus.built_in()
    tokenizer = llama3.load()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        Path(folder, "traffic.pickle").write_bytes(pickle.dumps(traffic.make(tokenizer, cases)))
        with private_daemon() as target:
            variables = {"MASKD_TARGET": target, "PYTHONPATH": str(args.environment / "current")}
            command = [args.environment / "bin/python", "-m", "benchmarks.serving.compare", folder]
            status = subprocess.call([*command, *for_the_engine], env=os.environ | variables)
        if args.plot and not status:
            plot.draw_serving(pickle.loads(Path(folder, "speeds.pickle").read_bytes()), args.plot)
        return status


sys.exit(main())

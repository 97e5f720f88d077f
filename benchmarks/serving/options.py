"""The benchmark's options, which both of its processes read."""

import argparse
from pathlib import Path

DRAFTERS = ("none", "lookup", "model")
# Each side's backend for constraints, and its drafter unless --drafter gives it one.
SIDES = {
    "unconstrained": (None, "none"),
    "xgrammar": ("xgrammar", "none"),
    "llguidance": ("guidance", "none"),
    "xgrammar+lookup": ("xgrammar", "lookup"),
    "maskd": ("xgrammar", "none"),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="make bench-serving",
        description="Output tokens per second in vLLM's engine core, over a modelled GPU.",
    )
    add = parser.add_argument
    add("environment", type=Path, help="vLLM's, as scripts/engine_environment.sh makes it")
    add("tokenizer", type=Path, nargs="?", help="the traffic's, as a folder (default: Llama 3's)")
    add("--traffic", type=Path, help="default: recurring documents of the built-in schemas")
    add("--drafter", choices=DRAFTERS, default="none", help="the engine's own, on every side")
    add("--loads", type=int, nargs="+", default=[1, 16, 64], help="requests in flight")
    add("--sides", choices=SIDES, nargs="+", help="default: all that can serve it, but +lookup")
    add("--seconds", type=float, default=3, help="for each side, load and round")
    add("--rounds", type=int, default=3)
    return parser.parse_intermixed_args()

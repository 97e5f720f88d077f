"""What ten times the schema, or ten times the output, costs in CPU time and memory.

python benchmarks/growth.py --backend xgrammar --key-order any --only oneOf
"""

import argparse
import re

import transformers

from maskd.bench import growth, report
from maskd_client._api.vocabulary import read_vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how compiles and steps grow.")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", choices=["llguidance", "xgrammar"], default="")
    parser.add_argument(
        "--key-order", choices=["auto", "schema", "any"], help="default: each spec's own"
    )
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="the kinds with this in their name"
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    rig = growth.Rig(tokenizer, read_vocabulary(tokenizer))
    names = [name for name in growth.KINDS if re.search(args.only, name)]
    runs = list(growth.measure(rig, names, args.backend, args.key_order, args.rounds))
    print(report.render({"growth": runs}))
    for name in sorted(set(names) - {run["kind"] for run in runs}):
        print(f"{name}: refused")


if __name__ == "__main__":
    main()

"""Which valid values do the masks stop?

hypothesis-jsonschema makes values for each schema, and jsonschema confirms them. Objects are open
and keys come in any order, so that only the values are judged. Exits with 1 if one was stopped.

    python benchmarks/values.py --maskbench DIR --tools FILE --every 10
"""

import argparse
import contextlib
import json
import re
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import hypothesis
import hypothesis_jsonschema
import jsonschema

import maskd
import maskd_client as mc
from maskd._bytewise import bytewise_vocabulary
from maskd.bench import corpus
from maskd.cli.checking.trace import trace
from maskd.grammar.schema.dialects import standard

# Python's classes take these, and ECMA-262's do not, or the other way round.
_DISPUTED = re.compile(r"[\r\x1c-\x1f]|\n\Z|[^\x00-\x7f]")
_CLASSES = re.compile(r"\\[dDwWsS]|[.$]")


class _TooSlow(BaseException):
    """Not an Exception, which hypothesis would take for a failing example."""


def valid_values(schema: Any, count: int, seed: int) -> list[Any]:
    """Up to this many. Raises what the library raises for a schema that it cannot follow."""
    kind = jsonschema.validators.validator_for(schema)
    keywords = {"pattern": _undisputed, "multipleOf": _multiple}
    strict = jsonschema.validators.extend(kind, keywords)  # type: ignore[no-untyped-call]
    validator, found = strict(schema, format_checker=kind.FORMAT_CHECKER), []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis_jsonschema.from_schema(schema))
    def collect(value: Any) -> None:
        if validator.is_valid(value):
            found.append(value)

    with contextlib.suppress(_TooSlow):
        collect()
    return found


def _undisputed(_: Any, pattern: str, value: Any, __: Any) -> Iterator[Exception]:
    if isinstance(value, str) and (
        not re.search(pattern, value) or (_CLASSES.search(pattern) and _DISPUTED.search(value))
    ):
        yield jsonschema.ValidationError("some validator refuses it")


def _multiple(validator: Any, step: float, value: Any, _: Any) -> Iterator[Exception]:
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError("it is a multiple only in floating point")


def stopped(client: mc.Client, schema: Any, values: list[Any]) -> Iterator[str]:
    """For each value that the masks stop, the text around that place. Raises GrammarError."""
    grammar = client.compile(mc.JsonSchema(schema, extra_properties=True, key_order="any"))
    ids = {piece: token for token, piece in enumerate(client.vocabulary.tokens)}
    for value in values:
        # A whole number may have to be written without a point.
        spellings = [json.dumps(each, ensure_ascii=False) for each in (value, _whole(value))]
        rows = ([ids[bytes([byte])] for byte in text.encode()] for text in spellings)
        if not any(corpus.accepts(client, grammar, [*row, client.stop_tokens[0]]) for row in rows):
            place = trace(client, grammar, text := spellings[-1]).get("offset", len(text))
            yield f"{text[max(0, place - 60) : place]!a} then {text[place : place + 30]!a}"


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _give_up(*_: object) -> None:
    raise _TooSlow


def _schemas(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    if args.maskbench:
        yield from ((case.name, case.schema) for case in corpus.read_folder(args.maskbench))
    if args.tools:
        for tool in map(json.loads, args.tools.read_text().splitlines()):
            yield tool["name"], standard(tool["parameters"], is_tool=True)


def main() -> int:
    parser = argparse.ArgumentParser(description="Find valid values that the masks stop.")
    parser.add_argument("--maskbench", type=Path, metavar="DIR")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="a name and parameters a line")
    parser.add_argument("--first", type=int, default=0, metavar="N", help="skip N schemas")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth schema")
    parser.add_argument("--values", type=int, default=20, help="per schema")
    parser.add_argument("--seconds", type=float, default=2, help="of CPU time to make them in")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    # The timer may also go off in a finalizer, and then goes off again.
    sys.unraisablehook = lambda _: None
    signal.signal(signal.SIGVTALRM, _give_up)
    counts = Counter(dict.fromkeys(["schemas", "no values", "refused", "values", "stopped"], 0))
    with (
        maskd.private_daemon() as target,
        mc.connect(target, bytewise_vocabulary(), state_cache_bytes=0) as client,
    ):
        for name, schema in list(_schemas(args))[args.first :: args.every]:
            counts["schemas"] += 1
            try:
                try:
                    signal.setitimer(signal.ITIMER_VIRTUAL, args.seconds, 0.1)
                    values = valid_values(schema, args.values, args.seed)
                finally:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            except (Exception, _TooSlow):
                values = []
            if not values:
                counts["no values"] += 1
                continue
            try:
                places = list(stopped(client, schema, values))
            except mc.GrammarError:
                counts["refused"] += 1
                continue
            counts.update(values=len(values), stopped=len(places))
            for place in places[:3]:
                print(f"  {name}: {place}", file=sys.stderr, flush=True)
    print(", ".join(f"{key} {count}" for key, count in counts.items()))
    return bool(counts["stopped"])


if __name__ == "__main__":
    sys.exit(main())

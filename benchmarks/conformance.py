"""Does every output satisfy its schema, and how many schemas work?

Runs through the public client, beside xgrammar and llguidance alone. Exits with 1 if maskd
accepted an invalid document, or a walk went wrong.

    python -m benchmarks.conformance --maskbench DIR --suite DIR --reported FILE --walks 3
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llguidance
import llguidance.hf
import xgrammar as xgr

import maskd
import maskd_client as mc
from benchmarks import judge
from maskd._bytewise import connect_bytewise
from maskd._walks import Walker
from maskd.bench import corpus, llama3
from maskd.grammar.regular import patterns

Accepts = Callable[[list[int]], bool]

_DRAFT_TOKENS = 24


class Group(NamedTuple):
    name: str
    schema: Any
    tests: list[dict[str, Any]]


def read_groups(folder: Path) -> Iterator[Group]:
    """MaskBench has one group to a file; the test suite has a list."""
    for path in sorted(folder.glob("*.json")):
        content = json.loads(path.read_bytes())
        for group in content if isinstance(content, list) else [content]:
            name = f"{path.stem} {group.get('description', '')[:60]}".strip()
            yield Group(name, group["schema"], group["tests"])


def masks_allow(client: mc.Client, grammar: mc.Grammar, tokens: list[int]) -> bool:
    """Offers the tokens as drafts, so that each is checked against a real mask."""
    with client.open(grammar) as seq:
        for start in range(0, len(tokens), _DRAFT_TOKENS):
            draft = tokens[start : start + _DRAFT_TOKENS]
            client.step([seq], drafts=[draft]).wait()
            if seq.error is not None:
                print(f"  a sequence failed: {seq.error}", file=sys.stderr)
                return False
            try:
                seq.accept(draft)
            except mc.TokenRejected:
                return False
        return seq.finished


def compilers(
    client: mc.Client, tokenizer: Any, backend: str, options: dict[str, Any], peers: bool
) -> dict[str, Callable[[Any], Accepts]]:
    """Each raises ValueError or RuntimeError if it refuses the schema."""

    def with_maskd(schema: Any) -> Accepts:
        spec = mc.JsonSchema(schema, **options)
        grammar = client.compile(spec, backend)
        return lambda tokens: masks_allow(client, grammar, tokens)

    if not peers:
        return {"maskd": with_maskd}
    info = xgr.TokenizerInfo.from_huggingface(tokenizer)
    xgr_compiler = xgr.GrammarCompiler(info, cache_enabled=False, enable_dynamic_compilation=True)
    llg_tokenizer = llguidance.hf.from_tokenizer(tokenizer)

    def with_xgrammar(schema: Any) -> Accepts:
        grammar = xgr_compiler.compile_json_schema(json.dumps(schema), strict_mode=False)
        return lambda tokens: all(map(xgr.GrammarMatcher(grammar).accept_token, tokens))

    def with_llguidance(schema: Any) -> Accepts:
        source = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))
        start = llguidance.LLMatcher(llg_tokenizer, source, log_level=0)
        if start.is_error():
            raise ValueError(start.get_error())

        def accepts(tokens: list[int]) -> bool:
            matcher = start.deep_copy()
            return matcher.consume_tokens(tokens[:-1]) and matcher.is_accepting()

        return accepts

    return {"maskd": with_maskd, "xgrammar": with_xgrammar, "llguidance": with_llguidance}


def property_lists(schema: Any) -> Iterator[list[str]]:
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield list(schema["properties"])
    if isinstance(schema, dict | list):
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from property_lists(child)


def reordered(value: Any, lists: list[list[str]]) -> Any:
    """Each object's keys in the order of the `properties` that has most of them, then the next."""
    if isinstance(value, list):
        return [reordered(item, lists) for item in value]
    if not isinstance(value, dict):
        return value
    best = sorted(lists, key=lambda names: -len(value.keys() & names))[:3]
    keys = [key for names in best for key in names if key in value] + list(value)
    return {key: reordered(value[key], lists) for key in dict.fromkeys(keys)}


def score(
    groups: list[Group], side: str, compile_schema: Callable[[Any], Accepts], tokenizer: Any
) -> Counter[str]:
    counts = Counter(
        dict.fromkeys(["schemas", "pass", "refused", "rejects valid", "accepts invalid"], 0)
    )
    for group in groups:
        counts["schemas"] += 1
        try:
            accepts = compile_schema(group.schema)
        except (ValueError, RuntimeError) as error:
            verdict, detail = "refused", str(error)[:150]
        else:
            verdict, detail, lists = "pass", "", list(property_lists(group.schema))
            for test in sorted(group.tests, key=lambda test: not test["valid"]):
                tokens = corpus.encode(tokenizer, test["data"])
                sorted_tokens = corpus.encode(tokenizer, reordered(test["data"], lists))
                if test["valid"] and not accepts(tokens):
                    verdict = "rejects valid"
                if test["valid"]:
                    continue
                # A fixed key order could stop an invalid document for the wrong reason.
                if accepts(tokens) or (sorted_tokens != tokens and accepts(sorted_tokens)):
                    verdict, detail = "accepts invalid", json.dumps(test["data"])[:150]
        counts[verdict] += 1
        if side == "maskd" and verdict != "pass":
            print(f"  {group.name}: {verdict} {detail}", file=sys.stderr)
    return counts


def score_reported(client: mc.Client, tokenizer: Any, path: Path, backend: str) -> Counter[str]:
    kinds: dict[str, Callable[[Any], mc.Spec]] = {
        "json_schema": lambda schema: mc.JsonSchema(schema, extra_properties=True),
        "regex": mc.Regex,
        "choice": mc.Choice,
        "ebnf": mc.Ebnf,
        "structural_tag": mc.StructuralTag,
    }
    counts = Counter(right=0, wrong=0, refused=0)
    for case in map(json.loads, path.read_text().splitlines()):
        try:
            grammar = client.compile(kinds[case["kind"]](case["spec"]), backend)
        except mc.GrammarError:
            verdict = "refused"
        else:
            texts = case["accept"] + case["reject"]
            encoded = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
            passed = [
                t
                for t, ids in zip(texts, encoded, strict=True)
                if masks_allow(client, grammar, ids)
            ]
            verdict = "right" if passed == case["accept"] else "wrong"
        counts[verdict] += 1
        if verdict != "right":
            print(f"  {case['id']}: {verdict}", file=sys.stderr)
    return counts


def score_walks(
    client: mc.Client, groups: list[Group], backend: str, options: dict[str, Any], seeds: int
) -> Counter[str]:
    verdicts = ["valid", "invalid", "not judged", "failed", "cut off", "refused schemas"]
    counts = Counter(dict.fromkeys(verdicts, 0))
    walker = Walker(client)
    for group in groups:
        try:
            spec = mc.JsonSchema(group.schema, **options)
            grammar = client.compile(spec, backend)
        except mc.GrammarError:
            counts["refused schemas"] += 1
            continue
        hints = list(map(shortest_match, patterns_in(group.schema)))
        for seed in range(seeds):
            walk = walker.walk(grammar, seed, hints)
            verdict, detail = "cut off", repr(walk.text[-60:])
            if walk.error is not None:
                verdict, detail = "failed", str(walk.error)
            elif walk.valid:
                try:
                    detail = judge.violation(group.schema, json.loads(walk.text)) or ""
                    verdict = "invalid" if detail else "valid"
                except judge.CannotJudge as reason:
                    verdict, detail = "not judged", str(reason)
            counts[verdict] += 1
            if verdict != "valid":
                print(
                    f"  {group.name}, {backend}, seed {seed}: {verdict} {detail}", file=sys.stderr
                )
    return counts


def shortest_match(pattern: str) -> str:
    try:
        state, text = patterns.search(pattern), ""
    except (patterns.BadPattern, patterns.Unsupported):
        return ""
    while not state.nullable and len(text) < 200 and (edges := state.edges()):
        state = min(edges, key=lambda following: following.shortest)
        text += chr(edges[state][-1][0])
    return json.dumps(text, ensure_ascii=False)[1:]


def patterns_in(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        if isinstance(schema.get("pattern"), str):
            yield schema["pattern"]
        if isinstance(schema.get("patternProperties"), dict):
            yield from schema["patternProperties"]
    if isinstance(schema, dict | list):
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from patterns_in(child)


def main() -> int:
    parser = argparse.ArgumentParser(description="Check maskd's guarantee on public corpora.")
    parser.add_argument("--maskbench", type=Path, metavar="DIR")
    parser.add_argument("--suite", type=Path, metavar="DIR", help="JSON-Schema-Test-Suite files")
    parser.add_argument("--reported", type=Path, metavar="FILE", help="cases as JSON Lines")
    parser.add_argument("--walks", type=int, default=0, help="per MaskBench schema and backend")
    parser.add_argument("--only-walks", action="store_true")
    parser.add_argument("--backend", default="auto", help="for all but the walks, which use both")
    parser.add_argument("--key-order", choices=["auto", "schema", "any"], default="auto")
    parser.add_argument(
        "--extra-properties", action="store_true", help="as the peers read a schema"
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out the libraries alone")
    parser.add_argument("--first", type=int, default=0, metavar="N", help="skip N schemas")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth schema")
    args = parser.parse_args()
    options = {"key_order": args.key_order, "extra_properties": args.extra_properties}
    folders = {"maskbench": args.maskbench, "suite": args.suite}
    corpora = {
        k: list(read_groups(path))[args.first :: args.every] for k, path in folders.items() if path
    }
    results: dict[str, Counter[str]] = {}

    def record(name: str, counts: Counter[str]) -> None:
        results[name] = counts
        print(
            f"{name}: " + ", ".join(f"{key} {count}" for key, count in counts.items()), flush=True
        )

    with maskd.private_daemon() as target:
        if not args.only_walks:
            tokenizer = llama3.load()
            with mc.connect(target, tokenizer) as client:
                if args.reported:
                    record(
                        "reported, maskd",
                        score_reported(client, tokenizer, args.reported, args.backend),
                    )
                sides = compilers(client, tokenizer, args.backend, options, not args.no_peers)
                for side, compile_schema in sides.items():
                    for name, groups in corpora.items():
                        record(f"{name}, {side}", score(groups, side, compile_schema, tokenizer))
        if args.walks:
            with connect_bytewise(target) as client:
                for backend in ("llguidance", "xgrammar"):
                    counts = score_walks(client, corpora["maskbench"], backend, options, args.walks)
                    record(f"walks on {backend}, maskd", counts)
    faults = ("accepts invalid", "wrong", "invalid", "failed")
    return any(
        counts[f] for name, counts in results.items() if name.endswith("maskd") for f in faults
    )


if __name__ == "__main__":
    sys.exit(main())

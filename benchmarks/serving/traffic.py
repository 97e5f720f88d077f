"""Writes traffic for `make bench-serving`: requests with outputs that every side can generate.

recurring  24 schemas with 40 documents each, whose values are not in the prompt
new        every request has a schema that no side has seen
agent      recorded turns of an agent with tools, each after its real prompt
mixed      the same turns, of which every tenth is constrained
prose      unconstrained text that repeats nothing
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xgrammar as xgr

import maskd_client as mc
from maskd import private_daemon
from maskd.bench import corpus, llama3, peers, variants

KINDS = ("recurring", "new", "agent", "mixed", "prose")
_RECURRING_SCHEMAS, _DOCUMENTS_EACH, _WARM_UP_EACH = 24, 40, 5
_NEW_SCHEMAS, _WARM_UP_REQUESTS, _WARM_UP_CONVERSATIONS = 1200, 30, 6
_TOKENS = range(20, 400)
_MAX_PROMPT = 12_000
_PROMPT = [100] * 1000

Entry = tuple[str, list[list[int]]]
Request = dict[str, Any]


def make(kind: str, tokenizer: Any, source: Path | None) -> dict[str, Any]:
    """`source` is a folder of schemas in MaskBench's format, or a file of conversations."""
    if kind == "prose":
        texts = (random.Random(n).sample(range(1000, 100_000), 100 + n % 100) for n in range(600))
        requests = [_request(None, _PROMPT, [*text, tokenizer.eos_token_id]) for text in texts]
        return _traffic([], requests[:_WARM_UP_REQUESTS], requests[_WARM_UP_REQUESTS:])
    # A daemon of its own, so that the one under test has seen nothing.
    with private_daemon() as target, mc.connect(target, tokenizer, state_cache_bytes=0) as client:
        sides = _Sides(client, tokenizer)
        if kind in ("agent", "mixed"):
            if source is None:
                raise SystemExit(f"{kind} traffic needs a file of conversations")
            return _agent(sides, json.loads(source.read_text()), 10 if kind == "mixed" else 1)
        cases = _distinct(corpus.read_folder(source) if source else corpus.built_in())
        return _new(sides, cases) if kind == "new" else _recurring(sides, cases)


def _request(constraint: int | None, prompt: list[int], output: list[int]) -> Request:
    return {"constraint": constraint, "prompt": prompt, "output": output}


def _traffic(
    constraints: list[Any], warm_up: list[Request], timed: list[Request]
) -> dict[str, Any]:
    random.Random(0).shuffle(timed)
    return {"constraints": constraints, "warm_up": warm_up, "timed": timed}


def _recurring(sides: "_Sides", cases: Iterator[corpus.Case]) -> dict[str, Any]:
    entries = (
        sides.entry(case, variants.vary(case, 2 * _DOCUMENTS_EACH), _DOCUMENTS_EACH)
        for case in cases
        if sides.entry(case, case.documents, 1)
    )
    schemas, warm_up, timed = list[Any](), list[Request](), list[Request]()
    for schema, outputs in itertools.islice(filter(None, entries), _RECURRING_SCHEMAS):
        requests = [_request(len(schemas), _PROMPT, each) for each in outputs[:_DOCUMENTS_EACH]]
        schemas.append({"json": schema})
        warm_up += requests[:_WARM_UP_EACH]
        timed += requests[_WARM_UP_EACH:]
    return _traffic(schemas, warm_up, timed)


def _new(sides: "_Sides", cases: Iterator[corpus.Case]) -> dict[str, Any]:
    found = filter(None, (sides.entry(case, case.documents[:1], 1) for case in cases))
    entries = list(itertools.islice(found, _NEW_SCHEMAS))
    requests = [_request(n, _PROMPT, output) for n, (_, [output]) in enumerate(entries)]
    warm_up, timed = requests[:_WARM_UP_REQUESTS], requests[_WARM_UP_REQUESTS:]
    return _traffic([{"json": schema} for schema, _ in entries], warm_up, timed) | {"once": True}


def _agent(sides: "_Sides", recorded: dict[str, Any], constrain_every: int) -> dict[str, Any]:
    """`recorded` has a `system` prompt, `tools`, and `conversations` of OpenAI's messages."""
    tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in recorded["tools"]]
    tag = xgr.get_model_structural_tag("qwen_3", tools=tools, reasoning=False).model_dump_json()
    warm_up, timed, count = list[Request](), list[Request](), itertools.count()
    for number, messages in enumerate(recorded["conversations"]):
        prompt = sides.encode("\n".join([recorded["system"], *map(json.dumps, recorded["tools"])]))
        for message in messages:
            prompt = prompt + sides.encode(f"\n\n{message['role']}:\n")
            text = sides.encode(_as_hermes_writes(message))
            is_usable = message["role"] == "assistant" and len(prompt) < _MAX_PROMPT
            for output in sides.under_tag(tag, text) if is_usable else ():
                request = _request(None if next(count) % constrain_every else 0, prompt, output)
                (warm_up if number < _WARM_UP_CONVERSATIONS else timed).append(request)
            prompt = prompt + text
    return _traffic([{"structural_tag": tag}], warm_up, timed)


def _as_hermes_writes(message: dict[str, Any]) -> str:
    parts = [message["content"]] if message.get("content") else []
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        parts.append(f"<tool_call>\n{body}\n</tool_call>")
    return "\n".join(parts)


def _distinct(cases: list[corpus.Case]) -> Iterator[corpus.Case]:
    """Once the corpus runs out, it comes again with other names for its properties."""
    shuffled = random.Random(0).sample(cases, len(cases))
    yield from shuffled
    for number in range(_NEW_SCHEMAS):
        yield from (variants.renamed(case, number) for case in shuffled)


class _Sides:
    def __init__(self, client: mc.Client, tokenizer: Any) -> None:
        self._client, self._tokenizer = client, tokenizer
        self._llguidance = peers.Llguidance(tokenizer)
        # Whether it takes a text does not depend on the vocabulary, and a real one is slow.
        self._xgrammar = xgr.GrammarCompiler(xgr.TokenizerInfo([]))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def under_tag(self, tag: str, text: list[int]) -> list[list[int]]:
        """The output, or nothing if a side would rule it out."""
        matcher = xgr.GrammarMatcher(self._xgrammar.compile_structural_tag(tag))
        if not matcher.accept_string(self._client.vocabulary.decode(text)):
            return []
        grammar = self._client.compile(mc.StructuralTag(tag, key_order="any"), best_effort=True)
        return self._with_its_own_spans(grammar, [[*text, self._tokenizer.eos_token_id]])

    def entry(self, case: corpus.Case, documents: list[Any], at_least: int) -> Entry | None:
        encoded = [corpus.encode(self._tokenizer, document) for document in documents]
        if len(encoded := [tokens for tokens in encoded if len(tokens) in _TOKENS]) < at_least:
            return None
        try:
            start = self._llguidance.compile(case.schema)
            grammar = self._client.compile(mc.JsonSchema(case.schema))
            compiled = self._xgrammar.compile_json_schema(json.dumps(case.schema))
        except (ValueError, RuntimeError):
            return None
        decode = self._client.vocabulary.decode
        kept = [
            tokens
            for tokens in encoded
            if start().consume_tokens(tokens)
            and xgr.GrammarMatcher(compiled).accept_string(decode(tokens[:-1]))
        ]
        kept = self._with_its_own_spans(grammar, kept)
        return (json.dumps(case.schema), kept) if len(kept) >= at_least else None

    def _with_its_own_spans(
        self, grammar: mc.Grammar, documents: list[list[int]]
    ) -> list[list[int]]:
        """A recorded document cannot go on after a span that is split otherwise than it is."""
        going = [(self._client.open(grammar), tokens) for tokens in documents]
        kept = []
        while going:
            self._client.step([seq for seq, _ in going], jump=True).wait()
            still = []
            for seq, tokens in going:
                if len(log := seq.tokens) < len(tokens) and log == tokens[: len(log)]:
                    try:
                        seq.accept([tokens[len(log)]])
                    except mc.TokenRejected:
                        continue
                    if not seq.finished:
                        still.append((seq, tokens))
                    elif seq.error is None:
                        kept.append(tokens)
            going = still
        random.Random(0).shuffle(kept)
        return kept


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--source", type=Path, help="schemas (default: built in), or conversations")
    args = parser.parse_args()
    traffic = make(args.kind, llama3.load(), args.source)
    args.file.write_text(json.dumps(traffic))
    print(f"{len(traffic['timed'])} timed requests")


if __name__ == "__main__":
    main()

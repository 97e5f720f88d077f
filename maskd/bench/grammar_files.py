"""The time of a mask under GBNF and Lark files, against llguidance reading the same file.

Both run in this process, and work out a mask at every token: maskd's spans and state cache are off.
"""

import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llguidance
import llguidance.hf

from maskd.backends.base import LoadedGrammar
from maskd.backends.compile import Backends, compile_spec
from maskd.grammar.spec import Refused, Spec
from maskd.tokens.vocab import Vocab

_MAX_NESTING = 100
_ROUNDS = 3
_QUOTED_CHARACTERS = 20_000


class File(NamedTuple):
    name: str
    text: str
    documents: list[str]


_QUERY = r"""
start: "select"i column ("," column)* "from"i CNAME ("where"i test)? ";"
column: CNAME | CNAME "(" (CNAME | "*") ")"
test: value /<>|<=?|>=?|=/ value | "(" test ")" | test ("and"i | "or"i) test
value: column | SIGNED_NUMBER | ESCAPED_STRING
%import common (CNAME, SIGNED_NUMBER, ESCAPED_STRING, WS, SQL_COMMENT)
%ignore WS
%ignore SQL_COMMENT
"""
_NOTES = r"""
root ::= entry+
entry ::= "## " [^\n]{1,80} "\n" (item | quote)* "\n"
item ::= "* " ([^\n(] | "(" aside ")")+ "\n"
aside ::= ([^\n()] | "(" aside ")")*
quote ::= "> " [^\n]* "\n"
"""
BUILT_IN = [
    File(
        "query.lark",
        _QUERY,
        [
            "SELECT city, count(*) -- per city\nFROM orders\n"
            'WHERE (total >= 12.5 OR note = "a gift for a friend") AND year <> 2020;'
        ],
    ),
    File(
        "notes.gbnf",
        _NOTES,
        ["## Before the trip\n* Buy tickets (by train (not bus) if we can)\n> Travel light.\n\n"],
    ),
]


def read_folder(folder: Path) -> list[File]:
    """Each line of its cases.jsonl has a `file`, and in `accept` some texts that it matches.

    Raises ValueError.
    """
    try:
        cases = map(json.loads, (folder / "cases.jsonl").read_text("utf-8").splitlines())
        return [
            File(c["file"], (folder / c["file"]).read_text("utf-8"), c["accept"]) for c in cases
        ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder} has no grammar files with a cases.jsonl: {error}") from None


def measure(tokenizer: Any, vocab: Vocab, files: Iterable[File]) -> Iterator[dict[str, Any]]:
    """Each round compiles again, and the fastest round counts. Raises ValueError."""
    backends, peer = Backends(vocab), llguidance.hf.from_tokenizer(tokenizer)
    for file in files:
        spec = Spec("lark" if file.name.endswith(".lark") else "ebnf", file.text)
        documents = [tokenizer.encode(text, add_special_tokens=False) for text in file.documents]
        compiles, ours, theirs = [], [], []
        for _ in range(_ROUNDS):
            try:
                seconds, grammar = _load(spec, vocab, backends)
            except Refused as refusal:
                raise ValueError(f"{file.name}: {refusal}") from None
            compiles.append(seconds)
            matchers = [grammar.matcher() for _ in documents]
            pairs = zip(matchers, documents, strict=True)
            ours.append([_times(m.raw_mask, m.accept, tokens) for m, tokens in pairs])
            theirs.append(_peer_times(peer, spec, documents))
        if not all(ours[0]):
            raise ValueError(f"{file.name}: a valid document was rejected")
        # Only the documents that both take are compared.
        shared = [n for n, times in enumerate(theirs[0]) if times]
        yield {
            "file": file.name,
            "compile_ms": 1000 * min(compiles),
            "maskd_ms": _median(ours, shared or range(len(documents))),
            "llguidance_ms": _median(theirs, shared) if shared else None,
            "worst_document_ms": max(_median(ours, [n]) for n in range(len(documents))),
        }


def measure_substring(vocab: Vocab) -> dict[str, Any]:
    """The time to compile a text of numbered words, and one of ten times its length."""
    backends, sizes = Backends(vocab), (_QUOTED_CHARACTERS, 10 * _QUOTED_CHARACTERS)
    text = " ".join(f"word{n * n % 9973}" for n in range(sizes[1]))
    specs = [Spec("substring", text[:size]) for size in sizes]
    times = [1000 * min(_load(spec, vocab, backends)[0] for _ in range(_ROUNDS)) for spec in specs]
    return {"characters": sizes[0], "ms": times[0], "at_10x_ms": times[1]}


def _load(spec: Spec, vocab: Vocab, backends: Backends) -> tuple[float, LoadedGrammar]:
    began = time.process_time()
    compiled = compile_spec(spec, vocab, backends, _MAX_NESTING)
    grammar = backends[compiled.backend].load(compiled)
    return time.process_time() - began, grammar


def _peer_times(peer: llguidance.LLTokenizer, spec: Spec, documents: list[list[int]]) -> Any:
    try:
        source = llguidance.grammar_from("lark" if spec.kind == "lark" else "gbnf", spec.text)
    # Its reader of GBNF raises plain exceptions.
    except Exception:
        return [[] for _ in documents]
    start = llguidance.LLMatcher(peer, source, log_level=0)
    matchers = [start.deep_copy() for _ in documents]
    pairs = zip(matchers, documents, strict=True)
    return [_times(m.compute_bitmask, m.consume_token, tokens) for m, tokens in pairs]


def _times(
    mask: Callable[[], bytes], accept: Callable[[int], bool], tokens: list[int]
) -> list[float]:
    """In milliseconds, for each position. Empty if a token is rejected."""
    times = []
    for token in [*tokens, None]:
        began = time.thread_time()
        mask()
        times.append(1000 * (time.thread_time() - began))
        if token is not None and not accept(token):
            return []
    return times


def _median(rounds: list[list[list[float]]], documents: Iterable[int]) -> float:
    chosen = list(documents)
    return min(statistics.median(t for n in chosen for t in each[n]) for each in rounds)

"""How CPU time and memory grow with ten times the schema, or ten times the output.

It runs a compiler's and a worker's code in this process. A daemon would add its constant costs to
both sizes, and so make every ratio look better.
"""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import maskd_client as mc
from maskd._memo import forget_all
from maskd.backends.compile import Backends, compile_spec
from maskd.grammar.spec import Spec
from maskd.tokens.splitter import Splitter
from maskd.tokens.vocab import Vocab
from maskd.worker import memory
from maskd.worker.messages import Open
from maskd.worker.sequence.opening import Guides, WorkerGrammar

FACTOR = 10

_INTEGER, _BOOLEAN, _TEXT = {"type": "integer"}, {"type": "boolean"}, {"type": "string"}
_MAX_NESTING = 100
_ROUNDS = 3
# A run whose steps take this long is not repeated: noise is then a small part of it.
_LONG_SECONDS = 1
_salts = itertools.count()


class Kind(NamedTuple):
    size: int
    # Takes a size and a word for the names. Returns a schema and a document that satisfies it.
    make: Callable[[int, str], tuple[Any, Any]]
    # The tool-call format, if the schema is a tool's.
    format: str = ""
    best_effort: bool = False


def _object(names: list[str], **more: Any) -> dict[str, Any]:
    return {"type": "object", "properties": dict.fromkeys(names, _INTEGER), **more}


def _optional(n: int, word: str, **more: Any) -> tuple[Any, Any]:
    names = [f"{word}_{i}" for i in range(n)]
    return _object(names, **more), dict.fromkeys(names[::2], 1)


def _tagged(n: int, word: str) -> tuple[Any, Any]:
    def branch(i: int) -> Any:
        members = {"kind": {"const": f"{word}_{i}"}, f"field_{i}": _INTEGER}
        return {"type": "object", "properties": members, "required": list(members)}

    return {"oneOf": list(map(branch, range(n)))}, {"kind": f"{word}_7", "field_7": 1}


def _wrapped(n: int, word: str) -> tuple[Any, Any]:
    names = [f"{word}_{i}" for i in range(n)]
    branches = [_object([name], required=[name], additionalProperties=False) for name in names]
    return {"oneOf": branches}, {names[7]: 1}


def _array(items: Any, **more: Any) -> dict[str, Any]:
    return {"type": "array", "items": items, **more}


def _booleans(n: int, **more: Any) -> tuple[Any, Any]:
    return _array(_BOOLEAN, contains={"const": True}, **more), [True, False] * (n // 2)


def _prose(n: int) -> str:
    words = "the quick brown fox jumps over a lazy dog and then it runs on "
    return (words * (n // len(words) + 1))[:n]


KINDS = {
    "oneOf of consts": Kind(
        100, lambda n, w: ({"oneOf": [{"const": f"{w}_{i}"} for i in range(n)]}, f"{w}_7")
    ),
    "oneOf of ranges": Kind(
        20,
        lambda n, w: (
            {"oneOf": [_INTEGER | {"minimum": 5 * i, "maximum": 5 * i + 3} for i in range(n)]},
            7,
        ),
    ),
    "oneOf of tagged objects": Kind(50, _tagged),
    "oneOf of one-key objects": Kind(50, _wrapped),
    "oneOf of many arrays": Kind(
        20, lambda n, w: ({"oneOf": [_array({"const": f"{w}_{i}"}) for i in range(n)]}, [f"{w}_7"])
    ),
    "enum": Kind(2000, lambda n, w: ({"enum": [f"{w}_{i}" for i in range(n)]}, f"{w}_7")),
    "optional properties": Kind(300, _optional),
    "maxProperties": Kind(20, lambda n, w: _optional(n, w, maxProperties=3 * n // 4)),
    "minProperties": Kind(20, lambda n, w: _optional(n, w, minProperties=n // 2)),
    "XML tool": Kind(80, _optional, "qwen_3_coder"),
    "prefixItems": Kind(100, lambda n, w: (_array(False, prefixItems=[_INTEGER] * n), [1] * n)),
    "maxItems": Kind(200, lambda n, w: (_array(_INTEGER, maxItems=n), [1] * n)),
    "contains": Kind(60, lambda n, w: _booleans(n)),
    "contains and maxItems": Kind(60, lambda n, w: _booleans(n, maxItems=n)),
    "minContains": Kind(60, lambda n, w: _booleans(n, minContains=n // 2)),
    "maxContains": Kind(60, lambda n, w: _booleans(n, maxContains=n // 2)),
    "oneOf of two arrays": Kind(
        60, lambda n, w: ({"oneOf": [_array(_BOOLEAN), _array({"type": "null"})]}, [True] * n)
    ),
    "maxLength": Kind(2000, lambda n, w: (_TEXT | {"maxLength": n}, _prose(n))),
    "maxLength in a tool": Kind(
        2000,
        lambda n, w: ({"properties": {w: _TEXT | {"maxLength": 262_144}}}, {w: _prose(n)}),
        "qwen_3_coder",
    ),
    "uniqueItems": Kind(100, lambda n, w: (_array(_INTEGER, uniqueItems=True), list(range(n)))),
    "free-form keys": Kind(
        100, lambda n, w: ({"type": "object"}, {f"{w}_{i}": i for i in range(n)})
    ),
    "best-effort uniqueItems": Kind(
        200,
        lambda n, w: (_array(_object(["id"]), uniqueItems=True), [{"id": i} for i in range(n)]),
        best_effort=True,
    ),
}


def vocab_of(vocabulary: mc.Vocabulary) -> Vocab:
    tokens, special = list(vocabulary.tokens), frozenset(vocabulary.special_tokens)
    return Vocab(tokens, special, len(tokens), vocabulary.tokenizer_json or "")


class Rig:
    """What a compiler and a worker hold for one tokenizer."""

    def __init__(self, tokenizer: Any, vocabulary: mc.Vocabulary) -> None:
        self._vocab, self._stops = vocab_of(vocabulary), frozenset(vocabulary.stop_tokens)
        self._backends, self._splitter = Backends(self._vocab), Splitter(self._vocab)
        self._tokenizer = tokenizer

    def run(self, kind: Kind, size: int) -> tuple[float, ...]:
        """The seconds of the compile and of all steps, the count of those, and the bytes added."""
        schema, document = kind.make(size, f"name{next(_salts)}")
        source, text = json.dumps(schema), json.dumps(document)
        if kind.format:
            tools = json.dumps([{"name": "f", "parameters": schema}])
            source, text = json.dumps([tools, '"required"', False, kind.format, ""]), _xml(document)
        spec = Spec(
            "tools" if kind.format else "json_schema",
            source,
            best_effort=kind.best_effort,
            key_order="any" if kind.format else "auto",
        )
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        forget_all()
        memory.give_back()
        size_before, began = memory.resident_bytes(), time.process_time()
        compiled = compile_spec(spec, self._vocab, self._backends, _MAX_NESTING)
        grammar = WorkerGrammar(
            compiled, self._backends[compiled.backend], self._vocab, self._splitter
        )
        loaded = time.process_time()
        cursor = grammar.open(Open(self._stops), Guides(self._vocab))
        for token in [*tokens, min(self._stops)]:
            if cursor.mask_code() is None:
                cursor.raw_mask()
            if not cursor.push(token):
                raise ValueError(f"a valid document was rejected at token {len(cursor.tokens)}")
        if checker := grammar.checker:
            documents: list[tuple[str, bytes]] = []
            list(checker.find(tokens, documents))
            if violation := checker.violation(documents):
                raise ValueError(violation)
        seconds, added = time.process_time() - loaded, memory.resident_bytes() - size_before
        return loaded - began, seconds, len(tokens) + 1, added


def measure(rig: Rig) -> Iterator[dict[str, Any]]:
    """Takes the least of some rounds, at each size."""
    for name, kind in KINDS.items():
        sizes = kind.size, FACTOR * kind.size
        runs = [_repeat(partial(rig.run, kind, size)) for size in sizes]
        small, large = (list(map(min, zip(*each, strict=True))) for each in runs)
        yield {
            "kind": name,
            "sizes": sizes,
            "compile_seconds": (small[0], large[0]),
            "step_seconds": (small[1], large[1]),
            "steps": (small[2], large[2]),
            "megabytes": (small[3] / 1e6, large[3] / 1e6),
        }


def _repeat(run: Callable[[], tuple[float, ...]]) -> list[tuple[float, ...]]:
    runs = [run()]
    while len(runs) < _ROUNDS and runs[-1][1] < _LONG_SECONDS:
        runs.append(run())
    return runs


def _xml(arguments: dict[str, Any]) -> str:
    members = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{members}</function>\n</tool_call>"

"""The libraries that mask in process, each set up for the least CPU time per step.

All get maskd's layout, compile ahead of time, and run on one thread.
"""

import importlib.util
import json
from collections.abc import Callable
from typing import Any, Protocol

import llguidance
import llguidance.hf
import numpy as np
import xgrammar as xgr
from numpy.typing import NDArray

import maskd_client as mc

# Makes a new matcher.
Start = Callable[[], Any]


class Peer(Protocol):
    def compile(self, schema: Any) -> Start:
        """Raises ValueError or RuntimeError."""

    def accept(self, matchers: list[Any], tokens: list[int]) -> bool: ...

    def filler(self, matchers: list[Any], bitmask: NDArray[np.int32]) -> Callable[[], None]:
        """What fills the bitmask from whichever matchers the list then holds."""


def load(tokenizer: Any, vocabulary: mc.Vocabulary) -> dict[str, Peer]:
    peers: dict[str, Peer] = {"xgrammar": Xgrammar(tokenizer), "llguidance": Llguidance(tokenizer)}
    if importlib.util.find_spec("glrmask"):
        peers["glrmask"] = Glrmask(vocabulary)
    return peers


class Xgrammar:
    def __init__(self, tokenizer: Any) -> None:
        self._compiler = xgr.GrammarCompiler(xgr.TokenizerInfo.from_huggingface(tokenizer))
        self._batch = xgr.BatchGrammarMatcher(max_threads=1)

    def compile(self, schema: Any) -> Start:
        grammar = self._compiler.compile_json_schema(json.dumps(schema), any_whitespace=False)
        return lambda: xgr.GrammarMatcher(grammar)

    def accept(self, matchers: list[Any], tokens: list[int]) -> bool:
        return all(self._batch.batch_accept_token(matchers, tokens))

    def filler(self, matchers: list[Any], bitmask: NDArray[np.int32]) -> Callable[[], None]:
        return lambda: self._batch.batch_fill_next_token_bitmask(matchers, bitmask)


class Llguidance:
    def __init__(self, tokenizer: Any) -> None:
        slices = llguidance.LLTokenizer.json_slices()
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, slices=slices)

    def compile(self, schema: Any) -> Start:
        source = llguidance.LLMatcher.grammar_from_json_schema(
            json.dumps(schema),
            {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
        start = llguidance.LLMatcher(self._tokenizer, source, log_level=0)
        if start.is_error():
            raise ValueError(start.get_error())
        return start.deep_copy

    def accept(self, matchers: list[Any], tokens: list[int]) -> bool:
        return all(map(llguidance.LLMatcher.consume_token, matchers, tokens))

    def filler(self, matchers: list[Any], bitmask: NDArray[np.int32]) -> Callable[[], None]:
        addresses = [row.ctypes.data for row in bitmask]

        def fill() -> None:
            size = bitmask[0].nbytes
            for matcher, address in zip(matchers, addresses, strict=True):
                matcher.unsafe_compute_mask_ptr(address, size)

        return fill


class Glrmask:
    def __init__(self, vocabulary: mc.Vocabulary) -> None:
        import glrmask

        self._library, special = glrmask, set(vocabulary.special_tokens)
        self._vocab = glrmask.Vocab.from_id_to_bytes(
            {t: text for t, text in enumerate(vocabulary.tokens) if text and t not in special}
        )

    def compile(self, schema: Any) -> Start:
        grammar = self._library.Grammar.from_json_schema(json.dumps(schema))
        fastest = self._library.MaskStrategy.FAST_MASKS
        return grammar.compile(self._vocab, mask_strategy=fastest).start

    def accept(self, matchers: list[Any], tokens: list[int]) -> bool:
        return all(map(self._library.ConstraintState.commit_token, matchers, tokens))

    def filler(self, matchers: list[Any], bitmask: NDArray[np.int32]) -> Callable[[], None]:
        rows = list(bitmask)

        def fill() -> None:
            for matcher, row in zip(matchers, rows, strict=True):
                matcher.fill_mask(row)

        return fill

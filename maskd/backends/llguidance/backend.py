"""The llguidance backend."""

import dataclasses
import functools
import itertools
import json
import pickle
import re
from collections.abc import Callable, Sequence
from typing import Any

import llguidance

from maskd._memo import remember
from maskd.backends.base import Compiled, LoadedGrammar, TwoReadings
from maskd.backends.llguidance import by_id, chunks, files, pieces, writer
from maskd.backends.llguidance.lazy_tools import LazyToolGrammar
from maskd.backends.llguidance.triggers import Triggers
from maskd.grammar import cfg
from maskd.grammar.lower import LARK_LEXEME, Lowered
from maskd.grammar.spec import Refused
from maskd.tokens.vocab import Ban, MatcherGaveUp, Vocab

NAME = "llguidance"

# Left on, llguidance narrows a mask to its own split of forced bytes. Spans are the worker's job.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# Well above the defaults: the daemon has its own limits on time, and kills what passes them.
_limits = functools.partial(
    llguidance.LLParserLimits,
    max_items_in_row=20_000,
    step_lexer_fuel=5_000_000,
    step_max_items=1_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_LIMITS = functools.partial(_limits, initial_lexer_fuel=20_000_000, max_grammar_size=5_000_000)
# For a grammar that goes straight to the workers, where a slow compile cannot be killed.
_UNTRIED_LIMITS = functools.partial(_limits, initial_lexer_fuel=1_000_000, max_grammar_size=100_000)
# The lexer makes a few states for each count that an output reaches, and by default stops at
# 250,000. With a large count in the source, there must be room for the longest string.
_LARGE_COUNT = re.compile(r"[{,]\d{3,}[,}]")
_ROOM_TO_COUNT = {"max_lexer_states": 32 << 20}
_MAX_UNTRIED_BYTES = 64 << 10
# Past this size, the parts of a tool list or a tag are compiled as outputs come to them.
_MAX_EAGER_BYTES = 16 << 10
_MAX_TRIED = 4096
# Up to this many optional keys, the state cache can afford a state for each set of them.
_MAX_REMEMBERED_KEYS = 2
# Sets of tokens that llguidance allows as a whole, where it can prove them valid. These are its own
# for JSON, but without "<", which begins the markers that a tool's strings must not hold.
_SLICES = [r"[ \n\r\t]+", *[r'[^"\\<\x00-\x1F\x7F]' + count for count in ("{1,10}", "{1,30}", "+")]]
# llguidance reports no size. These fit what malloc counts for a matcher after its first mask.
_BYTES_PER_MATCHER = 80_000
_BYTES_PER_SOURCE_BYTE = {"substring": 450, "file": 55}
_USUAL_BYTES_PER_SOURCE_BYTE = 45


class _Tokenizer:
    """llguidance's end token is one past the vocabulary, since stop tokens differ by sequence.

    The two after it choose one of a grammar's readings.
    """

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, vocab: Vocab) -> None:
        self.eos_token_id = vocab.width
        self.tokens = [
            # To llguidance 0xFF marks a special token. Valid UTF-8 never holds it anyway.
            *[b"" if b"\xff" in text else text for text in vocab.tokens],
            *[b""] * (vocab.width - len(vocab.tokens)),
            *[b"<maskd end>", b"<maskd exact>", b"<maskd forgetful>"],
        ]
        self.special_token_ids = list(range(vocab.width, len(self.tokens)))

    def __call__(self, text: str) -> list[int]:
        """Never needed: llguidance encodes text only to force tokens, and forcing is off."""
        return []


class LlguidanceMatcher:
    __slots__ = ("_masked_ago", "_matcher", "ban", "can_end", "forced_bytes")

    def __init__(self, matcher: llguidance.LLMatcher, ban: Ban, masked_ago: int = 0) -> None:
        self._matcher, self.ban = matcher, ban
        # The tokens taken since its last mask.
        self._masked_ago = masked_ago
        self.can_end = matcher.is_accepting
        self.forced_bytes = matcher.compute_ff_bytes

    def accept(self, token: int) -> bool:
        # Unlike consume_token, this survives a token that is not allowed.
        if token not in self.ban.tokens and self._matcher.try_consume_tokens([token]):
            self._masked_ago += 1
            return True
        self._check()
        return False

    def accept_all(self, tokens: Sequence[int]) -> int:
        if not self.ban.tokens.isdisjoint(tokens):
            tokens = list(itertools.takewhile(lambda t: t not in self.ban.tokens, tokens))
        count = self._matcher.try_consume_tokens(list(tokens))
        self._check()
        self._masked_ago += count
        return count

    def rollback(self, n: int) -> None:
        self._matcher.rollback(n)
        self._check()
        self._masked_ago -= n
        if self._masked_ago < 0:
            # llguidance caches its last mask by the lexer's state and the number of terminals read,
            # even across a rollback. Another text could have the same key, so compute a new mask
            # now.
            self.raw_mask()

    def fork(self) -> "LlguidanceMatcher":
        return LlguidanceMatcher(self._matcher.deep_copy(), self.ban, self._masked_ago)

    def raw_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        self._masked_ago = 0
        return mask

    def captures(self) -> Sequence[tuple[str, bytes]]:
        return self._matcher.get_captures()

    def _check(self) -> None:
        """llguidance reports an error as the matcher's state, and not as an exception."""
        if self._matcher.is_error():
            raise MatcherGaveUp(_first_line(self._matcher.get_error()))


class LlguidanceGrammar:
    def __init__(self, start: Callable[[], llguidance.LLMatcher], ban: Ban) -> None:
        self._start, self._ban = start, ban

    def matcher(self) -> LlguidanceMatcher:
        return LlguidanceMatcher(self._start().deep_copy(), self._ban)


class LlguidanceBackend:
    def __init__(self, vocab: Vocab) -> None:
        tokenizer = _Tokenizer(vocab)
        self._tokenizer = llguidance.LLTokenizer(tokenizer, slices=_SLICES)  # type: ignore[arg-type]
        self._vocab = dataclasses.replace(vocab, tokens=tokenizer.tokens[: len(vocab.tokens)])
        # Built now, so that no worker's first grammar pays for it.
        self._vocab.ban(frozenset())
        self._selectors = vocab.width + 1, vocab.width + 2
        self._triggers, self._tried = Triggers(self._vocab.tokens), set[str]()

    def compile(self, lowered: Lowered, may_defer: bool) -> Compiled:
        if lowered.kind == "ebnf":
            raise Refused("llguidance's greedy lexer cannot enforce xgrammar's macros; use 'auto'")
        named, forgetful = self._vocab.special_in(lowered.mentions), False
        names_tokens, triggers = bool(lowered.tokens), tuple[bytes, ...]()
        if lowered.kind == "lark":
            captures = {part.root: part.name for part in lowered.parts if part.unenforced}
            texts = {part.name: writer.write(part.root, captures, {}) for part in lowered.parts}
            source = _source(text := self._with_token_ids(lowered.text), **texts)
            names_tokens = any(found[0].startswith("<[") for found in LARK_LEXEME.finditer(text))
        elif lowered.kind in ("file", "substring"):
            source = _source(files.write(lowered))
        elif lowered.kind == "rules":
            root = lowered.parts[0].root
            counts = [rule.counts for rule in cfg.unordered_in(root) if rule.counts.is_forgettable]
            forgetful = sum(each.named - each.required for each in counts) > _MAX_REMEMBERED_KEYS
            selectors = self._selectors if forgetful else None
            source = _source(writer.write(root, {}, chunks.cut(root), selectors))
        else:
            written = pieces.write(lowered.frame(), self._triggers.of)
            triggers = tuple(slot.trigger for slot in written.slots)
            if written.size > _MAX_EAGER_BYTES:
                compiled = self._compile_lazily(written, lowered, named)
                return dataclasses.replace(compiled, triggers=triggers)
            source = _source(written.source(range(len(written.slots))))
        # llguidance's matchers cannot be serialized, so trying one here means compiling twice.
        untried = may_defer and lowered.kind != "lark" and len(source) <= _MAX_UNTRIED_BYTES
        if not untried:
            self._try(source, lowered, forgetful)
        size = _size(len(source), lowered) + _BYTES_PER_MATCHER * forgetful
        compiled = Compiled(NAME, source.encode(), size, named, has_forgetful=forgetful)
        return dataclasses.replace(
            compiled, untried=untried, names_tokens=names_tokens, triggers=triggers
        )

    def load(self, compiled: Compiled) -> LoadedGrammar:
        limits = _UNTRIED_LIMITS if compiled.untried else _LIMITS
        ban = self._vocab.ban(compiled.named_special)

        def load(source: str) -> LoadedGrammar:
            # Copies share the lexer's states, which grow with each count that an output reaches.
            # Only a new start gives those back.
            keep: Any = remember(1) if _LARGE_COUNT.search(source) else functools.cache
            starts = keep(lambda: self._starts(source, limits, compiled.has_forgetful))
            if starts()[0].is_error():
                raise MatcherGaveUp(_first_line(starts()[0].get_error()))
            exact = LlguidanceGrammar(lambda: starts()[0], ban)
            if not compiled.has_forgetful:
                return exact
            return TwoReadings(exact, LlguidanceGrammar(lambda: starts()[1], ban))

        if compiled.payload.startswith(b"{"):
            grammar = load(compiled.payload.decode())
            return by_id.ByIdGrammar(grammar) if compiled.names_tokens else grammar
        written = pickle.loads(compiled.payload)
        return LazyToolGrammar(written, self._vocab.tokens, lambda text: load(_source(text)))

    def _compile_lazily(
        self, written: pieces.Pieces, lowered: Lowered, named: frozenset[int]
    ) -> Compiled:
        """Leaves the parts for workers to compile later. Any that could fail is tried now, once."""
        if lowered.kind != "tools":
            self._try(_source(written.source(())), lowered)
        if len(self._tried) > _MAX_TRIED:
            self._tried.clear()
        source, names = written.trial(self._tried)
        if names:
            self._try(_source(source), lowered)
            self._tried.update(names)
        # The variants that a worker holds add up to about twice the whole.
        size = 2 * _size(written.size, lowered)
        return Compiled(NAME, pickle.dumps(written), size, named)

    def _try(self, source: str, lowered: Lowered, has_forgetful: bool = False) -> None:
        if (matcher := self._starts(source, _LIMITS, has_forgetful)[0]).is_error():
            raise Refused(f"bad {lowered.kind}: {matcher.get_error().strip()[:1000]}")

    def _with_token_ids(self, text: str) -> str:
        """llguidance is not told which tokens are special, so it cannot look their names up."""
        ids = {self._vocab.tokens[t].decode(errors="replace"): t for t in self._vocab.special}
        return LARK_LEXEME.sub(lambda m: f"<[{ids[m[0]]}]>" if m[0] in ids else m[0], text)

    def _starts(
        self, source: str, limits: Callable[..., llguidance.LLParserLimits], has_forgetful: bool
    ) -> list[llguidance.LLMatcher]:
        """A matcher for each reading."""
        room = _ROOM_TO_COUNT if _LARGE_COUNT.search(source) else {}
        matchers = [
            llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=limits(**room))
        ]
        if has_forgetful:
            matchers.append(matchers[0].deep_copy())
            for matcher, selector in zip(matchers, self._selectors, strict=True):
                matcher.consume_token(selector)
        # Some errors show only now. Every copy also gets the tables that this builds.
        matchers[0].compute_bitmask()
        return matchers


def _size(source_bytes: int, lowered: Lowered) -> int:
    factor = _BYTES_PER_SOURCE_BYTE.get(lowered.kind, _USUAL_BYTES_PER_SOURCE_BYTE)
    return _BYTES_PER_MATCHER + factor * source_bytes


def _source(main: str, **others: str) -> str:
    texts = {"main": main, **others}
    grammars = [{"name": name, "lark_grammar": text + _OPTIONS} for name, text in texts.items()]
    return json.dumps({"grammars": grammars})


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]

"""The xgrammar backend."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from maskd.backends.base import Compiled
from maskd.backends.xgrammar import normal_form, writer
from maskd.backends.xgrammar.library import xgr
from maskd.grammar import cfg
from maskd.grammar.lower import LARK_LEXEME, Lowered
from maskd.grammar.parts import Part
from maskd.grammar.spec import Problem, Refused
from maskd.grammar.tags.lower import PART
from maskd.tokens.vocab import Ban, Vocab

NAME = "xgrammar"

# Compiles share the masks of common rules, such as a JSON string, through this cache.
_RULE_CACHE_BYTES = 64 << 20
# That limit counts masks alone, and a small rule's entry takes many times as much. So the cache
# is also replaced after this many compiles.
_MAX_CACHED_COMPILES = 256
# The serialized form grows with the square of the rules. Past this many, workers get the source
# and compile it again, now that it is known to be safe.
_BYTES_PER_GRAMMAR = 36_000
_MAX_SERIALIZED_RULES = 200
# xgrammar's search for forced text cannot be stopped, and its time grows with the square of the
# text's length.
_MAX_FORCED_CHARS = 8192
_PLACE = re.compile(r"line (\d+), column (\d+)")
_SOURCE_LOCATION = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


class XgrammarMatcher:
    __slots__ = ("_has_spans", "_matcher", "ban", "can_end", "rollback")

    def __init__(self, matcher: xgr.GrammarMatcher, ban: Ban, has_spans: bool) -> None:
        self._matcher, self.ban, self._has_spans = matcher, ban, has_spans
        self.rollback = matcher.rollback
        self.can_end = matcher.is_completed

    def accept(self, token: int) -> bool:
        return token not in self.ban.tokens and self._matcher.accept_token(token)

    def accept_all(self, tokens: Sequence[int]) -> int:
        return len(list(itertools.takewhile(self.accept, tokens)))

    def fork(self) -> XgrammarMatcher:
        return XgrammarMatcher(self._matcher.fork(), self.ban, self._has_spans)

    def raw_mask(self) -> bytes:
        mask = np.empty_like(self.ban.usable)
        self._matcher.fill_next_token_bitmask(mask)
        return mask.tobytes()

    def forced_bytes(self) -> bytes:
        return self._matcher.find_jump_forward_string().encode() if self._has_spans else b""

    def captures(self) -> Sequence[tuple[str, bytes]]:
        return self._matcher.get_captures()


class XgrammarGrammar:
    def __init__(self, compiled: xgr.CompiledGrammar, ban: Ban, has_spans: bool) -> None:
        self._compiled, self._ban, self._has_spans = compiled, ban, has_spans

    def matcher(self) -> XgrammarMatcher:
        return XgrammarMatcher(xgr.GrammarMatcher(self._compiled), self._ban, self._has_spans)


class XgrammarBackend:
    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        # Stop tokens differ by sequence, so the worker adds them to each mask itself.
        self._info = xgr.TokenizerInfo(vocab.tokens, vocab_size=vocab.width, stop_token_ids=[])
        self._compiler, self._compiles = self._new_compiler(), itertools.count(1)

    def compile(self, lowered: Lowered, may_defer: bool) -> Compiled:
        kind, source = self._source(lowered)
        try:
            compiled = self._compile(kind, source)
        except RecursionError:
            raise
        except (RuntimeError, ValueError, TypeError) as error:
            reason = _SOURCE_LOCATION.sub("", str(error)).strip()
            if reason == "std::bad_alloc":
                raise MemoryError from None
            problem = Problem(f"bad {lowered.kind.replace('_', ' ')}: {reason}")
            # Any other text that it reads is not the user's.
            if lowered.kind in ("ebnf", "lark") and (place := _PLACE.search(reason)):
                problem = problem._replace(line=int(place[1]), column=int(place[2]))
            raise Refused(problem) from error
        outline = _finite_outline(compiled.grammar)
        named = self._named_special(outline, lowered)
        if len(outline.needs) <= _MAX_SERIALIZED_RULES:
            kind, source = "compiled", compiled.serialize_json()
        has_spans = normal_form.longest_forced_text(str(compiled.grammar)) <= _MAX_FORCED_CHARS
        payload = f"{kind} {source}".encode()
        # xgrammar counts only its masks, and its serialized form is nearer to what the rest takes.
        size = _BYTES_PER_GRAMMAR + max(compiled.memory_size_bytes, len(payload))
        return Compiled(NAME, payload, size, named, has_spans=has_spans)

    def load(self, compiled: Compiled) -> XgrammarGrammar:
        kind, _, source = compiled.payload.decode().partition(" ")
        ban = self._vocab.ban(compiled.named_special)
        return XgrammarGrammar(self._compile(kind, source), ban, compiled.has_spans)

    def _new_compiler(self) -> xgr.GrammarCompiler:
        return xgr.GrammarCompiler(self._info, max_threads=1, cache_limit_bytes=_RULE_CACHE_BYTES)

    def _compile(self, kind: str, source: str) -> xgr.CompiledGrammar:
        if kind == "compiled":
            return xgr.CompiledGrammar.deserialize_json(source, self._info)
        if next(self._compiles) % _MAX_CACHED_COMPILES == 0:
            # Not `clear_cache`, since another thread may be compiling.
            self._compiler = self._new_compiler()
        # Never compile an xgr.Grammar: the cache prints and rereads it, and that garbles a
        # non-ASCII letter before a hexadecimal digit, as in "größe".
        match kind:
            case "lark":
                return self._compiler.compile_lark(source)
            case "structural_tag":
                return self._compiler.compile_structural_tag(source)
        return self._compiler.compile_grammar(source)

    def _source(self, lowered: Lowered) -> tuple[str, str]:
        if lowered.kind == "lark" and lowered.parts:
            raise Refused("xgrammar cannot enforce %json in Lark exactly; use 'auto'")
        if lowered.kind in ("tools", "substring"):
            frame = lowered.frame()
            try:
                return "ebnf", writer.write(frame.whole(), frame.captures)
            except Refused:
                # One by one, so that the refusal names the tool.
                for part in lowered.parts:
                    _write(part)
                raise
        texts = {part.name: _write(part) for part in lowered.parts}
        if lowered.kind == "structural_tag":
            return lowered.kind, json.dumps(_put_back(lowered.tag, texts))
        return ("ebnf", texts[""]) if lowered.kind == "rules" else (lowered.kind, lowered.text)

    def _named_special(self, outline: normal_form.Outline, lowered: Lowered) -> frozenset[int]:
        if lowered.kind in ("rules", "tools", "substring"):
            return self._vocab.special_in(lowered.mentions)
        # A token that is only excluded is not named.
        styles = {part.style.mentions for part in lowered.parts}
        named = self._vocab.special_in("\n".join([*outline.literals, *styles]))
        return named | (self._vocab.special & outline.token_ids)


def _write(part: Part) -> str:
    # A rule of its own, since the part's root may recur within it.
    whole = cfg.Rule([(part.root,)])
    try:
        return writer.write(whole, {whole: part.name} if part.unenforced and part.name else {})
    except Refused as refusal:
        raise Refused(refusal.problem._replace(tool=part.tool)) from None


def read_lark(text: str) -> cfg.Rule:
    """Reads Lark into rules over characters. Raises Refused."""
    if "\0" in text:
        raise Refused("the grammar holds a raw NUL character; write it as an escape")
    try:
        return normal_form.read(str(xgr.Grammar.from_lark(text)))
    except (RuntimeError, UnicodeError) as error:
        raise Refused(f"bad lark: {_SOURCE_LOCATION.sub('', str(error)).strip()}") from None
    except Refused:
        raise Refused("bad lark: a tool's input takes no tokens, attributes or %json") from None


def print_normal_form(lowered: Lowered) -> str:
    """Takes EBNF or Lark that has compiled."""
    read = xgr.Grammar.from_lark if lowered.kind == "lark" else xgr.Grammar.from_ebnf
    return str(read(lowered.text))


def refuse_endless_lark(text: str) -> None:
    """Refuses a rule that can never end. llguidance would compile it, so xgrammar checks."""
    stand_ins = LARK_LEXEME.sub(lambda found: '"x"' if found[0][0] in "<@" else found[0], text)
    try:
        grammar = xgr.Grammar.from_lark(stand_ins)
    except (RuntimeError, UnicodeError):
        return
    _finite_outline(grammar)


def _finite_outline(grammar: xgr.Grammar) -> normal_form.Outline:
    outline = normal_form.outline(str(grammar))
    # The search for forced bytes would never return from such a rule.
    if rule := normal_form.endless_rule(outline):
        raise Refused(
            f"the rule {rule!r} can never finish: every way through it recurses; "
            "make the recursion optional"
        )
    return outline


def _put_back(node: Any, texts: dict[str, str]) -> Any:
    if isinstance(node, list):
        return [_put_back(item, texts) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == PART and node.get("name") in texts:
        return {"type": "grammar", "grammar": texts[node["name"]]}
    return {key: _put_back(value, texts) for key, value in node.items()}

"""The xgrammar backend."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgrammar as xgr

from maskd.backends import ebnf, ebnf_writer
from maskd.backends.base import Bitmask, Compiled, Vocab, bitmask_of
from maskd.grammar.lower import Lowered
from maskd.grammar.spec import Refused
from maskd.grammar.tags import PART

NAME = "xgrammar"

# Compiles share the masks of common rules, such as a JSON string, through this cache.
_RULE_CACHE_BYTES = 64 << 20
_SOURCE_LOCATION = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


class XgrammarMatcher:
    __slots__ = ("_grammar", "_matcher", "can_end", "rollback")

    def __init__(self, grammar: "XgrammarGrammar", matcher: xgr.GrammarMatcher) -> None:
        self._grammar, self._matcher = grammar, matcher
        self.rollback = matcher.rollback
        self.can_end = matcher.is_completed

    def accept(self, token: int) -> bool:
        return token not in self._grammar.banned and self._matcher.accept_token(token)

    def fork(self) -> "XgrammarMatcher":
        return XgrammarMatcher(self._grammar, self._matcher.fork())

    def fill(self, mask: Bitmask) -> None:
        self._matcher.fill_next_token_bitmask(mask)
        mask &= self._grammar.usable

    def forced_bytes(self) -> bytes:
        return self._matcher.find_jump_forward_string().encode()

    def captures(self) -> Sequence[tuple[str, bytes]]:
        return self._matcher.get_captures()


class XgrammarGrammar:
    """xgrammar treats a special token as its text, so those not named are banned here."""

    def __init__(self, compiled: xgr.CompiledGrammar, banned: frozenset[int], width: int) -> None:
        self._compiled = compiled
        self.banned = banned
        usable = np.ones(width, np.bool_)
        usable[list(banned)] = False
        self.usable = bitmask_of(usable)

    def matcher(self) -> XgrammarMatcher:
        return XgrammarMatcher(self, xgr.GrammarMatcher(self._compiled))


class XgrammarBackend:
    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        # Stop tokens differ by sequence, so the worker adds them to each mask itself.
        self._info = xgr.TokenizerInfo(vocab.tokens, vocab_size=vocab.width, stop_token_ids=[])
        self._compiler = xgr.GrammarCompiler(
            self._info, max_threads=1, cache_limit_bytes=_RULE_CACHE_BYTES
        )
        self._never = vocab.special | set(self._info.special_token_ids)

    def compile(self, lowered: Lowered) -> Compiled:
        try:
            compiled = self._compile(lowered)
        except RecursionError:
            raise
        except (RuntimeError, ValueError, TypeError) as error:
            reason = _SOURCE_LOCATION.sub("", str(error)).strip()
            raise Refused(f"bad {lowered.kind.replace('_', ' ')}: {reason}") from error
        outline = ebnf.outline(str(compiled.grammar))
        # The search for forced bytes would never return from such a rule.
        if rule := ebnf.endless_rule(outline):
            raise Refused(
                f"the rule {rule!r} can never finish: every way through it recurses; "
                "make the recursion optional"
            )
        named = self._named_special(outline) if lowered.may_name_special else frozenset()
        return Compiled(NAME, compiled.serialize_json().encode(), compiled.memory_size_bytes, named)

    def load(self, compiled: Compiled) -> XgrammarGrammar:
        loaded = xgr.CompiledGrammar.deserialize_json(compiled.payload.decode(), self._info)
        named = compiled.named_special
        banned = self._never - named if named else self._never
        return XgrammarGrammar(loaded, banned, self._vocab.width)

    def _compile(self, lowered: Lowered) -> xgr.CompiledGrammar:
        # Never from an xgr.Grammar: the cache prints and rereads one, and that garbles a
        # non-ASCII letter before a hexadecimal digit, as in "größe".
        if "\0" in lowered.text:
            raise Refused("the grammar holds a raw NUL character; write it as an escape")
        if lowered.kind == "ebnf":
            return self._compiler.compile_grammar(lowered.text)
        if lowered.kind == "lark":
            if lowered.parts:
                raise Refused("xgrammar cannot enforce %json in Lark exactly; use 'auto'")
            return self._compiler.compile_lark(lowered.text)
        texts = {}
        for part in lowered.parts:
            try:
                texts[part.name] = ebnf_writer.write(
                    part.root, part.name if part.unenforced else ""
                )
            except Refused as refusal:
                raise Refused(refusal.problem._replace(tool=part.tool)) from None
        if lowered.kind == "rules":
            return self._compiler.compile_grammar(texts[""])
        return self._compiler.compile_structural_tag(json.dumps(_put_back(lowered.tag, texts)))

    def _named_special(self, outline: ebnf.Outline) -> frozenset[int]:
        text = b"\xff".join(literal.encode(errors="replace") for literal in outline.literals)
        return frozenset(
            token
            for token in self._vocab.special
            if (name := self._vocab.tokens[token]) and (token in outline.token_ids or name in text)
        )


def _put_back(node: Any, texts: dict[str, str]) -> Any:
    if isinstance(node, list):
        return [_put_back(item, texts) for item in node]
    if not isinstance(node, dict) or "json_schema" in node:
        return node
    if node.get("type") == PART and node.get("name") in texts:
        return {"type": "grammar", "grammar": texts[node["name"]]}
    return {key: _put_back(value, texts) for key, value in node.items()}

"""The xgrammar backend."""

import json
import re

import numpy as np
import xgrammar as xgr

from maskd.backends import ebnf
from maskd.backends.base import Bitmask, Compiled, Vocab, bitmask_of
from maskd.grammar import schema
from maskd.grammar.spec import Refused, Spec

NAME = "xgrammar"

# Compiles share the masks of common rules, such as a JSON string, through this cache.
_RULE_CACHE_BYTES = 64 << 20
_MAX_WHITESPACE = 32
_SEPARATORS = {"spaced": (", ", ": "), "compact": (",", ":")}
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

    def compile(self, spec: Spec) -> Compiled:
        try:
            compiled = self._compile(spec)
        except RecursionError:
            raise
        except (RuntimeError, ValueError, TypeError) as error:
            reason = _SOURCE_LOCATION.sub("", str(error)).strip()
            raise Refused(f"bad {spec.kind.replace('_', ' ')}: {reason}") from error
        outline = ebnf.outline(str(compiled.grammar))
        # The search for forced bytes would never return from such a rule.
        if rule := ebnf.endless_rule(outline):
            raise Refused(
                f"the rule {rule!r} can never finish: every way through it recurses; "
                "make the recursion optional"
            )
        # JSON is text throughout: a constant that looks like a special token is spelled out.
        named = frozenset() if spec.kind == "json_schema" else self._named_special(outline)
        return Compiled(NAME, compiled.serialize_json().encode(), compiled.memory_size_bytes, named)

    def load(self, compiled: Compiled) -> XgrammarGrammar:
        loaded = xgr.CompiledGrammar.deserialize_json(compiled.payload.decode(), self._info)
        named = compiled.named_special
        banned = self._never - named if named else self._never
        return XgrammarGrammar(loaded, banned, self._vocab.width)

    def _compile(self, spec: Spec) -> xgr.CompiledGrammar:
        # Never from an xgr.Grammar: the cache prints and rereads one, and that garbles a
        # non-ASCII letter before a hexadecimal digit, as in "größe".
        if "\0" in spec.text:
            raise Refused("the grammar holds a raw NUL character; write it as an escape")
        compiler = self._compiler
        match spec.kind:
            case "json_schema":
                flexible = spec.whitespace == "flexible"
                return compiler.compile_json_schema(
                    json.dumps(schema.lower(spec.text, spec.extra_properties)),
                    any_whitespace=flexible,
                    separators=_SEPARATORS.get(spec.whitespace),
                    max_whitespace_cnt=_MAX_WHITESPACE if flexible else None,
                    strict_mode=False,
                )
            case "regex":
                return compiler.compile_regex(spec.text)
            case "choice":
                if not spec.choices:
                    raise Refused("a choice needs at least one string")
                return compiler.compile_grammar(ebnf.choice(spec.choices))
            case "ebnf":
                return compiler.compile_grammar(spec.text)
            case "lark":
                return compiler.compile_lark(spec.text)
            case "structural_tag":
                schema.read_json(spec.text, "structural tag")
                return compiler.compile_structural_tag(spec.text)

    def _named_special(self, outline: ebnf.Outline) -> frozenset[int]:
        text = b"\xff".join(literal.encode(errors="replace") for literal in outline.literals)
        return frozenset(
            token
            for token in self._vocab.special
            if (name := self._vocab.tokens[token]) and (token in outline.token_ids or name in text)
        )

"""Compiling a grammar with the first backend that can enforce it."""

import dataclasses
import sys
import threading
from collections.abc import Callable, Mapping

from maskd.backends import no_repeats, steering
from maskd.backends.base import Backend, Check, Compiled
from maskd.backends.llguidance import backend as llguidance
from maskd.backends.xgrammar import backend as xgrammar
from maskd.grammar import cfg, nesting
from maskd.grammar.lower import Lowered, lower
from maskd.grammar.route import route
from maskd.grammar.spec import Refused, Spec
from maskd.grammar.tools.lower import Setting
from maskd.tokens.vocab import Vocab

_MAX_CACHED_SUBSTRING = 2000
_BACKENDS: dict[str, Callable[[Vocab], Backend]] = {
    llguidance.NAME: llguidance.LlguidanceBackend,
    xgrammar.NAME: xgrammar.XgrammarBackend,
}


class Backends(dict[str, Backend]):
    """The backends. Each is set up when it is first needed, which takes up to a second."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab, self._lock = vocab, threading.Lock()

    def __missing__(self, name: str) -> Backend:
        with self._lock:
            if name not in self:
                self[name] = _BACKENDS[name](self._vocab)
        return self[name]


def lower_again(spec: Spec, vocab: Vocab) -> Lowered:
    """What its backend was given, for a grammar that has compiled. Raises Refused."""
    if spec.kind == "substring" and len(spec.text) > _MAX_CACHED_SUBSTRING:
        raise Refused("the substring's source is too long for the state cache")
    return _lower(spec, vocab, sys.maxsize)


def _lower(spec: Spec, vocab: Vocab, max_nesting: int) -> Lowered:
    def is_special(text: str) -> bool:
        return any(vocab.tokens[token] == text.encode() for token in vocab.special)

    nesting.check(spec, max_nesting)
    setting = Setting(max_nesting, is_special, xgrammar.read_lark, vocab)
    plain = dataclasses.replace(spec, plain_rules=True)
    lowered = lower(plain if spec.kind == "lark" else spec, setting)
    if lowered.kind == "structural_tag":
        try:
            frame = lowered.frame()
        except Refused:
            # Only xgrammar can follow this tag, so nothing can be enforced beside it.
            return lower(plain, setting)
        if any(cfg.unordered_in(part.root) for part in lowered.parts):
            return lowered._replace(calls=frame)
    return lowered


def compile_spec(
    spec: Spec,
    vocab: Vocab,
    backends: Mapping[str, Backend],
    max_nesting: int,
    may_defer: bool = False,
) -> Compiled:
    """Raises Refused, with the reason of the backend that was tried first."""
    lowered = _lower(spec, vocab, max_nesting)
    try:
        return _compile(spec, lowered, vocab, backends, may_defer)
    except Refused as refusal:
        if not lowered.foreign:
            raise
        reason = f"{refusal.problem.reason} ({lowered.foreign})"
        line = refusal.problem.line or lowered.foreign.line
        raise Refused(refusal.problem._replace(reason=reason, line=line)) from None


def _compile(
    spec: Spec, lowered: Lowered, vocab: Vocab, backends: Mapping[str, Backend], may_defer: bool
) -> Compiled:
    if lowered.kind == "lark":
        xgrammar.refuse_endless_lark(lowered.text)
    inexact = [part for part in lowered.parts if part.unenforced]
    refusals = []
    for name in route(lowered, spec.backend):
        # xgrammar's own reading of a tag allows more than the rules that narrow it.
        as_rules = lowered.calls and name == xgrammar.NAME
        try:
            source = lowered._replace(kind="tools") if as_rules else lowered
            compiled = backends[name].compile(source, may_defer)
        except Refused as refusal:
            refusals.append(refusal)
            continue
        if spec.steerable:
            compiled = steering.prepare(compiled, lowered, vocab)
        return dataclasses.replace(
            no_repeats.prepare(compiled, lowered),
            unenforced=tuple(problem for part in inexact for problem in part.unenforced),
            checks=tuple(Check(p.name, p.schema, p.tool, p.style.name) for p in inexact),
            is_own_reading=name == xgrammar.NAME and source.kind == "structural_tag",
            holds_layout=compiled.has_spans and _holds_layout(spec, lowered),
        )
    raise refusals[0]


def _holds_layout(spec: Spec, lowered: Lowered) -> bool:
    """Not beside a regex, raw text or a grammar file's rules, which may only look like JSON."""
    is_json = all(part.has_schema and part.style.syntax == "json" for part in lowered.parts)
    has_json = spec.kind in ("json_schema", "tools", "structural_tag") and bool(lowered.parts)
    return spec.whitespace == "auto" and has_json and is_json

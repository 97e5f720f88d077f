"""Compiling a grammar with the first backend that can enforce it."""

import dataclasses
from collections.abc import Mapping

from maskd.backends import steering
from maskd.backends.base import Backend, Check, Compiled
from maskd.backends.llguidance import backend as llguidance
from maskd.backends.xgrammar import backend as xgrammar
from maskd.backends.xgrammar import tool_formats
from maskd.grammar import nesting
from maskd.grammar.lower import lower
from maskd.grammar.route import route
from maskd.grammar.spec import Refused, Spec
from maskd.tokens.vocab import Vocab


def load_backends(vocab: Vocab) -> dict[str, Backend]:
    return {
        llguidance.NAME: llguidance.LlguidanceBackend(vocab),
        xgrammar.NAME: xgrammar.XgrammarBackend(vocab),
    }


def compile_spec(
    spec: Spec, vocab: Vocab, backends: Mapping[str, Backend], max_nesting: int
) -> Compiled:
    """Raises Refused, with the reason of the backend that was tried first."""
    if spec.kind == "tools":
        spec = tool_formats.to_structural_tag(spec)
    nesting.check(spec, max_nesting)
    lowered = lower(spec)
    if lowered.kind == "lark":
        xgrammar.refuse_endless_lark(lowered.text)
    inexact = [part for part in lowered.parts if part.unenforced]
    refusals = []
    for name in route(lowered, spec.backend):
        try:
            compiled = backends[name].compile(lowered)
        except Refused as refusal:
            refusals.append(refusal)
            continue
        if spec.steerable:
            compiled = steering.prepare(compiled, lowered, vocab)
        return dataclasses.replace(
            compiled,
            unenforced=tuple(problem for part in inexact for problem in part.unenforced),
            checks=tuple(Check(part.name, part.schema, part.tool) for part in inexact),
        )
    raise refusals[0]

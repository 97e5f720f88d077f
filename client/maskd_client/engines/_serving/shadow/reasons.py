"""Why the masks stopped an output, and where in its schema or its tools."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import maskd_client as mc
from maskd_client.engines._serving.shadow import places
from maskd_client.engines._serving.shadow.places import LAYOUT, MALFORMED, VALUE
from maskd_client.engines._serving.shadow.walk import Walk, Walker

# The most that a format writes between a tool's name and the brace of its arguments.
_MAX_GAP = 80
# This much after the last allowed token tells one grammar from another.
_LOOKAHEAD = 64
_MAX_MENTIONS = 16


class Reason(NamedTuple):
    reason: str
    # A JSON pointer into the schema, which for a call is that of the tool's parameters.
    pointer: str | None = None
    tool: str | None = None


class _Part(NamedTuple):
    """A schema of a grammar, and the text that comes shortly before its values."""

    trigger: str
    schema: Any


def explain(walker: Walker, spec: mc.Spec, grammar: mc.Grammar, walk: Walk) -> Reason:
    done = sum(len(walker.spell(token)) for token in walk.taken)
    ahead = walk.text[done : done + _LOOKAHEAD]
    valid = walker.valid_bytes(grammar, walk.taken, ahead)
    found = _locate(spec, walk.text, done + valid)
    masked = walker.spell(walk.masked or 0)
    if ahead and valid >= min(len(masked), len(ahead)):
        # The grammar takes this text, so something else masked its token.
        where = _locate(spec, walk.text, done) or Reason(MALFORMED)
        if walk.masked in walker.client.vocabulary.special_tokens:
            return where._replace(reason="special_token")
        is_spacing = grammar.min_tokens is None or re.search(rb"[\t\n\r]|  |^\s*$", masked)
        return where._replace(reason=LAYOUT if is_spacing else "token_budget")
    if found is not None:
        return found
    if isinstance(spec, mc.Tools):

        def goes_further(variant: mc.Spec) -> bool:
            with contextlib.suppress(mc.GrammarError):
                compiled = walker.client.compile(variant, tenant=grammar._tenant)
                return walker.valid_bytes(compiled, walk.taken, ahead) > valid
            return False

        return _by_loosening(spec, walk.text[: done + valid], goes_further)
    if isinstance(spec, mc.StructuralTag):
        return Reason(MALFORMED)
    return Reason(VALUE, "" if isinstance(spec, mc.JsonSchema) else None)


def _locate(spec: mc.Spec, text: bytes, offset: int) -> Reason | None:
    """None unless the offset is within JSON that one of the grammar's schemas describes."""
    has_order = getattr(spec, "key_order", "") != "any"
    parts = list(_parts(spec))
    for start, part in _mentions(parts, text[:offset]):
        gap, brace, _ = text[start : start + _MAX_GAP].partition(b"{")
        # In a format with its own syntax for arguments, the brace would begin one of them.
        words = set(re.findall(r"\w+", gap.decode(errors="replace"))) - {"arguments", "parameters"}
        if brace and start + len(gap) <= offset and words.isdisjoint(places.declared(part.schema)):
            start += len(gap)
            fault = places.fault_at(part.schema, text[start:], offset - start, has_order)
            if fault is not None:
                return Reason(*fault, part.trigger)
    for part in parts:
        is_answer = not isinstance(spec, mc.Tools) or text.lstrip()[:1] in b'{["'
        if not part.trigger and is_answer:
            fault = places.fault_at(part.schema, text, offset, has_order)
            if fault is not None and isinstance(spec, mc.JsonSchema) and fault.reason == MALFORMED:
                return Reason(VALUE, fault.pointer)
            return fault and Reason(*fault)
    return None


def _by_loosening(spec: mc.Tools, text: bytes, goes_further: Callable[[mc.Spec], bool]) -> Reason:
    """For arguments that are not JSON: the first freedom that lets the text go on is the reason."""
    start, part = next(_mentions(list(_parts(spec)), text), (0, None))
    if part is None or not isinstance(part.schema, dict):
        return Reason(MALFORMED)
    listed = places.declared(part.schema)
    named = {"type": "object", "properties": {key: {} for key in listed}}
    keys = [_Part(key, pointer) for key, pointer in listed.items()]
    latest = next(_mentions(keys, text[start:]), (0, _Part("", "")))[1].schema
    for reason, pointer, schema in (
        (VALUE, latest, named | {"required": part.schema.get("required", [])}),
        (places.MISSING_KEY, "", named),
        (places.UNDECLARED_KEY, "", named | {"additionalProperties": True}),
    ):
        tools = [
            {"name": part.trigger, "parameters": schema}
            if tool.get("name") == part.trigger
            else tool
            for tool in json.loads(spec.tools)
        ]
        if goes_further(dataclasses.replace(spec, tools=tools)):
            return Reason(reason, pointer, part.trigger)
    return Reason(MALFORMED, None, part.trigger)


def _mentions(parts: list[_Part], text: bytes) -> Iterator[tuple[int, _Part]]:
    """Where each trigger ends, the latest first."""
    by_trigger = {part.trigger.encode(errors="replace"): part for part in parts if part.trigger}
    if by_trigger:
        triggers = b"|".join(map(re.escape, sorted(by_trigger, key=len, reverse=True)))
        found = list(re.finditer(rb"(?:%s)(?!(?<=\w)\w)" % triggers, text))[-_MAX_MENTIONS:]
        yield from ((each.end(), by_trigger[each[0]]) for each in reversed(found))


def _parts(spec: mc.Spec) -> Iterator[_Part]:
    """A part with no trigger describes the whole output."""
    if not isinstance(spec, mc.JsonSchema | mc.Tools | mc.StructuralTag):
        return
    given = spec._message()
    if schema := given.json_schema or given.tools.answer_schema:
        yield _Part("", json.loads(schema))
    for tool in json.loads(given.tools.tools or "[]"):
        yield _Part(tool.get("name", ""), tool.get("parameters"))
    nodes = [("", json.loads(given.structural_tag or "null"))]
    for trigger, node in nodes:
        if isinstance(node, list):
            nodes += [(trigger, each) for each in node]
        elif isinstance(node, dict):
            trigger = node["begin"] if isinstance(node.get("begin"), str) else trigger
            if (inner := node.get("json_schema", node.get("schema"))) is not None:
                yield _Part(trigger, inner)
            else:
                nodes += [(trigger, each) for each in node.values()]

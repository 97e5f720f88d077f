"""A lowered schema, regex or choice: a whole grammar, or a part of one."""

import dataclasses
import json
from typing import Any, NamedTuple

from maskd._memo import MANY, remember
from maskd.grammar import cfg
from maskd.grammar.arguments import lenient
from maskd.grammar.arguments import lower as arguments
from maskd.grammar.arguments.layout import How
from maskd.grammar.arguments.styles import JSON, Style
from maskd.grammar.regular import algebra, patterns
from maskd.grammar.schema import lower as schemas
from maskd.grammar.schema.dialects import standard
from maskd.grammar.spec import Problem, Refused, Spec


class Part(NamedTuple):
    root: cfg.Rule
    # What the surrounding grammar calls it. Empty for a whole grammar.
    name: str = ""
    # If there are any, the part's text has to be validated against `schema`.
    unenforced: tuple[Problem, ...] = ()
    schema: str = ""
    tool: str = ""
    # If false, the part is a regex or a choice, and a single terminal.
    has_schema: bool = False
    style: Style = JSON


class Slot(NamedTuple):
    """The place in a frame where a part belongs."""

    rule: cfg.Rule
    part: Part
    # Text that always comes before it, such as a tool's name. Until then it need not be compiled.
    after: str


class Frame(NamedTuple):
    """The rules around some parts. They are kept apart, so that each part is handled only once."""

    root: cfg.Rule
    slots: list[Slot]

    @property
    def captures(self) -> dict[cfg.Rule, str]:
        """The rules whose text has to be validated, with their parts' names."""
        return {slot.rule: slot.part.name for slot in self.slots if slot.part.unenforced}

    def whole(self) -> cfg.Rule:
        for slot in self.slots:
            slot.rule.productions = [(slot.part.root,)]
        return self.root


def from_schema(schema: Any, spec: Spec, name: str = "") -> Part:
    root, problems = schemas.lower(schema, spec)
    return Part(root, name, problems, json.dumps(schema) if problems else "", has_schema=True)


def from_arguments(schema: str, spec: Spec, how: How, name: str, tool: str) -> Part:
    """Lowers a schema's JSON text. Equal schemas share their rules, so never change those."""
    try:
        meant, (root, unenforced, style) = _arguments(
            schema, dataclasses.replace(spec, text=""), how
        )
    except Refused as refusal:
        raise Refused(refusal.problem._replace(tool=tool)) from None
    problems = tuple(problem._replace(tool=tool) for problem in unenforced)
    return Part(root, name, problems, json.dumps(meant) if problems else "", tool, True, style)


# An agent's tools change by one or two from one request to the next.
@remember(MANY)
def _arguments(schema: str, spec: Spec, how: How) -> tuple[Any, arguments.Lowered]:
    meant = standard(json.loads(schema), how.is_tool)
    if spec.best_effort and how.is_tool:
        return lenient.lower(meant, spec, how)
    return meant, arguments.lower(meant, spec, how)


def from_regex(pattern: str, is_coarse: bool, name: str = "") -> Part:
    return Part(_one_terminal(read_regex(pattern, is_coarse)), name)


def read_regex(pattern: str, is_coarse: bool) -> algebra.Re:
    """With `is_coarse`, so that xgrammar compiles it in good time. Raises Refused."""
    try:
        language = patterns.bare(pattern, is_coarse)
        if algebra.is_empty(language):
            raise Refused("bad regex: it matches no text")
    except patterns.BadPattern as error:
        raise Refused(f"bad regex: {error}") from None
    except patterns.Unsupported as error:
        raise Refused(f"{error} cannot be enforced by a mask; rewrite the regex") from None
    except algebra.TooComplex:
        raise Refused("the regex's lookaheads take too many states; simplify them") from None
    return language


def from_choices(choices: tuple[str, ...]) -> Part:
    if not choices:
        raise Refused("a choice needs at least one string")
    return Part(_one_terminal(algebra.alt(*map(algebra.literal, choices))))


def _one_terminal(language: algebra.Re) -> cfg.Rule:
    empty: list[cfg.Production] = [()] if language.nullable else []
    return cfg.Rule(empty if language is algebra.EMPTY else [*empty, (language,)])

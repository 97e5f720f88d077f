"""A lowered schema, regex or choice: a whole grammar, or a part of one."""

import json
from typing import Any, NamedTuple

from maskd.grammar import cfg
from maskd.grammar.regular import algebra, patterns
from maskd.grammar.schema import lower as schemas
from maskd.grammar.schema.builder import MAX_WHITESPACE
from maskd.grammar.spec import Problem, Refused, Spec


class Part(NamedTuple):
    root: cfg.Rule
    # What the surrounding grammar calls it. Empty for a whole grammar.
    name: str = ""
    # If there are any, its text has to be validated against `schema`.
    unenforced: tuple[Problem, ...] = ()
    schema: str = ""
    tool: str = ""
    is_json: bool = False


def from_schema(
    schema: Any, spec: Spec, name: str = "", tool: str = "", max_whitespace: int = MAX_WHITESPACE
) -> Part:
    try:
        root, unenforced = schemas.lower(schema, spec, max_whitespace)
    except Refused as refusal:
        raise Refused(refusal.problem._replace(tool=tool)) from None
    problems = tuple(problem._replace(tool=tool) for problem in unenforced)
    return Part(root, name, problems, json.dumps(schema) if problems else "", tool, is_json=True)


def from_regex(pattern: str, name: str = "") -> Part:
    try:
        language = patterns.whole(pattern)
        if algebra.is_empty(language):
            raise Refused("bad regex: it matches no text")
    except patterns.BadPattern as error:
        raise Refused(f"bad regex: {error}") from None
    except patterns.Unsupported as error:
        raise Refused(f"{error} cannot be enforced by a mask; rewrite the regex") from None
    except algebra.TooComplex:
        raise Refused("the regex's lookaheads take too many states; simplify them") from None
    return Part(_one_token(language), name)


def from_choices(choices: tuple[str, ...]) -> Part:
    if not choices:
        raise Refused("a choice needs at least one string")
    return Part(_one_token(algebra.alt(*map(algebra.literal, choices))))


def _one_token(language: algebra.Re) -> cfg.Rule:
    empty: list[cfg.Production] = [()] if language.nullable else []
    return cfg.Rule(empty if language is algebra.EMPTY else [*empty, (language,)])

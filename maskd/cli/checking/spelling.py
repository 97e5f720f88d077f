"""Words that look misspelled. A schema ignores a keyword that it does not know, in silence."""

import difflib
import re
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from jsonschema_specifications import REGISTRY

from maskd.cli.checking.pieces import PARAMETERS, Piece, child, subschemas
from maskd.grammar.regular import formats
from maskd.grammar.spec import Problem

# Common annotations that are a few letters from a keyword.
_FOREIGN = {"example", "note", "readonly", "longDescription"}
_OF_A_TOOL = {"name", "description", "strict", "type", "format", *PARAMETERS}
_OF_A_TOOL |= {"outputSchema", "output_schema"}
_SHORT = {"min": "minimum", "max": "maximum", "regex": "pattern"}


def misspellings(piece: Piece) -> Iterator[Problem]:
    for word in piece.definition or ():
        if meant := _meant(word, _OF_A_TOOL):
            yield Problem(f"{word!r} is ignored; did you mean {meant!r}?", tool=piece.tool)
    for pointer, schema in subschemas(piece.schema).items():
        for keyword, reason in _in_schema(schema, bool(piece.tool)):
            yield Problem(reason, child(pointer, keyword), keyword, piece.tool)


def _in_schema(schema: dict[str, Any], is_tool: bool) -> Iterator[tuple[str, str]]:
    for word in schema:
        # An underscore turns a keyword off on purpose.
        if word in _FOREIGN or word.startswith(("x-", "_")):
            continue
        if meant := _SHORT.get(word) or _meant(word, _keywords()):
            yield word, f"it is no keyword, and is ignored; did you mean {meant}?"
    if isinstance(name := schema.get("format"), str) and (meant := _meant(name, formats.NAMES)):
        yield "format", f"{name!r} is no format, and is ignored; did you mean {meant!r}?"
    required, properties = schema.get("required"), schema.get("properties")
    if isinstance(required, list) and isinstance(properties, dict):
        optional = [name for name in properties if name not in required]
        for name in (n for n in required if isinstance(n, str) and n not in properties):
            if meant := _meant(name, optional):
                yield "required", f"{name!r} is not in properties; did you mean {meant!r}?"
    if schema.get("nullable") is True and not is_tool:
        yield "nullable", 'it is OpenAPI\'s, and is read only in tools; add "null" to the type'


def _meant(word: str, known: Collection[str]) -> str | None:
    if word in known:
        return None
    plain, names = _plain(word), {_plain(name): name for name in sorted(known, reverse=True)}
    # In a short word, difflib rates two swapped letters as too different.
    swapped = (plain[:n] + plain[n : n + 2][::-1] + plain[n + 2 :] for n in range(len(plain)))
    close = [w for w in swapped if w in names] or difflib.get_close_matches(plain, names, 1, 0.82)
    return names[close[0]] if close else None


def _plain(word: str) -> str:
    return re.sub(r"[-_$\s]", "", word).lower()


@cache
def _keywords() -> frozenset[str]:
    """Of every draft from 4 on."""
    drafts = (REGISTRY.contents(uri) for uri in REGISTRY if "draft-03" not in uri)
    return frozenset(name for draft in drafts for name in draft.get("properties", ()))

"""A schema document: its draft, its references, and pointers into it."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import referencing
import referencing.jsonschema as drafts
from jsonschema_specifications import REGISTRY

from maskd.grammar.schema.cases import Place
from maskd.grammar.spec import Problem

LATEST = 2020

_DRAFTS = {
    "draft-03": (3, drafts.DRAFT3),
    "draft-04": (4, drafts.DRAFT4),
    "draft-06": (6, drafts.DRAFT6),
    "draft-07": (7, drafts.DRAFT7),
    "2019-09": (2019, drafts.DRAFT201909),
    "2020-12": (LATEST, drafts.DRAFT202012),
}
_SPECIFICATIONS = dict(_DRAFTS.values())


class Unresolved(Exception):
    pass


class Scope(NamedTuple):
    """Where a schema object stands: its draft, and the base for its references."""

    draft: int
    resolver: Any

    def enter(self, schema: dict[str, Any]) -> Scope:
        draft = draft_of(schema, self.draft)
        if not isinstance(schema.get("id" if draft == 4 else "$id"), str):
            return Scope(draft, self.resolver)
        resource = _SPECIFICATIONS[draft].create_resource(schema)
        return Scope(draft, self.resolver.in_subresource(resource))

    def lookup(self, reference: str) -> tuple[Any, Scope]:
        """The target, and the scope inside it. Nothing is ever fetched or opened."""
        try:
            found = self.resolver.lookup(reference)
        # On a malformed document the library raises whatever it runs into.
        except Exception:
            raise Unresolved from None
        return found.contents, Scope(draft_of(found.contents, self.draft), found.resolver)


class Document:
    def __init__(self, root: Any) -> None:
        self.root = root
        draft = draft_of(root, LATEST)
        resource = _SPECIFICATIONS[draft].create_resource(root)
        has_id = isinstance(root, dict) and isinstance(root.get("id" if draft == 4 else "$id"), str)
        base = (has_id and resource.id()) or ""
        registry: referencing.Registry[Any] = REGISTRY.with_resource(base, resource)
        self.scope = Scope(draft, registry.resolver(base))

    def problem(self, place: Place, reason: str) -> Problem:
        """The pointer leads to the keyword itself."""
        pointer = self._pointers.get(id(place.schema), "")
        if place.keyword:
            pointer += "/" + _escape(place.keyword)
        return Problem(reason, pointer, place.keyword)

    @cached_property
    def has_embedded_resources(self) -> bool:
        return any(pointer and "$id" in schema for schema, pointer in self._objects)

    @cached_property
    def _pointers(self) -> dict[int, str]:
        return {id(schema): pointer for schema, pointer in self._objects}

    @cached_property
    def _objects(self) -> list[tuple[dict[str, Any], str]]:
        found, stack = [], [(self.root, "")]
        while stack:
            value, pointer = stack.pop()
            if isinstance(value, dict):
                found.append((value, pointer))
                stack += [(item, f"{pointer}/{_escape(key)}") for key, item in value.items()]
            elif isinstance(value, list):
                stack += [(item, f"{pointer}/{index}") for index, item in enumerate(value)]
        return found


def draft_of(schema: Any, default: int) -> int:
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    if isinstance(uri, str) and "json-schema.org" in uri:
        return next((draft for name, (draft, _) in _DRAFTS.items() if name in uri), default)
    return default


def _escape(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")

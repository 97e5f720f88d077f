"""Reading a schema of any draft from 4 to 2020-12 into formulas."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from maskd.grammar.schema import formulas as f
from maskd.grammar.schema import keywords
from maskd.grammar.schema.cases import Array, Contains, Formula, Gap, Object, Place
from maskd.grammar.schema.document import LATEST, Document, Scope, Unresolved
from maskd.grammar.schema.keywords import Malformed
from maskd.grammar.schema.leaves import ANNOTATIONS
from maskd.grammar.spec import Refused

# The first and the last draft of each keyword that not all have.
_LIFETIME = {
    **dict.fromkeys(("const", "contains", "propertyNames"), (6, LATEST)),
    "if": (7, LATEST),
    "dependencies": (4, 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), (2019, LATEST)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (2019, LATEST)),
    "prefixItems": (LATEST, LATEST),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_CONDITIONAL = ("anyOf", "oneOf", "if", "then", "else", "dependentSchemas", *_REFERENCES[1:])
# Splitting into cases comes last, when all that the cases share is known.
_SPLITS = ("anyOf", "if", "dependencies", "dependentRequired", "dependentSchemas", "oneOf", "not")


class Reader:
    def __init__(self, document: Document, is_coarse: bool = False) -> None:
        """With `is_coarse`, formats are read so that xgrammar can compile them."""
        self.document, self.is_coarse = document, is_coarse
        self._formulas: dict[int, Formula] = {}

    def root(self) -> Formula:
        root = self.document.root
        if not isinstance(root, dict | bool):
            raise Refused(f"a schema is an object or a boolean, not {type(root).__name__}")
        return self.formula(root, self.document.scope, Place(root, ""))

    @cached_property
    def at_top(self) -> set[int]:
        """The ids of the schemas that apply to the whole document."""
        always, sometimes = _SchemaObject(self, self.document.root, self.document.scope).in_place()
        return set(map(id, always + sometimes))

    def formula(self, schema: Any, scope: Scope, place: Place) -> Formula:
        """`scope` is that inside the schema; `place` is where a boolean one stands."""
        if isinstance(schema, bool):
            return f.all_of(place) if schema else f.never(place)
        if not isinstance(schema, dict):
            raise Malformed("made of schemas: objects or booleans")
        if id(schema) not in self._formulas:
            parts = _SchemaObject(self, schema, scope).parts
            self._formulas[id(schema)] = f.All(Place(schema, ""), parts)
        return self._formulas[id(schema)]


class _SchemaObject:
    def __init__(self, reader: Reader, schema: dict[str, Any], scope: Scope) -> None:
        self._reader, self._schema, self._scope = reader, schema, scope

    def parts(self) -> list[Formula]:
        schema, draft = self._schema, self._scope.draft
        problem = self._reader.document.problem
        if draft < 4:
            raise Refused(problem(Place(schema, "$schema"), "draft 3 is too old; use 4 or later"))
        # Up to draft 7, a reference hides the keywords beside it.
        names = ["$ref"] if "$ref" in schema and draft <= 7 else list(schema)
        names = [name for name in names if name not in ANNOTATIONS]
        names.sort(key=lambda name: -1 if name == "type" else name in _SPLITS)
        parts = []
        for name in names:
            place = Place(schema, name)
            try:
                part = self._keyword(place, schema[name])
            except Malformed as error:
                raise Refused(problem(place, f"its value must be {error}")) from None
            if part is not None:
                first, last = _LIFETIME.get(name, (4, LATEST))
                parts.append(part if first <= draft <= last else f.Disputed(place, part))
        return parts

    def _keyword(self, place: Place, value: Any) -> Formula | None:
        match name := place.keyword:
            case "type":
                return keywords.of_type(place, value)
            case "enum" | "const":
                return keywords.one_of_values(place, value if name == "enum" else [value])
            case "minimum" | "maximum":
                strict = self._schema.get(f"exclusive{name.title()}") is True
                return keywords.bound(place, value, name == "minimum", strict)
            case "exclusiveMinimum" | "exclusiveMaximum" if not isinstance(value, bool):
                return keywords.bound(place, value, name == "exclusiveMinimum", True)
            case "multipleOf":
                return keywords.multiple_of(place, value)
            case "minLength" | "maxLength" | "minItems" | "maxItems":
                return keywords.size(place, value)
            case "minProperties" | "maxProperties":
                return keywords.size(place, value)
            case "pattern":
                return keywords.pattern(place, value, self._reader.is_coarse)
            case "format":
                return keywords.text_format(place, value, self._reader.is_coarse)
            case "uniqueItems":
                return keywords.unique_items(place, value)
            case "required":
                return keywords.required(place, value)
            case "properties":
                members = {key: self._child(place, item) for key, item in _mapping(value).items()}
                # Inside a document, an object that lists nothing is free-form. At the top, it is
                # how a tool says that it has no arguments.
                closes = bool(members) or id(self._schema) in self._reader.at_top
                return keywords.properties(place, members, closes)
            case "x-kubernetes-preserve-unknown-fields":
                return keywords.keeps_unknown_fields(place, value)
            case "patternProperties":
                rules = [self._keys(place, item, key) for key, item in _mapping(value).items()]
                return f.all_of(place, *rules)
            case "additionalProperties":
                return self._keys(place, value, None, [self._schema])
            case "propertyNames":
                return self._property_names(place, value)
            case "items" | "prefixItems" | "additionalItems":
                return self._items(place, value)
            case "contains":
                return self._contains(place, value)
            case "unevaluatedItems" | "unevaluatedProperties":
                return self._unevaluated(place, value)
            case "allOf":
                return f.all_of(place, *self._children(place, value))
            case "anyOf" | "oneOf":
                return (f.AnyOf if name == "anyOf" else f.OneOf)(
                    place, self._children(place, value)
                )
            case "not":
                return f.Not(place, self._child(place, value))
            case "if":
                return self._conditional(place, value)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return f.all_of(place, *self._dependencies(place, value))
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                return self._reference(place, value)
        return None

    def _child(self, place: Place, schema: Any) -> Formula:
        scope = self._scope.enter(schema) if isinstance(schema, dict) else self._scope
        return self._reader.formula(schema, scope, place)

    def _children(self, place: Place, schemas: Any) -> list[Formula]:
        if not isinstance(schemas, list):
            raise Malformed("a list of schemas")
        return [self._child(place, schema) for schema in schemas]

    def _reference(self, place: Place, reference: Any) -> Formula:
        if not isinstance(reference, str):
            raise Malformed("a string")
        if place.keyword != "$ref" and self._reader.document.has_embedded_resources:
            return f.unenforced(place, None, "its target depends on the path taken; use $ref")
        try:
            target, scope = self._scope.lookup(reference)
        except Unresolved:
            reason = f"{reference!r} is not in this document, and nothing is fetched; inline it"
            return f.unenforced(place, None, reason, fatal=True)
        return f.all_of(place, self._reader.formula(target, scope, place))

    def _conditional(self, place: Place, value: Any) -> Formula | None:
        schema = self._schema
        if "then" not in schema and "else" not in schema:
            return None
        test = self._child(place, value)
        then, otherwise = (
            self._child(Place(schema, k), schema.get(k, True)) for k in ("then", "else")
        )
        branches = [f.all_of(place, test, then), f.all_of(place, f.Not(place, test), otherwise)]
        return f.AnyOf(place, list(branches))

    def _dependencies(self, place: Place, value: Any) -> Iterator[Formula]:
        for name, demand in _mapping(value).items():
            read = keywords.required if isinstance(demand, list) else self._child
            present = f.all_of(
                place, keywords.of_type(place, "object"), keywords.required(place, [name])
            )
            branches = [f.Not(place, present), f.all_of(place, present, read(place, demand))]
            yield f.AnyOf(place, list(branches))

    def _keys(
        self, place: Place, value: Any, pattern: str | None, beside: list[Any] | None = None
    ) -> Formula:
        """For keys that match the pattern, or else that no schema of `beside` mentions."""
        names = [name for s in beside or () for name in _mapping(s.get("properties", {}))]
        others = [key for s in beside or () for key in _mapping(s.get("patternProperties", {}))]
        for key in others if pattern is None else [pattern]:
            if reason := keywords.why_unsupported(key):
                return f.unenforced(place, "object", reason)
        names = list(dict.fromkeys(names))
        return keywords.keys_rule(place, pattern, names, others, self._child(place, value))

    def _property_names(self, place: Place, value: Any) -> Formula:
        holds = Object(names=((self._child(place, value), True),), speaks_of_others=True)
        gap = Gap(place, "a mask cannot force a key that fails it; remove the negation")
        return f.test(place, "object", [holds], [Object(low=1, gaps=(gap,))])

    def _items(self, place: Place, value: Any) -> Formula | None:
        if isinstance(value, list) and place.keyword != "additionalItems":
            items = self._children(place, value)
            holds = Array(prefix=tuple(((item, True),) for item in items))
            fails = [
                Array(prefix=((),) * index + (((item, False),),), low=index + 1)
                for index, item in enumerate(items)
            ]
            return f.test(place, "array", [holds], fails)
        if place.keyword == "prefixItems":
            raise Malformed("a list of schemas")
        before = self._schema.get("prefixItems" if place.keyword == "items" else "items")
        if place.keyword == "additionalItems" and not isinstance(before, list):
            return None
        # An older draft knows no prefixItems, so there `items` covers every item.
        ignored = place.keyword == "items" and self._scope.draft < LATEST
        start = len(before) if isinstance(before, list) and not ignored else 0
        return self._items_from(place, value, start)

    def _items_from(self, place: Place, value: Any, start: int) -> Formula:
        item = self._child(place, value)
        holds = Array(prefix=((),) * start, rest=((item, True),))
        fails = Array(low=start + 1, contains=(Contains(place, start, (item, False), 1, None),))
        return f.test(place, "array", [holds], [fails])

    def _contains(self, place: Place, value: Any) -> Formula:
        counts = self._schema if self._scope.draft >= 2019 else {}
        low = keywords.count(counts.get("minContains", 1))
        high = keywords.count(counts["maxContains"]) if "maxContains" in counts else None
        goal = self._child(place, value), True

        def between(least: int, most: int | None) -> Array:
            return Array(low=least, contains=(Contains(place, 0, goal, least, most),))

        fails = [between(0, low - 1)] if low else []
        fails += [] if high is None else [between(high + 1, None)]
        holds = [between(low, high)] if high is None or low <= high else []
        return f.test(place, "array", holds, fails)

    def _unevaluated(self, place: Place, value: Any) -> Formula | None:
        """Enforced where what is evaluated does not depend on the value."""
        of_items = place.keyword == "unevaluatedItems"
        always, sometimes = self.in_place()
        inner = [s for s in always if s is not self._schema]
        covering = ("additionalItems",) if of_items else ("additionalProperties",)
        if any(place.keyword in s for s in inner) or any(
            (of_items and not isinstance(s.get("items", []), list))
            or (covering[0] in s and (not of_items or isinstance(s.get("items"), list)))
            for s in always
        ):
            return None
        evaluating = {place.keyword, *covering, *_REFERENCES[1:]}
        evaluating |= {"items", "prefixItems"} if of_items else {"properties", "patternProperties"}
        varies = any(evaluating & s.keys() for s in sometimes) or any(
            (of_items and "contains" in s) or s.keys() & set(_REFERENCES[1:])
            for s in always + sometimes
        )
        if varies and value is not True:
            reason = "what it covers depends on the value; close each branch on its own"
            return f.unenforced(place, "array" if of_items else "object", reason)
        if not of_items:
            return self._keys(place, value, None, always)
        prefixes = [s.get("prefixItems", s.get("items")) for s in always]
        start = max((len(p) for p in prefixes if isinstance(p, list)), default=0)
        return self._items_from(place, value, start)

    def in_place(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The schemas that apply to the same value: always, and only in some branches."""
        found: tuple[dict[int, Any], dict[int, Any]] = {}, {}
        stack = [(self._schema, self._scope, False)]
        while stack:
            schema, scope, conditional = stack.pop()
            if not isinstance(schema, dict) or id(schema) in found[conditional]:
                continue
            found[conditional][id(schema)] = schema
            for name in ("allOf", *_CONDITIONAL):
                value = schema.get(name)
                if name == "dependentSchemas" and isinstance(value, dict):
                    value = list(value.values())
                for child in value if isinstance(value, list) else [value]:
                    if isinstance(child, dict):
                        stack.append((child, scope.enter(child), conditional or name != "allOf"))
            if isinstance(schema.get("$ref"), str):
                try:
                    stack.append((*scope.lookup(schema["$ref"]), conditional))
                except Unresolved:
                    continue
        return list(found[False].values()), list(found[True].values())


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Malformed("an object")
    return value

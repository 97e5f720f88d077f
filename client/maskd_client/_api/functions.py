"""A tool's definition from a Python function's signature."""

import collections.abc as abc
import dataclasses
import datetime
import enum
import functools
import importlib
import inspect
import types
import typing
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal, Union

from maskd_client._api.python_types import FORMAT, schema_from
from maskd_client._errors import GrammarError

_Schema = dict[str, Any]

_SCALARS: dict[Any, _Schema] = {
    Any: {},
    object: {},
    inspect.Parameter.empty: {},
    None: {"type": "null"},
    type(None): {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    datetime.date: {"type": "string", "format": "date"},
    datetime.datetime: {"type": "string", "format": "date-time", FORMAT: "python-date-time"},
    datetime.time: {"type": "string", "format": "time", FORMAT: "python-time"},
    uuid.UUID: {"type": "string", "format": "uuid"},
}
_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection)
_SETS = (set, frozenset, abc.Set, abc.MutableSet)
_MAPS = (dict, abc.Mapping, abc.MutableMapping)


def name_of(function: Callable[..., Any]) -> str:
    """Raises GrammarError."""
    while isinstance(function, functools.partial):
        function = function.func
    name: str = getattr(function, "__name__", type(function).__name__)
    if not name.isidentifier():
        raise GrammarError(f"a tool needs a name, and {name} has none; write it with def")
    return name


def to_tool(function: Callable[..., Any]) -> dict[str, Any]:
    """It has no description, since no mask depends on one. Raises GrammarError."""
    name, writer = name_of(function), _Writer()
    try:
        parameters = writer.arguments(function)
    # A hint in quotes may name anything.
    except (TypeError, ValueError, NameError, AttributeError, SyntaxError) as error:
        refusal = GrammarError(f"tool {name!r}: {error}")
        refusal.tool = name
        raise refusal from error
    if writer.definitions:
        parameters["$defs"] = parameters.get("$defs", {}) | writer.definitions
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


class _Writer:
    def __init__(self) -> None:
        self.definitions: dict[str, _Schema] = {}
        self._names: dict[type, str] = {}

    def arguments(self, function: Callable[..., Any]) -> _Schema:
        if hasattr(function, "model_json_schema"):
            return dict(schema_from(function.model_json_schema))
        properties, required = {}, []
        others: _Schema | bool = False
        bound = function.keywords if isinstance(function, functools.partial) else {}
        for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
            default = parameter.default
            # As in `days: int = Field(ge=1)`.
            is_field = hasattr(default, "is_required")
            is_needed = default.is_required() if is_field else default is parameter.empty
            if parameter.kind is parameter.POSITIONAL_ONLY and is_needed:
                raise TypeError(f"{name} is positional-only, but a call names its arguments")
            if name in bound or parameter.kind in (
                parameter.POSITIONAL_ONLY,
                parameter.VAR_POSITIONAL,
            ):
                continue
            hint = Any if parameter.annotation is parameter.empty else parameter.annotation
            try:
                schema = self._schema(Annotated[hint, default] if is_field else hint)
            except TypeError as error:
                raise TypeError(f"the parameter {name}: {error}") from error
            if parameter.kind is parameter.VAR_KEYWORD:
                others = schema or True
            else:
                properties[name] = schema
                required += [name] * is_needed
        return _object(properties, required) | {"additionalProperties": others}

    def _schema(self, hint: Any) -> _Schema:
        origin, given = typing.get_origin(hint) or hint, typing.get_args(hint)
        if origin is Annotated:
            # A string is only a description. Anything else may be a limit.
            is_plain = all(isinstance(note, str) for note in given[1:])
            return self._schema(given[0]) if is_plain else self._by_pydantic(hint)
        if _mark(hint) is not None:
            return self._schema(given[0])
        if isinstance(hint, typing.NewType):
            return self._schema(hint.__supertype__)
        if isinstance(origin, abc.Hashable) and origin in _SCALARS:
            return _SCALARS[origin]
        if origin is Literal:
            return {"enum": [v.value if isinstance(v, enum.Enum) else v for v in given]}
        if origin in (Union, types.UnionType):
            return {"anyOf": list(map(self._schema, given))}
        if origin is tuple and given and given[-1] is not ...:
            items = list(map(self._schema, given))
            return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
        if origin in (tuple, *_LISTS, *_SETS):
            schema: _Schema = {"type": "array", "items": self._schema(given[0] if given else Any)}
            return schema | {"uniqueItems": True} if origin in _SETS and given else schema
        if origin in _MAPS:
            keys, values = map(self._schema, given or (str, Any))
            if keys.get("type") == "integer":
                keys = {"pattern": "^(0|-?[1-9][0-9]*)$"}
            schema = {"type": "object", "additionalProperties": values or True}
            return schema if keys in ({}, _SCALARS[str]) else schema | {"propertyNames": keys}
        return self._class(hint) if isinstance(hint, type) else self._by_pydantic(hint)

    def _class(self, kind: type) -> _Schema:
        if issubclass(kind, enum.Enum):
            return {"enum": [member.value for member in kind]}
        is_typed_dict = hasattr(kind, "__required_keys__")
        is_dataclass = dataclasses.is_dataclass(kind) and not hasattr(kind, "__pydantic_fields__")
        if not is_typed_dict and not is_dataclass:
            return self._by_pydantic(kind)
        if kind not in self._names:
            # Before its fields, which may hold it again.
            name = self._names[kind] = f"type{len(self._names)}"
            hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
            needed = _typed_dict_keys(kind, hints) if is_typed_dict else _dataclass_keys(kind)
            properties = {key: self._schema(hints[key]) for key in needed}
            self.definitions[name] = _object(properties, [key for key in needed if needed[key]])
        return {"$ref": f"#/$defs/{self._names[kind]}"}

    def _by_pydantic(self, hint: Any) -> _Schema:
        try:
            pydantic = importlib.import_module("pydantic")
        except ImportError:
            raise TypeError(f"reading the type {hint} needs pydantic; install it") from None
        prefix = f"part{len(self.definitions)}_"
        try:
            adapter = pydantic.TypeAdapter(hint)
            schema: _Schema = schema_from(
                adapter.json_schema, ref_template=f"#/$defs/{prefix}{{model}}"
            )
        except pydantic.PydanticUserError:
            raise TypeError(f"the type {hint} has no form in JSON") from None
        self.definitions |= {prefix + name: each for name, each in schema.pop("$defs", {}).items()}
        return schema


def _object(properties: dict[str, _Schema], required: list[str]) -> _Schema:
    members = {"properties": properties, "required": required, "additionalProperties": False}
    return {"type": "object", **members}


def _typed_dict_keys(kind: Any, hints: dict[str, Any]) -> dict[str, bool]:
    """Whether each is required. The class itself does not know where its hints are strings."""
    marks = {key: _mark(hint) for key, hint in hints.items()}
    return {k: k in kind.__required_keys__ if mark is None else mark for k, mark in marks.items()}


def _mark(hint: Any) -> bool | None:
    """By name, since Python 3.10 has these only in typing_extensions."""
    name = getattr(typing.get_origin(hint), "_name", "")
    return {"Required": True, "NotRequired": False}.get(name)


def _dataclass_keys(kind: Any) -> dict[str, bool]:
    return {
        field.name: field.default is field.default_factory is dataclasses.MISSING
        for field in dataclasses.fields(kind)
        if field.init
    }

"""Before Python 3.12, pydantic takes only the `TypedDict` of typing_extensions.

So it is given a copy of the type with that one in place of `typing`'s. The caller's classes stay as
they are, and values are instances of them.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import types
import typing
from typing import Annotated, Any

import typing_extensions


class Backport:
    def __init__(self) -> None:
        self._copies: dict[type, Any] = {}

    def of(self, hint: Any) -> Any:
        origin, given = typing.get_origin(hint), typing.get_args(hint)
        if origin is Annotated:
            return Annotated[(self.of(given[0]), *given[1:])]
        origin = typing.Union if origin is types.UnionType else origin
        if origin is not None and given and origin is not typing.Literal:
            parts = tuple(map(self.of, given))
            return self.of(origin)[parts if len(parts) > 1 else parts[0]]
        if inspect.isfunction(hint):
            return self._function(hint)
        if not isinstance(hint, type) or origin is not None:
            return hint
        if hint in self._copies:
            return self._copies[hint]
        if typing_extensions.is_typeddict(hint):
            return self._typed_dict(hint)
        is_plain = dataclasses.is_dataclass(hint) and not hasattr(hint, "__pydantic_fields__")
        return self._dataclass(hint) if is_plain else hint

    def _hints(self, kind: Any) -> dict[str, Any]:
        hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
        return {name: self.of(hint) for name, hint in hints.items()}

    def _function(self, function: Any) -> Any:
        twin = functools.wraps(function)(lambda: None)
        twin.__annotations__ = self._hints(function)
        return twin

    def _typed_dict(self, kind: Any) -> Any:
        # Validators and `__pydantic_config__` are in the class's own namespace.
        own = {k: v for k, v in vars(kind).items() if not k.startswith("__") or "pydantic" in k}
        twin = self._class(kind, typing_extensions.TypedDict, own)
        twin.__annotations__, twin.__required_keys__ = self._hints(kind), kind.__required_keys__
        return twin

    def _dataclass(self, kind: Any) -> Any:
        def build_the_original(_: Any, source: Any, handler: Any) -> Any:
            schema = handler(source)
            # A class that holds itself is not defined until the outermost call.
            with contextlib.suppress(LookupError):
                inner = handler.resolve_ref_schema(schema)
                while inner["type"] != "dataclass":
                    inner = inner["schema"]
                inner["cls"] = kind
            return schema

        own = {"__get_pydantic_core_schema__": classmethod(build_the_original)}
        twin = self._class(kind, kind, own)
        twin.__annotations__ = hints = self._hints(kind)
        twin.__dataclass_fields__ = {k: copy.copy(v) for k, v in kind.__dataclass_fields__.items()}
        for name, field in twin.__dataclass_fields__.items():
            field.type = hints[name]
        return twin

    def _class(self, kind: type, base: Any, namespace: dict[str, Any]) -> Any:
        """It is known before its fields are read, since they may hold it again."""
        generic: Any = typing.Generic
        variables = getattr(kind, "__parameters__", ())
        bases = (base, generic[variables]) if variables else (base,)
        namespace |= {"__module__": kind.__module__, "__doc__": kind.__doc__}
        self._copies[kind] = types.new_class(
            kind.__name__, bases, None, lambda own: own.update(namespace)
        )
        return self._copies[kind]

"""Digests of what pydantic runs for a type: its own checks, and the user's functions.

A function goes by its bytecode and by what it refers to, so a comment changes nothing, and a
constant or a helper does.
"""

import contextlib
import functools
import inspect
import re
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import pydantic
import pydantic_core

from maskd.cli.batch import exact
from maskd.cli.batch.fingerprints import digest

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NOTES = {"ref", "metadata", "title", "model_name", "definitions"}
_CHANGES = re.compile(r"(str_)?(to_lower|to_upper|strip_whitespace)|serialization_exclude")
_HOOKS = ("__init__", "__post_init__", "model_post_init")


class Code(NamedTuple):
    digest: str
    # Whether it may do more to a value than spell it another way.
    can_change: bool


class Field(NamedTuple):
    key: str
    default: Any
    code: Code


class TypeCode:
    """`fields` are those of the outermost class, if there is one, and `whole` is all else."""

    def __init__(self, adapter: pydantic.TypeAdapter[Any]) -> None:
        root: Any = adapter.core_schema
        self._defined = {each["ref"]: each for each in root.get("definitions", ())}
        self._packages, self.has_sets = set[str](), False
        inner = root
        while "fields" not in inner or inner["type"] == "dataclass":
            if (below := inner.get("schema") or self._defined.get(inner.get("schema_ref"))) is None:
                break
            inner = below
        given = inner.get("fields", {})
        named = given if isinstance(given, dict) else {each["name"]: each for each in given}
        self.whole = self._code(root, skipped=given)
        self.fields = [self._field(name, field) for name, field in named.items()]

    def _field(self, name: str, field: Any) -> Field:
        default = pydantic_core.to_json(field["schema"].get("default"), serialize_unknown=True)
        return Field(
            field.get("serialization_alias", name), exact.loads(default), self._code(field)
        )

    def _code(self, schema: Any, skipped: Any = None) -> Code:
        parts, functions, seen = list[Any](), list[Any](), set[str]()

        def walk(node: Any) -> None:
            if node is skipped and node is not None:
                return
            if isinstance(node, list | tuple):
                for each in node:
                    walk(each)
            elif isinstance(node, dict) and isinstance(node.get("type"), str):
                visit(node)
            elif isinstance(node, dict):
                walk(list(node.items()))
            else:
                parts.append(node)

        def visit(node: dict[str, Any]) -> None:
            self.has_sets |= node["type"] in ("set", "frozenset")
            if (link := node.get("schema_ref", "")) in self._defined and link not in seen:
                seen.add(link)
                walk(self._defined[link])
            if isinstance(kind := node.get("cls"), type):
                self._packages.add(kind.__module__.partition(".")[0])
                hooks = ["__init__"] * bool(node.get("custom_init"))
                hooks += _HOOKS[1:] if node.get("post_init") else ()
                functions.extend(getattr(kind, name, None) for name in hooks)
                for each in node.get("schema", {}).get("computed_fields") or ():
                    parts.append(inspect.getattr_static(kind, each["property_name"], None))
            for key, value in [*node.items(), *node.get("config", {}).items()]:
                if key in _NOTES or key in ("schema_ref", "config"):
                    continue
                if (callable(value) and key != "cls") or (value and _CHANGES.fullmatch(key)):
                    functions.append(value)
                # A default is data, whatever it looks like.
                (parts.append if key == "default" else walk)([key, value])

        walk(schema)
        self._described: set[types.FunctionType] = set()
        return Code(digest(self._describe([parts, functions], set())), bool(functions))

    def _describe(self, value: Any, seen: set[int], names: tuple[str, ...] = ()) -> Any:
        """`names` are the attributes that the function which holds the value may read."""
        if isinstance(value, str | bytes | int | float | None):
            return repr(value)
        if id(value) in seen:
            return "again"

        def each(*parts: Any, names: tuple[str, ...] = names) -> list[Any]:
            return [self._describe(part, seen | {id(value)}, names) for part in parts]

        match value:
            case set() | frozenset():
                return sorted(each(*value), key=str)
            case list() | tuple():
                return each(*value)
            case dict():
                return each(*value.keys(), *value.values())
            case re.Pattern():
                return each(value.pattern, value.flags)
            case functools.partial():
                return each(value.func, value.args, value.keywords)
            case property():
                return each(value.fget)
            case types.CodeType():
                return each(value.co_code, value.co_consts, value.co_names)
            case types.MethodType() if inspect.isfunction(value.__func__):
                return each(value.__func__, value.__self__, names=_names(value.__func__.__code__))
            case types.FunctionType() if value in self._described:
                return value.__qualname__
            case types.FunctionType():
                self._described.add(value)
                held = list(_enclosed(value))
                if not self._is_own(value.__module__, value.__code__.co_filename):
                    return each(value.__qualname__, *filter(inspect.isroutine, held))
                used = _names(value.__code__)
                held += [value.__globals__[name] for name in used if name in value.__globals__]
                return each(
                    value.__code__, value.__defaults__, value.__kwdefaults__, *held, names=used
                )
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return each(value.__wrapped__ if inspect.isdatadescriptor(wrapped) else wrapped)
        is_named = isinstance(value, type | types.ModuleType)
        shown = value.__name__ if is_named else re.sub(r" at 0x\w+", "", repr(value))
        module = inspect.getmodule(value if is_named else type(value))
        if module is None or not self._is_own(module.__name__, getattr(module, "__file__", None)):
            return shown
        read = [inspect.getattr_static(value, name, None) for name in (*names, "__call__")]
        return each(
            shown.rpartition(".")[2], {} if is_named else getattr(value, "__dict__", {}), *read
        )

    def _is_own(self, module: str | None, file: str | None) -> bool:
        """Whether it is the user's code, and no library's."""
        if file is None or file.startswith("<frozen"):
            return False
        return not file.startswith(_LIBRARIES) or str(module).partition(".")[0] in self._packages


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        # Its variable may not be set yet.
        with contextlib.suppress(ValueError):
            yield cell.cell_contents


def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return (*code.co_names, *(name for each in inner for name in _names(each)))

"""A tool's definition from a Python function's signature."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

from maskd_client._api.python_types import schema_of
from maskd_client._errors import GrammarError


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
    name = name_of(function)
    try:
        is_model = hasattr(function, "model_json_schema")
        parameters = schema_of(function) if is_model else _parameters(function)
    # A hint in quotes may name anything.
    except (TypeError, ValueError, NameError, AttributeError, SyntaxError) as error:
        refusal = GrammarError(f"tool {name!r}: {error}")
        refusal.tool = name
        raise refusal from error
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _parameters(function: Callable[..., Any]) -> Any:
    """pydantic reads a stand-in, which has only the parameters that a call can name."""
    bound = function.keywords if isinstance(function, functools.partial) else {}
    named = []
    for name, each in inspect.signature(function, eval_str=True).parameters.items():
        if each.kind is each.POSITIONAL_ONLY and each.default is each.empty:
            raise TypeError(f"{name} is positional-only, but a call names its arguments")
        if each.kind is each.VAR_KEYWORD and "Unpack" in str(typing.get_origin(each.annotation)):
            raise TypeError(f"{name} is unpacked; write its keys as parameters")
        if name not in bound and each.kind not in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
            named.append(each)

    stand_in: Any = lambda: None  # noqa: E731
    stand_in.__name__, stand_in.__signature__ = name_of(function), inspect.Signature(named)
    stand_in.__annotations__ = {p.name: p.annotation for p in named if p.annotation is not p.empty}
    # For names in quotes inside a hint, as in `list["Guest"]`.
    module = inspect.getmodule(getattr(function, "func", function))
    names = vars(module) if module else {}
    stand_in.__annotations__ = typing.get_type_hints(stand_in, names, include_extras=True)
    # pydantic leaves this out where `**kwargs` takes anything.
    return {"additionalProperties": True} | schema_of(stand_in)

"""Reading Python types. pydantic does that, and is imported only once there is one to read."""

import functools
import inspect
from typing import Any

from maskd_client._errors import GrammarError

_SCHEMA_METHODS = ("model_json_schema", "json_schema")


def is_type(value: Any) -> bool:
    """False for a schema in JSON's own values, and for what is neither."""
    return (
        isinstance(value, type)
        or type(value).__module__ in ("typing", "types", "typing_extensions")
        or any(callable(getattr(value, name, None)) for name in _SCHEMA_METHODS)
    )


def schema_of(kind: Any) -> Any:
    """A JSON Schema that allows what pydantic takes for the type. Raises GrammarError."""
    methods = (getattr(kind, name, None) for name in _SCHEMA_METHODS)
    method = next(filter(callable, methods), None) or adapter_for(kind).json_schema
    parameter = inspect.signature(method).parameters.get("schema_generator")
    # A model may write its own schema.
    if not parameter or getattr(parameter.default, "__module__", "") != "pydantic.json_schema":
        return method()
    from maskd_client._api.type_schemas import Generator

    return _or_refuse(kind, functools.partial(method, schema_generator=Generator))


def adapter_for(kind: Any) -> Any:
    """pydantic's `TypeAdapter`. Raises GrammarError."""
    try:
        import pydantic
    except ImportError:
        raise GrammarError("reading Python types needs pydantic; install it") from None

    if isinstance(kind, pydantic.TypeAdapter):
        return kind

    def adapter() -> Any:
        try:
            return pydantic.TypeAdapter(kind)
        except pydantic.PydanticUserError as error:
            if error.code != "typed-dict-version":
                raise
        from maskd_client._api.typed_dicts import Backport

        return pydantic.TypeAdapter(Backport().of(kind))

    return _or_refuse(kind, adapter)


def _or_refuse(kind: Any, read: Any) -> Any:
    import pydantic

    try:
        return read()
    except (pydantic.PydanticUserError, NameError) as error:
        reason = str(error).splitlines()[0].partition(" Set `arbitrary_types")[0]
        name = kind.__name__ if inspect.isfunction(kind) else f"{kind!r:.80}"
        raise GrammarError(f"{name} has no JSON Schema: {reason}") from error

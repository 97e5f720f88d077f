"""From what the caller wants back to a grammar, and from a finished text to that value."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Mapping
from typing import Any

import pydantic

import maskd_client as mc
from maskd._api import decimals
from maskd_client._api.python_types import adapter_for, schema_of
from maskd_client._api.type_schemas import DECIMAL

SCHEMA_OPTIONS = ("whitespace", "extra_properties", "best_effort", "key_order")


@dataclasses.dataclass(frozen=True)
class Output:
    spec: mc.Spec
    # Only for a Python type.
    adapter: pydantic.TypeAdapter[Any] | None = None

    @functools.cached_property
    def schema(self) -> Any:
        """None if the output is not JSON."""
        if not isinstance(self.spec, mc.JsonSchema):
            return True if isinstance(self.spec, mc.Json) else None
        return json.loads(self.spec._message().json_schema)

    def value(self, text: str) -> Any:
        """Runs a type's own validators. Raises ValidationFailed."""
        try:
            if self.adapter is None:
                return text if self.schema is None else json.loads(text)
            if self._has_decimals:
                return decimals.validate(self.adapter, self.schema, text)
            return self.adapter.validate_json(text)
        # A validator is the caller's own code.
        except Exception as error:
            raise mc.ValidationFailed(_explain(error)) from error

    def as_json(self, text: str, value: Any) -> str:
        """The value that `text` gave, as JSON with every digit. Raises ValidationFailed."""
        if self.adapter is None:
            return json.dumps(text, ensure_ascii=False) if self.schema is None else text
        try:
            return self.adapter.dump_json(value, by_alias=True, warnings=False).decode()
        # So is a serializer.
        except Exception as error:
            raise mc.ValidationFailed(f"the value cannot be written as JSON: {error}") from error

    @functools.cached_property
    def _has_decimals(self) -> bool:
        return DECIMAL in json.dumps(self.schema)


def _explain(error: Exception) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return f"reading the output raised {error!r}"
    faults = (f"{'.'.join(map(str, e['loc'])) or 'the value'}: {e['msg']}" for e in error.errors())
    return f"the output is no valid {error.title}: {'; '.join(faults)}"


def as_spec(output: Any, **options: Any) -> mc.Spec:
    """`options` are those of JsonSchema, which keeps a type as it is. Raises UsageError."""
    if not isinstance(output, mc.Spec):
        return mc.JsonSchema(output, **options)
    if options:
        raise mc.UsageError(f"with a Spec, give {', '.join(options)} to the Spec itself")
    return output


def read_output(output: mc.Spec) -> Output:
    """Raises GrammarError."""
    if not isinstance(output, mc.JsonSchema) or isinstance(output.schema, Mapping | bool | str):
        return Output(output)
    if output.schema is None or isinstance(output.schema, list | tuple | set):
        raise mc.GrammarError(
            f"the output is a type, a schema or a Spec, not {output.schema!r:.60}; "
            "for one of several values, use Literal[...] or Choice([...])"
        )
    # Refuse a function: pydantic would call it with whatever the model wrote.
    if inspect.isroutine(output.schema) or isinstance(output.schema, functools.partial):
        raise mc.GrammarError("the output is a type, not a function; for a call, use Tools([...])")
    adapter = adapter_for(output.schema)
    return Output(dataclasses.replace(output, schema=schema_of(adapter)), adapter)

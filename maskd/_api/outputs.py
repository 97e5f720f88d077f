"""From what the caller wants back to a grammar, and from a finished text to that value."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pydantic
from pydantic.json_schema import GenerateJsonSchema

import maskd_client as mc
from maskd._api.adapters import adapter_for
from maskd_client._api.python_types import mark

SCHEMA_OPTIONS = ("whitespace", "extra_properties", "best_effort", "key_order")


class Output(NamedTuple):
    spec: mc.Spec
    # Raises whatever the type's own validators raise.
    parse: Callable[[str], Any]

    def plain(self, text: str) -> Any:
        """Validates as `parse` does, but returns plain JSON values."""
        value = self.parse(text)
        return value if self.parse in (str, json.loads) else json.loads(text)


class _Schemas(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> Any:
        return mark(schema, super().generate_inner(schema))

    def decimal_schema(self, schema: Any) -> Any:
        # pydantic's schema also allows a string, to which neither digits nor bounds would apply.
        return super().decimal_schema(schema)["anyOf"][0]


def as_spec(output: Any, **options: Any) -> mc.Spec:
    """`options` are those of JsonSchema, which keeps a type as it is. Raises UsageError."""
    if not isinstance(output, mc.Spec):
        return mc.JsonSchema(output, **options)
    if options:
        raise mc.UsageError(f"with a Spec, give {', '.join(options)} to the Spec itself")
    return output


def read_output(output: mc.Spec) -> Output:
    """Raises GrammarError."""
    if not isinstance(output, mc.JsonSchema):
        return Output(output, json.loads if isinstance(output, mc.Json) else str)
    if isinstance(output.schema, Mapping | bool | str):
        return Output(output, json.loads)
    if output.schema is None or isinstance(output.schema, list | tuple | set):
        raise mc.GrammarError(
            f"the output is a type, a schema or a Spec, not {output.schema!r:.60}; "
            "for one of several values, use Literal[...] or Choice([...])"
        )
    # Refuse a function: pydantic would call it with whatever the model wrote.
    if inspect.isroutine(output.schema) or isinstance(output.schema, functools.partial):
        raise mc.GrammarError("the output is a type, not a function; for a call, use Tools([...])")
    try:
        adapter = output.schema
        if not isinstance(adapter, pydantic.TypeAdapter):
            adapter = adapter_for(adapter)
        schema = adapter.json_schema(schema_generator=_Schemas)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        reason = error.message.splitlines()[0].partition(" Set `arbitrary_types")[0]
        raise mc.GrammarError(f"{output.schema!r:.80} has no JSON Schema: {reason}") from error
    return Output(dataclasses.replace(output, schema=schema), adapter.validate_json)

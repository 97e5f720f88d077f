"""Whose request it is, for logs and metrics: its tenant, and the name of its schema or tools."""

from __future__ import annotations

import hashlib
import json
import logging
import zlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from maskd_client import _metrics
from maskd_client._wire.layout import MAX_NAME_CHARS
from maskd_client.engines._serving.options import Options

# A request's extra argument that carries the name from the API server to the scheduler.
NAME = "maskd_name"

_TOOLS_NAMED = 2
_SCHEMA_FIELDS = ("schema", "json_schema", "schema_")


class Sender(NamedTuple):
    tenant: str
    schema: str

    def __str__(self) -> str:
        """Quoted, so that a name cannot pass for more of the log."""
        return f"tenant={json.dumps(self.tenant)} schema={json.dumps(self.schema)}"

    def count_request(self) -> None:
        _metrics.count(_metrics.key("requests", **self._asdict()))

    def count_output(self, tokens: int, passes: int) -> None:
        _metrics.count(_metrics.key("output_tokens", schema=self.schema), tokens)
        _metrics.count(_metrics.key("passes_saved", schema=self.schema), max(0, tokens - passes))

    def report(self, request_id: str, status: HTTPStatus, logger: logging.Logger) -> None:
        """The error's message may quote a schema or an output, so only its caller gets that."""
        _metrics.count(_metrics.key("request_errors", status=str(status.value), **self._asdict()))
        logger.info("maskd answered %d: request_id=%s %s", status, json.dumps(request_id), self)


def of(options: Options, extra: Mapping[str, Any] | None, salt: str | None, source: Any) -> Sender:
    """`salt` is the request's salt for the prefix cache. `source` is its grammar, in any form."""
    name = (extra or {}).get(NAME) or unnamed(source)
    return Sender(tenant_of(options, extra, salt), str(name)[:MAX_NAME_CHARS])


def tenant_of(options: Options, extra: Mapping[str, Any] | None, salt: str | None) -> str:
    named = (extra or {}).get("maskd_tenant") if "tenant" in options.request_options else None
    if named not in (None, ""):
        return str(named)[:MAX_NAME_CHARS]
    if not salt:
        return options.tenant
    # A salt is a secret, and a tenant's name is logged. Hashed, it is never a gateway's name.
    return "salt:" + hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()[:32]


def unnamed(source: Any) -> str:
    return f"unnamed-{zlib.crc32(str(source).encode(errors='replace')):08x}"


def with_name(extra: Mapping[str, Any] | None, request: Any) -> dict[str, Any]:
    """A request's extra arguments, with the name that its other fields give, unless it has one."""
    return {NAME: name_in(request), **(extra or {})}


def name_in(request: Any) -> str:
    """For a request of any of the APIs, as an object or as JSON. Empty if it has no name."""
    choice, tools = _at(request, "tool_choice"), _at(request, "tools")
    names = []
    if isinstance(tools, list) and "none" not in (choice, _at(choice, "type")):
        names = list(filter(None, map(_tool_name, [choice] if _tool_name(choice) else tools)))
    if names:
        more = len(names) - _TOOLS_NAMED
        return ", ".join(names[:_TOOLS_NAMED]) + (f" and {more} more" if more > 0 else "")
    found = (
        _at(request, "response_format", "json_schema", "name"),
        _at(request, "text", "format", "name"),
        _at(request, "output_config", "format", "schema", "title"),
        # vLLM and SGLang each have their own name for the schema.
        *(_at(request, "response_format", "json_schema", key, "title") for key in _SCHEMA_FIELDS),
        _at(request, "structured_outputs", "json", "title"),
        "json_object" * (_at(request, "response_format", "type") == "json_object"),
    )
    # A format of Anthropic's has no name, so the engines give it that of its type.
    return next((n for n in found if n and isinstance(n, str) and n != "json_schema"), "")


def _tool_name(tool: Any) -> str:
    name = _at(tool, "function", "name") or _at(tool, "custom", "name") or _at(tool, "name")
    return name if isinstance(name, str) else ""


def _at(value: Any, *path: str) -> Any:
    for step in path:
        value = value.get(step) if isinstance(value, Mapping) else getattr(value, step, None)
    return value

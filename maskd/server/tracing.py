"""OpenTelemetry spans for compiles and slow steps. Off unless the OTEL_* variables ask for them."""

import os
import time
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")

_provider: Any = None


class BadTracing(Exception):
    pass


def is_on() -> bool:
    return _provider is not None


def set_up() -> None:
    """The SDK reads the other variables itself. Raises BadTracing."""
    global _provider
    names = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _first_of(_ENDPOINTS) else "none")
    if names.strip() == "none":
        return
    # Imported late, since it would slow every start.
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({SERVICE_NAME: "maskd"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name in map(str.strip, names.split(",")):
        if name == "otlp":
            name = (
                "otlp_proto_http" if _first_of(_PROTOCOLS).startswith("http") else "otlp_proto_grpc"
            )
        found = metadata.entry_points(group="opentelemetry_traces_exporter", name=name)
        if not found:
            raise BadTracing(f"OTEL_TRACES_EXPORTER names {name!r}, which is not installed")
        provider.add_span_processor(BatchSpanProcessor(found[name].load()()))
    _provider = provider


def record(name: str, began: float, attributes: Mapping[str, str | int | Sequence[str]]) -> None:
    """Records a trace span from `began`, a time.monotonic() value, until now."""
    if _provider is not None:
        start = time.time_ns() - round((time.monotonic() - began) * 1e9)
        named = {f"maskd.{key}": value for key, value in attributes.items() if value != ""}
        _provider.get_tracer("maskd").start_span(name, attributes=named, start_time=start).end()


def shut_down() -> None:
    """Exports the trace spans that are still buffered."""
    if _provider is not None:
        _provider.shutdown()


def _first_of(variables: Sequence[str]) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")

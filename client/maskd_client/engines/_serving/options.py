"""An operator's choices for a serving engine, from MASKD_* variables, and a request's own."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from maskd_client import UsageError
from maskd_client._api.client import STATE_CACHE_BYTES
from maskd_client._api.specs import ANY_IF_POSSIBLE

_PREFIX = "maskd_"
_USUAL_FOR_REQUESTS = ("whitespace", "extra_properties", "best_effort", "key_order", "steer")
# A compile on xgrammar can take a thousand times as long, so the operator has to allow it.
_FOR_REQUESTS = (*_USUAL_FOR_REQUESTS, "backend")


@dataclass(frozen=True)
class Options:
    target: str = ""
    transport: str = "auto"
    step_timeout: float = 2.0
    recovery_timeout: float = 2.0
    backend: str = "auto"
    # Empty follows the engine's own setting.
    whitespace: str = ""
    extra_properties: bool = False
    best_effort: bool = True
    spans: bool = True
    fallback: bool = False
    shadow: bool = False
    steer: bool = False
    state_cache_bytes: int = STATE_CACHE_BYTES
    # Empty is any order for tool calls, and the schema's order elsewhere.
    key_order: str = ""
    request_options: tuple[str, ...] = _USUAL_FOR_REQUESTS
    drafts: bool = True

    @classmethod
    def from_environment(cls) -> Options:
        values = {}
        for name, read in _READERS.items():
            if text := os.environ.get(variable := f"MASKD_{name.upper()}", "").strip():
                try:
                    values[name] = read(text)
                except ValueError as error:
                    raise UsageError(f"{variable} is {text!r}, but {error}") from None
        if "target" not in values:
            raise UsageError("set MASKD_TARGET to the daemon's address, such as unix:maskd.sock")
        return cls(**values)

    def for_request(self, given: Mapping[str, Any] | None) -> Options:
        """With the `maskd_*` entries of a request's extra arguments. Raises UsageError."""
        values = {}
        for key, value in (given or {}).items():
            if not key.startswith(_PREFIX) or (name := key.removeprefix(_PREFIX)) == "tenant":
                continue
            if name not in self.request_options:
                allowed = ", ".join(_PREFIX + name for name in (*self.request_options, "tenant"))
                raise UsageError(f"a request cannot set {key!r:.60} here. It can set {allowed}")
            try:
                values[name] = _READERS[name](str(value))
            except ValueError as error:
                raise UsageError(f"{key} is {value!r:.60}, but {error}") from None
        return replace(self, **values) if values else self

    def for_schemas(self, compact: bool, for_calls: bool = False) -> dict[str, Any]:
        return {
            "whitespace": self.whitespace or ("compact" if compact else "spaced"),
            "extra_properties": self.extra_properties,
            "best_effort": self.best_effort,
            "key_order": self.key_order or (ANY_IF_POSSIBLE if for_calls else "schema"),
        }

    def explain(self, error: BaseException, field: str) -> str:
        """A refusal advises an argument in Python. Over HTTP it goes in the request's `field`."""

        def advice(match: re.Match[str]) -> str:
            name, value = match[1], match[2].lower()
            if name in self.request_options:
                return f'set "{_PREFIX}{name}": {value} in the request\'s {field}'
            return f"ask the server's operator to set MASKD_{name.upper()}={value}"

        return re.sub(rf"pass ({'|'.join(_FOR_REQUESTS)})=(True|False)", advice, str(error))


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text.lower()

    return read


def _boolean(text: str) -> bool:
    return _one_of("true", "false", "1", "0")(text) in ("true", "1")


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not math.isfinite(float(text)):
        raise ValueError("must be a number of seconds")
    return float(text)


def _names(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.split(",")]
    return () if names == ["none"] else tuple(map(_one_of(*_FOR_REQUESTS), names))


def read_size(text: str) -> int:
    """In bytes, of which 1K is 1024."""
    match = re.fullmatch(r"(\d+) ?(?:([KMG])(?:iB?|B)?)?", text.strip(), re.IGNORECASE)
    if match is None:
        raise ValueError("must be a size such as 65536, 64M or 1G")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


_READERS: dict[str, Callable[[str], Any]] = {
    "target": str,
    "transport": _one_of("auto", "cuda_ipc", "shared_memory", "inline"),
    "step_timeout": _seconds,
    "recovery_timeout": _seconds,
    "backend": _one_of("auto", "xgrammar", "llguidance"),
    "whitespace": _one_of("spaced", "compact", "flexible"),
    "extra_properties": _boolean,
    "best_effort": _boolean,
    "spans": _boolean,
    "fallback": _boolean,
    "shadow": _boolean,
    "steer": _boolean,
    "state_cache_bytes": read_size,
    "key_order": _one_of("schema", "any"),
    "request_options": _names,
    "drafts": _boolean,
}

"""A serving engine's options: the MASKD_* variables, and a request's overrides."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from maskd_client import GrammarError, UsageError
from maskd_client._api.client import STATE_CACHE_BYTES

_PREFIX = "maskd_"
_DEFAULT_FOR_REQUESTS = (
    *("whitespace", "extra_properties", "best_effort", "key_order"),
    *("steer", "auto_tools"),
)
# The operator has to allow these. A compile on xgrammar can take a thousand times as long, and a
# caller who names another's tenant takes its share and sees what its drafts have learned.
_FOR_REQUESTS = (*_DEFAULT_FOR_REQUESTS, "backend", "tenant")

_Value = TypeVar("_Value")


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text.lower()

    return read


def read_boolean(text: str) -> bool:
    return _one_of("true", "false", "1", "0")(text) in ("true", "1")


def read_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise ValueError("must be a number of seconds")


def _names(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.split(",")]
    return () if names == ["none"] else tuple(map(_one_of(*_FOR_REQUESTS), names))


def read_size(text: str) -> int:
    """In bytes, of which 1K is 1024."""
    match = re.fullmatch(r"(\d+) ?(?:([KMG])(?:iB?|B)?)?", text.strip(), re.IGNORECASE)
    if match is None:
        raise ValueError("must be a size such as 65536, 64M or 1G")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _option(default: _Value, read: Callable[[str], _Value]) -> _Value:
    """`read` takes the option's text, and raises ValueError with what it must be."""
    return field(default=default, metadata={"read": read})


@dataclass(frozen=True)
class Options:
    # If empty, the engine starts a daemon of its own.
    target: str = _option("", str)
    transport: str = _option("auto", _one_of("auto", "cuda_ipc", "shared_memory", "inline"))
    step_timeout: float = _option(2.0, read_seconds)
    recovery_timeout: float = _option(2.0, read_seconds)
    backend: str = _option("auto", _one_of("auto", "xgrammar", "llguidance"))
    # If empty, the engine's own whitespace setting decides.
    whitespace: str = _option("", _one_of("auto", "spaced", "compact", "flexible"))
    extra_properties: bool = _option(False, read_boolean)
    best_effort: bool = _option(True, read_boolean)
    spans: bool = _option(True, read_boolean)
    fallback: bool = _option(False, read_boolean)
    shadow: bool = _option(False, read_boolean)
    steer: bool = _option(False, read_boolean)
    state_cache_bytes: int = _option(STATE_CACHE_BYTES, read_size)
    # If empty, it is "any" for tool calls, and "auto" for other JSON.
    key_order: str = _option("", _one_of("auto", "schema", "any"))
    request_options: tuple[str, ...] = _option(_DEFAULT_FOR_REQUESTS, _names)
    drafts: bool = _option(True, read_boolean)
    auto_tools: bool = _option(True, read_boolean)
    # For the requests that name none.
    tenant: str = _option("", str)

    @classmethod
    def _read(cls, name: str, text: str) -> Any:
        return cls.__dataclass_fields__[name].metadata["read"](text)

    @classmethod
    def from_environment(cls) -> Options:
        values = {}
        for name in cls.__dataclass_fields__:
            if text := os.environ.get(variable := f"MASKD_{name.upper()}", "").strip():
                try:
                    values[name] = cls._read(name, text)
                except ValueError as error:
                    raise UsageError(f"{variable} is {text!r}, but {error}") from None
        return cls(**values)

    def describe(self) -> str:
        """The variables that differ from their defaults, for an engine's log."""
        changed = [
            f"MASKD_{name.upper()}={','.join(value) or 'none' if type(value) is tuple else value}"
            for name, value in vars(self).items()
            if value != self.__dataclass_fields__[name].default and name != "target"
        ]
        return " ".join(changed) or "the default options"

    def for_request(self, given: Mapping[str, Any] | None) -> Options:
        """These options with a request's `maskd_*` overrides applied. Raises UsageError."""
        values = {}
        for key, value in (given or {}).items():
            # A name changes only what logs and metrics call the request's grammar.
            if not key.startswith(_PREFIX) or key == f"{_PREFIX}name":
                continue
            if (name := key.removeprefix(_PREFIX)) not in self.request_options:
                allowed = ", ".join(_PREFIX + name for name in self.request_options) or "nothing"
                raise UsageError(
                    f"a request cannot set {key!r:.60} here. MASKD_REQUEST_OPTIONS allows {allowed}"
                )
            if name == "tenant":
                continue
            try:
                values[name] = self._read(name, str(value))
            except ValueError as error:
                raise UsageError(f"{key} is {value!r:.60}, but {error}") from None
        return replace(self, **values) if values else self

    def for_schemas(self, compact: bool, for_calls: bool = False) -> dict[str, Any]:
        return {
            "whitespace": self.whitespace or ("compact" if compact else "auto"),
            "extra_properties": self.extra_properties,
            "best_effort": self.best_effort,
            "key_order": self.key_order or ("any" if for_calls else "auto"),
        }

    def explain(self, error: BaseException, field: str) -> str:
        """The error's message, with advice for Python callers reworded for HTTP callers.

        `field` is the part of the request that holds its overrides.
        """
        if not isinstance(error, GrammarError) or error._cause != "unenforceable":
            return str(error)
        remedy = "ask the server's operator to set MASKD_BEST_EFFORT=true"
        if "best_effort" in self.request_options:
            remedy = f'set "{_PREFIX}best_effort": true in the request\'s {field}'
        return f"{error._fact}, or {remedy} to have it checked when the output ends"

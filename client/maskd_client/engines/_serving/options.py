"""An operator's choices for a serving engine, from MASKD_* variables."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from maskd_client import UsageError
from maskd_client._api.client import STATE_CACHE_BYTES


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
    best_effort: bool = False
    spans: bool = True
    fallback: bool = False
    shadow: bool = False
    steer: bool = False
    state_cache_bytes: int = STATE_CACHE_BYTES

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

    def for_schemas(self, compact: bool) -> dict[str, Any]:
        return {
            "whitespace": self.whitespace or ("compact" if compact else "spaced"),
            "extra_properties": self.extra_properties,
            "best_effort": self.best_effort,
        }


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
}

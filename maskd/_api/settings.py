"""How a call decodes, whichever kind of model it has."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import maskd_client as mc

MAX_TOKENS = 1024
BATCH_SIZE = 16


@dataclass(frozen=True)
class Settings:
    """Raises UsageError."""

    batch_size: int = BATCH_SIZE
    max_tokens: int = MAX_TOKENS
    temperature: float | None = None
    seed: int | None = None
    raw: bool = False
    steer: bool = False
    retries: int = 0
    confidence: bool = False
    backend: str = "auto"
    enable_thinking: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    # For the engine or the server, such as `top_p`.
    others: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("max_tokens", 1), ("retries", 0)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise mc.UsageError(f"{name} must be a whole number from {least}, not {value!r}")
        heat = self.temperature
        if heat is not None and not (isinstance(heat, Real) and float(heat) >= 0):
            raise mc.UsageError(f"temperature must be 0 or more, not {heat!r}")
        if not isinstance(self.seed, Integral | None):
            raise mc.UsageError(f"seed must be a whole number, not {self.seed!r}")
        if not isinstance(self.enable_thinking, bool | None):
            raise mc.UsageError(f"enable_thinking is True or False, not {self.enable_thinking!r}")
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise mc.UsageError("chat_template_kwargs is a mapping from names to values")
        if self.raw and self.template_variables:
            raise mc.UsageError("a raw prompt gets no chat template, so none of its options")

    @property
    def template_variables(self) -> dict[str, Any]:
        given = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return {**(self.chat_template_kwargs or {}), **given}


NAMES = tuple(each.name for each in fields(Settings) if each.name != "others")


def refuse_unknown(given: Collection[str], known: Collection[str], where: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise mc.UsageError(f"{name} is no option {where}{hint}")

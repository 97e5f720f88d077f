"""Showing an output on a terminal: its forced tokens, or the pressure on it."""

from __future__ import annotations

import codecs
import os
import sys
from typing import TYPE_CHECKING, TextIO

from maskd.cli.console import inert, paint, show, table, tell

if TYPE_CHECKING:
    import maskd_client as mc
    from maskd_client.engines.transformers import Result

_FORCED = "bold cyan"
# Each colour, with the least removed probability that gets it.
_HEAT = ((0.9, "bold red"), (0.5, "yellow"))


def wants_color(choice: str) -> bool:
    if choice == "auto":
        return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return choice == "always"


class Printer:
    """For one output. The reasoning and its marker go to stderr, and so may the answer."""

    def __init__(
        self, client: mc.Client, reasoning: mc.Reasoning | None, color: bool, to_stdout: bool = True
    ) -> None:
        self._out = sys.stdout if to_stdout else sys.stderr
        self._vocabulary, self._stop_tokens = client.vocabulary, client.stop_tokens
        self._marker = str(reasoning.marker).encode(errors="replace") if reasoning else b""
        self._color, self._thought = color, b""
        # A character may be split across tokens.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def stream(self, _: int, tokens: list[int], forced: bool) -> None:
        self._write(tokens, _FORCED if forced else "")

    def summarize(self, result: Result) -> None:
        count, passes = len(result.tokens), result.forward_passes
        forced = self._paint(f"{result.forced_tokens} forced", _FORCED)
        noun = "pass" if passes == 1 else "passes"
        summary = f"{count} tokens, {forced}: {passes} forward {noun}, {count - passes} saved"
        print(summary, file=sys.stderr)

    def explain(self, result: Result) -> None:
        overruled = []
        pairs = zip(result.tokens, result.pressure or (), strict=False)
        for place, (token, pressure) in enumerate(pairs):
            self._write([token], next((c for least, c in _HEAT if pressure.removed >= least), ""))
            if pressure.wanted is not None:
                got, wanted = self._quote(token), self._quote(pressure.wanted)
                overruled.append([str(place + 1), f"{pressure.removed:.1%}", got, wanted])
        print(file=self._out, flush=True)
        if overruled:
            show(table(["token", "removed", "written", "wanted"], overruled, left=4), stderr=True)
        if result.pressure is not None:
            tell(
                f"the model was overruled at {len(overruled)} of {len(result.tokens)} tokens; "
                f"removed mass {result.removed_mass:.2f}, log of allowed {result.log_allowed:.1f}"
            )

    def _write(self, tokens: list[int], color: str) -> None:
        data = self._vocabulary.decode(t for t in tokens if t not in self._stop_tokens)
        if self._marker:
            _, found, answer = (self._thought + data).partition(self._marker)
            self._thought += data
            self._put(data[: len(data) - len(answer)], color, sys.stderr, "\n" if found else "")
            self._marker, data = b"" if found else self._marker, answer
        self._put(data, color, self._out)

    def _put(self, data: bytes, color: str, file: TextIO, end: str = "") -> None:
        text = self._decoder.decode(data)
        shown = inert(text) if file.isatty() else text
        print(self._paint(shown, color), end=end, file=file, flush=True)

    def _paint(self, text: str, color: str) -> str:
        return paint(text, color) if self._color and color else text

    def _quote(self, token: int) -> str:
        known = token < len(self._vocabulary.tokens)
        return repr(self._vocabulary.tokens[token].decode(errors="replace") if known else token)

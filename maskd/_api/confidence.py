"""How likely the model found each field of an output, among the tokens that the masks allowed.

Each token that it might have written instead leaves the output at some byte, and takes its
probability from the field that holds that byte. One that differs only in layout takes nothing.
"""

import bisect
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import maskd_client as mc
from maskd._api.outputs import Output
from maskd._api.places import LEXEME, Place, listed_values, places, takes
from maskd._api.result import Result

# The text of a stop token.
END = b"\xff"

_SPACE, _IN_NUMBERS = b" \t\r\n", b"0123456789.eE+-"
# Options that begin alike cost a pass to tell apart. Below this probability they share it evenly.
_WORTH_A_PASS, _MAX_PASSES = 0.005, 32


class Token(NamedTuple):
    text: bytes
    probability: float
    id: int = -1


class Position(NamedTuple):
    written: bytes
    # The likeliest tokens that the mask allowed.
    tokens: list[Token]


# The likeliest tokens after the output's first N and then others, where only these texts can come.
Follow = Callable[[int, list[Token], list[bytes]], list[Token]]


def rate(result: Result, output: Output, positions: list[Position], follow: Follow) -> None:
    """Fills in the result, unless the positions do not spell its text."""
    text, data = result.text.encode(), b"".join(position.written for position in positions)
    # Reasoning may come first.
    if (skipped := data.rfind(text)) < 0:
        return
    is_json = output.schema is not None
    found = places(text, output.schema) if is_json else [Place((), 0, 0, len(text) + 1, [{}])]
    answer = _Answer(text + END, positions, skipped, found if is_json else [])
    result.confidence, result.choices = {}, {}
    for place in found:
        if not place.path and is_json and text[place.start :].startswith(b"{"):
            continue
        name, options = ".".join(map(str, place.path)), _options(place, output.spec)
        written = answer.data[place.start : place.end]
        if len(options) < 2 or written not in options:
            result.confidence[name] = answer.probability(place.chosen, place.end)
            continue
        shares = answer.shares(place, list(options), follow)
        result.confidence[name] = answer.probability(place.chosen, place.start) * shares[written]
        ranked = sorted(options, key=shares.__getitem__, reverse=True)
        result.choices[name] = {options[each]: shares[each] for each in ranked}


def _options(place: Place, spec: mc.Spec) -> dict[bytes, Any]:
    """By their spelling. Empty unless the values are listed."""
    if isinstance(spec, mc.Choice):
        return {text.encode() + END: text for text in spec.strings}
    lists = [listed_values(each) for each in place.schemas]
    values = [value for each in lists for value in each or ()]
    if None in lists or any(isinstance(value, list | dict) for value in values):
        return {}
    return {json.dumps(v, ensure_ascii=False).encode(errors="replace"): v for v in values}


class _Answer:
    def __init__(
        self, data: bytes, positions: list[Position], skipped: int, found: list[Place]
    ) -> None:
        self.data, self._positions = data, positions
        ends = itertools.accumulate((len(each.written) for each in positions), initial=-skipped)
        self._offsets = list(ends)[:-1]
        # Whether JSON allows whitespace before each byte.
        self._is_loose = bytearray([bool(found)]) * len(data)
        for lexeme in LEXEME.finditer(data[:-1]) if found else ():
            self._is_loose[lexeme.start() + 1 : lexeme.end()] = bytes(len(lexeme[0]) - 1)
        # Inside a string, a token that splits the same text elsewhere is the start of another.
        self._is_free = bytearray([not found]) * len(data)
        self._number_ends, self._could_be_numbers = set[int](), set[int]()
        for place in found:
            if data[place.start] == ord('"'):
                self._is_free[place.start + 1 : place.end] = b"\1" * (place.end - place.start - 1)
            if data[place.start] in _IN_NUMBERS:
                self._number_ends.add(place.end)
            elif any(takes(each, "number", "integer") for each in place.schemas):
                self._could_be_numbers.add(place.start)

        for offset in self._offsets:
            if 0 <= offset < len(data):
                self._is_free[offset] = False

        kept = defaultdict[float, float](float)
        for position, offset in zip(positions, self._offsets, strict=True):
            if 0 <= offset < len(data):
                for where, share in self._kept(position, offset):
                    kept[where] += math.log(max(share, 1e-30))
        self._where = sorted(kept)
        self._sums = list(itertools.accumulate(map(kept.__getitem__, self._where), initial=0.0))

    def probability(self, start: int, end: int) -> float:
        """That the model writes these bytes, once it has written those before them."""
        first, last = (bisect.bisect_left(self._where, offset) for offset in (start, end))
        return min(1.0, math.exp(self._sums[last] - self._sums[first]))

    def _kept(self, position: Position, offset: int) -> Iterator[tuple[float, float]]:
        """Each place where other tokens leave the output, and the share that goes on."""
        lost, ahead = defaultdict[float, float](float), self._after_layout(offset)
        lost[ahead] = max(0.0, 1 - sum(token.probability for token in position.tokens))
        is_layout = offset + len(position.written) <= ahead
        for text, probability, _ in position.tokens:
            where, rest = self._walk(offset, text, len(self.data))
            if text == position.written:
                lost[math.inf] += probability
            elif rest:
                # A longer number is a change to that number.
                is_longer = where in self._number_ends and rest[0] in _IN_NUMBERS
                lost[where - is_longer / 2] += probability
            elif where > ahead or is_layout or offset in self._number_ends:
                is_inside = where < len(self.data) and self._is_free[where]
                lost[where if is_inside else math.inf] += probability
            elif ahead in self._could_be_numbers and text.endswith(b" "):
                # Most tokenizers write the space before a number by itself.
                lost[ahead] += probability
        left = lost.pop(math.inf, 0.0)
        for place, mass in sorted(lost.items(), reverse=True):
            if mass:
                yield place, left / (left + mass)
                left += mass

    def _after_layout(self, offset: int) -> int:
        while self._is_loose[offset] and self.data[offset] in _SPACE:
            offset += 1
        return offset

    def _walk(self, offset: int, text: bytes, limit: int) -> tuple[int, bytes]:
        """How far a token agrees with the output but for layout, and what is then left of it."""
        for index, byte in enumerate(text):
            if offset < len(self.data) and self._is_loose[offset]:
                if byte in _SPACE:
                    continue
                offset = self._after_layout(offset)
            if offset >= limit or byte != self.data[offset]:
                return offset, text[index:]
            offset += 1
        return offset, b""

    def shares(self, place: Place, options: list[bytes], follow: Follow) -> dict[bytes, float]:
        """The probability of each option. They add up to 1."""
        shares, passes = dict.fromkeys(options, 0.0), itertools.count()

        def share_out(mass: float, live: list[bytes]) -> None:
            for option in live:
                shares[option] += mass / len(live)

        def branch(
            index: int, path: list[Token], begun: bytes, live: list[bytes], mass: float
        ) -> None:
            tokens = []
            if len(live) > 1 and mass >= _WORTH_A_PASS and next(passes) < _MAX_PASSES:
                tokens = follow(index, path, [option[len(begun) :] for option in live])
            steps = [(t, begun + t.text if begun else t.text.lstrip()) for t in tokens]
            steps = [(t, text) for t, text in steps if text and _leading_to(live, text)]
            if not (total := sum(token.probability for token, _ in steps)):
                return share_out(mass, live)
            for token, text in steps:
                part = mass * token.probability / total
                branch(index, [*path, token], text, _leading_to(live, text), part)
            return None

        # From the token that holds the mark before the value, since another might reach into it.
        mark = len(self.data[: place.start].rstrip(_SPACE)) - 1
        mass, live = 1.0, options
        for index in range(
            bisect.bisect_right(self._offsets, max(mark, 0)) - 1, len(self._offsets)
        ):
            position, offset = self._positions[index], self._offsets[index]
            if offset < 0 or len(live) < 2:
                continue
            own, others, same = self._begun(place, offset, position.written), [], 0.0
            for token in position.tokens:
                if (begun := self._begun(place, offset, token.text)) == own:
                    same += token.probability
                elif begun is not None and (leads := _leading_to(live, begun, token.text)):
                    others.append((token, begun, leads))
            total = same + sum(token.probability for token, _, _ in others) or 1.0
            for token, begun, leads in others:
                branch(index, [token], begun, leads, mass * token.probability / total)
            mass, live = mass * same / total, _leading_to(live, own) if own else live
        share_out(mass, live)
        return shares

    def _begun(self, place: Place, offset: int, text: bytes) -> bytes | None:
        """The value's text so far, with this token. None if the token does not lead there."""
        if offset > place.start:
            return self.data[place.start : offset] + text
        where, rest = self._walk(offset, text, place.start)
        return rest if where == place.start or not rest else None


def _leading_to(options: list[bytes], begun: bytes, token: bytes = b"") -> list[bytes]:
    """The options that a value may still be. After a space by itself, those are the numbers."""
    if not begun:
        return [each for each in options if token.endswith(b" ") and each[0] in b"-0123456789"]
    return [
        each
        for each in options
        if each.startswith(begun)
        or (
            begun.startswith(each) and not (each[-1:].isdigit() and begun[len(each)] in _IN_NUMBERS)
        )
    ]

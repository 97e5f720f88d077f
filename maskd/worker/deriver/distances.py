"""How unlikely a model is to write a token. Exploring visits the nearest states first."""

from maskd.tokens.spacing import Habit, Spacing

# No state this far is explored.
TOO_FAR = 1000

# A number has a state for each count of digits, and most numbers are short.
_DIGITS = 200
# Where any value may come, each way to nest has states of its own.
_ANY_CONTAINER = 450
# A model seldom writes the beginning of a word that it could write as one token.
_PART_OF_A_WORD = 400
_OTHER_LAYOUT = 100
_LONG_TOKEN = 16
_MARKS = b'{}[],:" \t\r\n'


class Distances:
    """For the tokens of one state, given the texts of all that it has edges for."""

    def __init__(self, texts: list[bytes], spacing: Spacing, habit: Habit) -> None:
        self._spacing, self._habit = spacing, habit
        words = [text for text in texts if text[-1] not in _MARKS]
        self._beginnings = {text[:n] for text in words for n in range(1, len(text))}
        # A token may end a key or a string, and go on into the next value.
        starts = {text.lstrip(b'":, ')[:1] for text in texts if text[0] in _MARKS}
        self._has_any_value = {b"{", b"["} <= starts

    def of(self, text: bytes) -> int:
        if len(text) > _LONG_TOKEN or b"\\" in text or "\ufffd" in text.decode(errors="replace"):
            return TOO_FAR
        distance = 1 + _OTHER_LAYOUT * self._habit.is_against(self._spacing, text)
        if text.isdigit():
            return distance + _DIGITS
        if self._has_any_value:
            distance += _ANY_CONTAINER * (text.count(b"{") + text.count(b"["))
        return distance + _PART_OF_A_WORD * (text in self._beginnings and text[-1] not in _MARKS)

"""Forced text under `whitespace="auto"`: what the grammar forces, once the layout is filled in.

Only whitespace is ever chosen for the model, and only whitespace that the same object has shown.
"""

from typing import NamedTuple

from maskd._memo import MANY, remember
from maskd.backends.base import Matcher
from maskd.tokens.spacing import ONLY_IN_FREE_TEXT, OUTSIDE, Container, Habit, Mode, Spacing
from maskd.tokens.spelling import Speller
from maskd.tokens.vocab import Vocab

# A longer forced text is not followed to its end, to see what whitespace comes after it.
_MAX_FOLLOWED_BYTES = 1024


class Forced(NamedTuple):
    text: bytes
    # What follows it if the model keeps to its habit. It is only ever a draft.
    likely: bytes = b""


_NOTHING = Forced(b"")
# The same few gaps and marks are tried at every key.
_spell = remember(MANY)(Speller.spell)


class Holder:
    def __init__(self, vocab: Vocab, habit: Habit) -> None:
        self._tokens, self._habit = vocab.tokens, habit
        # One speller serves all grammars. It can spell JSON, which names no special token.
        self._speller = vocab.speller(vocab.ban(frozenset()).tokens)

    def after(self, spacing: Spacing, token: int, matcher: Matcher | None) -> Spacing:
        """`matcher` stands before the token. Within a span it is None, since no text is free."""
        following = spacing.after(self._tokens[token]) if token < len(self._tokens) else spacing
        is_entering = spacing is OUTSIDE and following is not OUTSIDE
        if is_entering and matcher and self._takes(matcher, ONLY_IN_FREE_TEXT):
            return OUTSIDE
        return following

    def forces_nothing(self, matcher: Matcher, spacing: Spacing, last_token: int) -> bool:
        """True only where no span can begin or go on. Inside a character, one may go on unseen."""
        is_whole = self._tokens[last_token][-1:].isascii()
        return is_whole and spacing.mode != Mode.BETWEEN and not matcher.forced_bytes()

    def forced(self, matcher: Matcher, spacing: Spacing) -> Forced:
        """Leaves the matcher where it was."""
        text = piece = matcher.forced_bytes()
        if not text and spacing.mode != Mode.BETWEEN:
            return _NOTHING
        held: bytes | None = None
        taken = 0
        while len(text) < _MAX_FOLLOWED_BYTES:
            spacing = spacing.after(piece)
            habit: Container | None = None if held is None else self._habit.shown
            if (gap := spacing.expected(habit)) is None and held is None:
                held, gap = text, spacing.expected(self._habit.shown)
            if gap is None or not gap.startswith(spacing.gap):
                break
            if (count := self._advance(matcher, piece)) is None:
                break
            taken += count
            if not (piece := self._filled(matcher, spacing, gap[len(spacing.gap) :])):
                break
            text += piece
        if taken:
            matcher.rollback(taken)
        return Forced(text) if held is None else Forced(held, text[len(held) :])

    def _filled(self, matcher: Matcher, spacing: Spacing, gap: bytes) -> bytes:
        """The gap, and the text that is then forced. Empty if the grammar leaves a choice."""
        if spacing.last == b":":
            # No more whitespace can follow the one space, so what the value begins with shows.
            return b"" if spacing.gap else gap + self._after(matcher, b" ")[1:]
        # These tell a gap in JSON from text in a string that only looks like one.
        if not self._takes(matcher, b"\r") or self._takes(matcher, b"x"):
            return b""
        if spacing.last in b"{,":
            return self._after(matcher, gap + b'"')
        return b"" if self._takes(matcher, b",") else self._after(matcher, gap + spacing.closer)

    def _after(self, matcher: Matcher, text: bytes) -> bytes:
        """The text and what is forced after it, or nothing if the grammar rejects it."""
        if not (count := self._advance(matcher, text)):
            return b""
        text += matcher.forced_bytes()
        matcher.rollback(count)
        return text

    def _takes(self, matcher: Matcher, text: bytes) -> bool:
        if count := self._advance(matcher, text):
            matcher.rollback(count)
        return bool(count)

    def _advance(self, matcher: Matcher, text: bytes) -> int | None:
        """Returns how many tokens the text took, or None if the matcher has not moved past it."""
        if (tokens := _spell(self._speller, text)) is None:
            return None
        if (count := matcher.accept_all(tokens)) == len(tokens):
            return count
        if count:
            matcher.rollback(count)
        return None

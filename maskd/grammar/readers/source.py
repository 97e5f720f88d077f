"""What the readers share: a file's text, its mistakes, and its references to tokens."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from maskd.grammar import cfg
from maskd.grammar.parts import Slot
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Ranges

MAX_COUNT = 1 << 30

_IDS = re.compile(r"<\[(\^?)(\*|\d{1,10}(?:-\d{1,10})?(?:,\d{1,10}(?:-\d{1,10})?)*)\]>")


class Mistake(Exception):
    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")
        self.line = line


class Foreign(Exception):
    """The file uses an extension that only its own library can follow."""

    def __init__(self, line: int, extension: str) -> None:
        super().__init__(f"line {line} has {extension[:40]!r}, so a library reads this file itself")
        self.line = line


class Vocabulary(Protocol):
    @property
    def tokens(self) -> Sequence[bytes]: ...
    @property
    def special(self) -> frozenset[int]: ...


class Tokens(cfg.Rule):
    """One token whose id is in these ranges, whatever its text."""

    __slots__ = ("ids", "line")

    def __init__(self, ids: Ranges, line: int) -> None:
        # A placeholder, so that the rule counts as matching something. Each writer replaces it.
        super().__init__([("\0",)])
        self.ids, self.line = ids, line


class Read(NamedTuple):
    root: cfg.Rule
    # The text in which it may name special tokens.
    mentions: str
    # Its schemas. Until they are filled, their rules count as matching something.
    slots: Sequence[Slot] = ()
    # Whether ignored text may stand between its terminals.
    has_gaps: bool = False


def normal(text: str) -> str:
    """As it would be read in text mode, whichever system saved it."""
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))


def read_tokens(
    text: str, negated: bool, line: int, vocabulary: Vocabulary | None
) -> tuple[Tokens, str]:
    """Reads `<text>` or `<[ids]>`. Also returns the texts of the special tokens that it names."""
    if vocabulary is None:
        raise Mistake(line, f"a tool's input takes no tokens, such as {text}")
    tokens = vocabulary.tokens
    if found := _IDS.fullmatch(text):
        spans = [] if found[2] == "*" else [item.split("-") for item in found[2].split(",")]
        pairs = [(int(span[0]), int(span[-1]) + 1) for span in spans]
        if not all(start < end <= len(tokens) for start, end in pairs):
            raise Mistake(line, f"{text} needs ids from 0 to {len(tokens) - 1}, the lower first")
        negated ^= bool(found[1]) ^ (found[2] == "*")
    else:
        data = text.encode()
        ids = [token for token in vocabulary.special if tokens[token] == data]
        if not ids and data not in tokens:
            raise Mistake(line, f"{text} is not one token of this tokenizer; put it in quotes")
        pairs = [(token, token + 1) for token in ids or [tokens.index(data)]]
    ranges = a.merge(pairs)
    if negated:
        bounds = [0, *[bound for pair in ranges for bound in pair], len(tokens)]
        if not (others := a.merge(zip(bounds[::2], bounds[1::2], strict=True))):
            raise Mistake(line, f"{text} excludes every token")
        return Tokens(others, line), ""
    named = (t for t in sorted(vocabulary.special) if any(s <= t < e for s, e in ranges))
    return Tokens(ranges, line), "\n".join(
        tokens[token].decode(errors="replace") for token in named
    )


def check_count(low: int, high: int | None, line: int) -> None:
    if low < 0 or (high is not None and high < low):
        raise Mistake(line, f"a repetition cannot run from {low} to {high}")
    if max(low, high or 0) > MAX_COUNT:
        raise Mistake(line, f"a repetition's count is over {MAX_COUNT}")


def drop_dead_ends(root: cfg.Rule) -> bool:
    """Prunes the rules in place. Returns False if nothing is left."""
    finite = cfg.finite_rules(root)
    cfg.prune(finite)
    return root in finite


def never_finishes(name: str, line: int, has_other_texts: bool = False) -> Mistake:
    reason = f"the rule {name!r} can never finish, since every way through it recurses or fails"
    return Mistake(line, reason if has_other_texts else f"it matches no text: {reason}")

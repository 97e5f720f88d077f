"""What a grammar library has to provide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from maskd.automaton.stored import Stored
from maskd.automaton.tokens.guide import Automaton
from maskd.grammar.spec import Problem
from maskd.tokens.vocab import Ban

if TYPE_CHECKING:
    from maskd.grammar.lower import Lowered


class Check(NamedTuple):
    """A schema that the text captured under this name must satisfy.

    With no name, it applies to the whole output.
    """

    capture: str
    schema: str
    tool: str
    # The name of the style in which the captured arguments are written.
    style: str


class RepeatRules(NamedTuple):
    """What a worker needs to enforce keys in any order and distinct items.

    The library compiles a loose reading of such rules, and the worker narrows its masks.
    """

    # The stored rules around the parts, and those of each part.
    frame: Stored
    parts: tuple[Stored, ...]
    # The library can enforce an Unordered with up to this many named entries and no free ones.
    max_named: int
    # A regex that finds every token in which a loose rule could both begin and be broken.
    whole_entry_pattern: bytes
    # The library's only fault is that it lets the undeclared keys of JSON objects repeat.
    only_repeats: bool
    # That is so of its forgetful reading.
    forgetful_only_repeats: bool
    # A regex that an output has matched before any token can take it into a loose rule.
    trigger_pattern: bytes
    longest_trigger: int


@dataclass(frozen=True)
class Compiled:
    """A compiled grammar on its way from a compiler to the workers."""

    backend: str
    payload: bytes
    # The memory that one worker needs to hold it.
    loaded_bytes: int
    named_special: frozenset[int] = frozenset()
    unenforced: tuple[Problem, ...] = ()
    checks: tuple[Check, ...] = ()
    # Only if it is steerable: its rules, and the tokens of a shortest output, stop token included.
    automaton: Automaton | None = None
    min_tokens: int = 0
    # The library has not compiled it yet. If a worker cannot load it, a compiler tries in full.
    untried: bool = False
    repeat_rules: RepeatRules | None = None
    # In their place: it is all JSON, and the library's only fault is that undeclared keys repeat.
    lets_keys_repeat: bool = False
    # False if the library might take too long to find its forced text.
    has_spans: bool = True
    # Its spans keep to the layout that each JSON object has begun with.
    holds_layout: bool = False
    # The library read the spec itself, so state ids made from our rules may not fit its masks.
    is_own_reading: bool = False
    # It names tokens by their ids, and not only text.
    names_tokens: bool = False
    # Its optional keys would give it too many states, so it loads as `TwoReadings`.
    has_forgetful: bool = False
    # If known, for each slot of its frame: what an output holds before a token can reach the slot.
    triggers: tuple[bytes, ...] = ()


class Matcher(Protocol):
    """One output's progress through a grammar. It knows nothing of stop tokens or spans."""

    ban: Ban

    def accept(self, token: int) -> bool:
        """Moves past the token if it is allowed. Otherwise nothing changes."""

    def accept_all(self, tokens: Sequence[int]) -> int:
        """Moves past as many as are allowed, and returns their count."""

    def rollback(self, n: int) -> None: ...

    def fork(self) -> "Matcher": ...

    def raw_mask(self) -> bytes:
        """The tokens that `accept` would take, before `ban` is applied.

        The mask may be longer than the vocabulary.
        """

    def forced_bytes(self) -> bytes:
        """Bytes that every continuation starts with. It may find fewer than there are."""

    def can_end(self) -> bool: ...

    def captures(self) -> Sequence[tuple[str, bytes]]: ...


class LoadedGrammar(Protocol):
    def matcher(self) -> Matcher: ...


class TwoReadings(NamedTuple):
    exact: LoadedGrammar
    # In this one, optional keys may repeat.
    forgetful: LoadedGrammar

    def matcher(self) -> Matcher:
        return self.exact.matcher()


class Backend(Protocol):
    def compile(self, lowered: "Lowered", may_defer: bool) -> Compiled:
        """Raises Refused. May take any time or memory, so it runs where it can be killed.

        With `may_defer`, work that is sure to be small and that `load` repeats may be left to it.
        """

    def load(self, compiled: Compiled) -> LoadedGrammar: ...

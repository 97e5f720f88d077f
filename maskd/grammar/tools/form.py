"""The parts of a tool-call format."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from maskd.grammar.arguments import styles
from maskd.grammar.arguments.styles import Style
from maskd.grammar.markers import any_of
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Re

# Each piece is one terminal of a greedy lexer, so none may run on into the next.
Pieces = tuple[str | Re, ...]


class Call(NamedTuple):
    """One call is: begin, the tool's name, after_name, middle, the arguments, end."""

    begin: Pieces = ()
    after_name: str = ""
    middle: Pieces = ()
    end: Pieces = ()


@dataclass(frozen=True)
class Format:
    """Calls come in a block: trigger, opening, calls with a separator between them, closing."""

    trigger: str
    call: Call
    # Its other strings that mean something to a parser. No free text or value holds one.
    markers: tuple[str, ...] = ()
    style: Style = styles.JSON
    opening: Pieces = ()
    # None where each call is a block of its own.
    separator: Pieces | None = None
    closing: Pieces = ()
    # Whether text and more blocks may follow a block.
    goes_on: bool = True
    # The whitespace that may come before a block where no text may.
    lead: Re = a.EMPTY
    # What free text must not hold either. The grammar begins after any reasoning.
    not_in_text: Re = a.NOTHING
    # What free text must not begin with.
    not_first: Re = a.NOTHING
    # Characters that would end a name early. None where a name is a JSON string.
    unsafe: str | None = '<>"'
    entities: str = ""
    # Names the formats that have a frame of their own. The others are free text around blocks.
    frame: Literal["", "llama", "list", "harmony", "kimi_k3"] = ""
    # In the "list" frame, whether the first two markers may stand around the list.
    may_be_wrapped: bool = False

    @cached_property
    def all_markers(self) -> Re:
        # A list's bracket means something only at the start of the output.
        return any_of([self.trigger] * (self.frame != "list") + [*self.markers])

    @cached_property
    def argument_style(self) -> Style:
        # A trigger that is only JSON or a bracket means nothing inside a string.
        is_marker = self.frame not in ("llama", "list")
        return self.style.avoiding([self.trigger] * is_marker + [*self.markers])

    @cached_property
    def mentions(self) -> str:
        """The text in which it names special tokens. Names and values are not part of it."""
        call = self.call
        pieces = *self.opening, *call.begin, call.after_name, *call.middle, *call.end, *self.closing
        texts = [piece for piece in pieces if isinstance(piece, str)]
        return "\n".join([self.trigger, *self.markers, *texts, self.style.mentions])

"""The parts of a tool-call format."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from maskd.grammar.arguments import styles
from maskd.grammar.arguments.styles import Style
from maskd.grammar.markers import any_of
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re

# Each piece is one terminal of a greedy lexer, so none may run on into the next.
Pieces = tuple[str | Re, ...]

THINK = "<think>", "</think>"
NEWLINE = a.optional(a.literal("\n"))
INDEX = patterns.whole("[0-9]{1,9}")
COMMA = any_of([",", ", "])


class Call(NamedTuple):
    """One call is: begin, the tool's name, after_name, middle, the arguments, end."""

    begin: Pieces = ()
    after_name: str = ""
    middle: Pieces = ()
    end: Pieces = ()


class Messages(NamedTuple):
    """A turn that is a series of messages, each with a header that says what it holds."""

    # Begins each message. The prompt holds that of the first, unless `may_start`.
    start: str
    # The headers of reasoning and other remarks, and what ends such a message.
    asides: Re
    end: str
    # The header of an answer, and what may end it.
    answer: Re
    answer_ends: tuple[str, ...]
    # What ends a call that another message follows, and what may end the last.
    call_end: str
    last_call_ends: tuple[str, ...]
    # What may follow the end of an answer.
    after_answer: str = ""
    # The headers of an answer that more messages follow.
    early_answers: Re = a.NOTHING
    # The headers of a call that is not its own header. `{0}` is a tool's name.
    addresses: tuple[str, ...] = ()
    may_start: bool = False
    # Its parser finds no call that `start` does not precede.
    calls_need_start: bool = False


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
    # Other spellings of the trigger, and of a call. Those of a call begin their names alike.
    other_triggers: tuple[str, ...] = ()
    other_calls: tuple[Call, ...] = ()
    # What a parser takes for the trigger and `call.begin` together.
    bare_trigger: str = ""
    # The markers of reasoning and the like, which free text may hold even as special tokens.
    # No value does: a reasoning parser would act on them there.
    prose_markers: tuple[str, ...] = THINK
    # The markers around reasoning that may come first, even where no other text may.
    thoughts: tuple[tuple[str, str], ...] = ()
    # The markers that may stand around an answer in JSON.
    around_answer: tuple[tuple[str, str], ...] = ()
    # What free text must not hold either.
    not_in_text: Re = a.NOTHING
    # What free text must not begin with.
    not_first: Re = a.NOTHING
    # Characters that would end a name early. None where a name is a JSON string.
    unsafe: str | None = '<>"'
    entities: str = ""
    # The names that its parser reads.
    names: Re = a.ANYTHING
    # Whether `f.f` calls `f`, as a template that lists tools as `f.*` leads a model to write.
    doubles_names: bool = False
    # Names the formats that have a frame of their own. The others are free text around blocks.
    frame: Literal["", "llama", "list", "messages", "kimi_k3"] = ""
    messages: Messages | None = None
    # In the "list" frame, whether the first two markers may stand around the list.
    may_be_wrapped: bool = False

    @property
    def triggers(self) -> tuple[str, ...]:
        return self.trigger, *self.other_triggers

    @cached_property
    def all_markers(self) -> Re:
        # A list's bracket means something only at the start of the output.
        return any_of(self.triggers * (self.frame != "list") + self.markers)

    @cached_property
    def argument_style(self) -> Style:
        # A trigger that is only JSON or a bracket means nothing inside a string.
        is_marker = self.frame not in ("llama", "list")
        return self.style.avoiding(self.triggers * is_marker + self.markers + self.prose_markers)

    @cached_property
    def mentions(self) -> str:
        """The text in which it names special tokens. Names and values are not part of it."""
        call = self.call
        pieces = *self.opening, *call.begin, call.after_name, *call.middle, *call.end, *self.closing
        texts = [piece for piece in pieces if isinstance(piece, str)]
        named = *self.triggers, *self.markers, *self.prose_markers
        return "\n".join([*named, *texts, self.style.mentions])

"""The rules around a call's arguments: free text, markers and the tools' names."""

from dataclasses import replace
from functools import cached_property

from maskd._memo import MANY, SOME, remember
from maskd.grammar import markers
from maskd.grammar.arguments import pythonic
from maskd.grammar.arguments.styles import escaped
from maskd.grammar.cfg import Production, Repeat, Rule
from maskd.grammar.markers import any_of, maybe_empty
from maskd.grammar.parts import Frame, Part, Slot
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns, strings
from maskd.grammar.regular.algebra import Re
from maskd.grammar.spec import Problem, Refused
from maskd.grammar.tools.form import Call, Format, Messages, Pieces
from maskd.grammar.tools.request import Request

_PYTHON_TAG = "<|python_tag|>"
# What makes a call of an object that begins with a name, for Llama's parsers.
LLAMA_REST = a.cat(
    a.repeat(markers.space()),
    patterns.whole(r':\s*"[^"]*"\s*,\s*"(parameters|arguments)"'),
)


def write(form: Format, request: Request, calls: list[Part], answer: Part | None) -> Frame:
    """`calls` holds the arguments of each tool that may be called. Raises Refused."""
    writer = _Writer(form, request, calls, answer)
    by_frame = {
        "": writer.plain,
        "llama": writer.llama,
        "list": writer.bare_list,
        "messages": writer.messages,
        "kimi_k3": writer.kimi_k3,
    }
    return Frame(Rule(by_frame[form.frame]()), writer.slots)


def _terminals(pieces: Pieces) -> Production:
    rows = (maybe_empty(p) if isinstance(p, Re) else (p,) for p in pieces if p != "")
    return tuple(symbol for row in rows for symbol in row)


def _any_number(*productions: Production) -> Repeat:
    return Repeat(Rule(productions), 0, None)


def _optional(*texts: str) -> Production:
    return _terminals((a.optional(any_of(filter(None, texts))),))


@remember(MANY)
def _free_text(form: Format, *ends: str) -> Re:
    """Free text, followed by one of `ends` if there are any."""
    avoided = a.alt(form.all_markers, form.not_in_text)
    text = markers.until(ends, avoided) if ends else a.other_than(markers.holding(avoided))
    if form.not_first is a.NOTHING:
        return text
    start = a.literal(form.trigger) if form.trigger in ends else a.NOTHING
    return a.alt(start, a.both(text, a.other_than(a.cat(form.not_first, a.ANYTHING))))


@remember(SOME)
def _after_forced_call(form: Format) -> Format:
    """A reasoning parser would take the call for reasoning if that seemed to end after it."""
    return replace(form, not_in_text=a.alt(form.not_in_text, any_of(form.prose_markers)))


class _Writer:
    def __init__(self, form: Format, request: Request, calls: list[Part], answer: Part | None):
        self._form, self._mode = form, request.mode
        self._many = request.parallel and request.mode != "named"
        self._may_answer = request.mode in ("auto", "none")
        self._tools = dict.fromkeys(part.tool for part in calls)
        self._names = [(self._name(part.tool), Rule()) for part in calls]
        # The end of `begin` sets a name apart from the same word in free text.
        trigger = form.trigger if form.separator in (None, (form.trigger,)) else ""
        last = form.call.begin[-1] if form.call.begin else trigger
        before = form.bare_trigger or (last if isinstance(last, str) else "")
        after = "" if form.doubles_names else form.call.after_name
        self.slots = [
            Slot(rule, part, before + name + after)
            for (name, rule), part in zip(self._names, calls, strict=True)
        ]
        self._by_name: dict[tuple[str, Pieces], Rule] = {}
        self._answer = None
        if answer is not None:
            self._answer = Rule()
            self.slots.append(Slot(self._answer, answer, ""))

    def plain(self) -> list[Production]:
        form = self._form
        if self._may_answer and self._answer is None:
            only_text = maybe_empty(_free_text(form))
            if self._mode == "none":
                return [only_text]
            after_text = self._after_text(form)
            if self._many and form.goes_on:
                return [(_any_number(*after_text), *only_text)]
            return [only_text, *after_text]
        options = self._answers()
        options += [
            (open, *answer, close) for open, close in form.around_answer for answer in options
        ]
        if self._mode != "none":
            first = *maybe_empty(form.lead), Rule((each,) for each in form.triggers), self._block
            options.append((*first, *self._after_first_block()))
        if form.thoughts:
            thoughts = [(open, _free_text(form, close)) for open, close in form.thoughts]
            return [(Rule([(), *thoughts]), Rule(options))]
        return options

    def _after_text(self, form: Format) -> list[Production]:
        """Free text, and then a block."""
        options: list[Production] = [(_free_text(form, *form.triggers), self._block)]
        if form.bare_trigger:
            call = self._call(form.call._replace(begin=()))
            options.append((_free_text(form, form.bare_trigger), *call))
        return options

    def _after_first_block(self) -> Production:
        """Where the output has to begin with a call or an answer in JSON."""
        form = self._form
        if not (self._many and form.goes_on and form.separator is None):
            return ()
        if self._answer is not None:
            return (_any_number((any_of([form.trigger, f"\n{form.trigger}"]), self._block)),)
        form = _after_forced_call(form)
        return _any_number(*self._after_text(form)), *maybe_empty(_free_text(form))

    def llama(self) -> list[Production]:
        form = self._form
        if self._mode == "none":
            return self.plain()
        if self._answer is not None or not self._may_answer:
            bare = "{", form.trigger[1:], self._block
            return [bare, (_PYTHON_TAG, *bare), *self._answers()]
        # After prose, an object that begins with a name is a call only if its next key says so.
        # The call is one terminal that far, since a greedy lexer would go on with the text.
        late = Rule((f': {name}, "parameters": ', rule) for name, rule in self._names)
        calls = late, *_terminals(form.call.end), *self._more_calls()
        text = replace(form, not_first=LLAMA_REST)
        first = a.both(_free_text(form, form.trigger), a.other_than(a.literal(form.trigger)))
        again = _free_text(text, form.trigger)
        tagged = form.trigger, self._block
        ending = [calls, maybe_empty(_free_text(text)), (_free_text(text, _PYTHON_TAG), *tagged)]
        return [
            tagged,
            maybe_empty(_free_text(form)),
            (_free_text(form, _PYTHON_TAG), *tagged),
            (first, _any_number((again,)), Rule(ending)),
        ]

    def bare_list(self) -> list[Production]:
        """The output is a list of calls or an answer, and never both."""
        form = self._form
        if self._mode == "none":
            return self.plain()
        calls = form.trigger, self._block
        options: list[Production] = [calls, *self._answers()]
        if form.may_be_wrapped:
            options.append((form.markers[0], *calls, form.markers[1]))
        if self._answer is None and self._may_answer:
            options.append(maybe_empty(_free_text(form)))
        return options

    def kimi_k3(self) -> list[Production]:
        """Every message has a response, which may be empty, before its calls."""
        form, end, last = self._form, "<|close|>response<|sep|>", "<|close|>message<|sep|>"
        # The prompt holds this unless the model has reasoned.
        begin = _optional("<|open|>response<|sep|>")
        if self._may_answer and self._answer is None:
            begin = Rule([(), (_free_text(form, "<|close|>think<|sep|>"),)]), *begin
        response = *begin, (_free_text(form, end) if self._answer is None else end)
        options: list[Production] = []
        if self._names:
            options.append((*response, form.trigger, self._block, last))
        if self._may_answer and self._answer is None:
            options.append((*response, last))
        return options + [(*begin, *answer, end, last) for answer in self._answers()]

    def messages(self) -> list[Production]:
        """What ends the last message is optional here, since engines stop on it."""
        form, turn = self._form, self._form.messages
        assert turn is not None
        is_free = self._may_answer and self._answer is None
        headers = a.alt(turn.asides, turn.early_answers if is_free else a.NOTHING)
        aside = headers, _free_text(form, turn.end), turn.start
        answers: list[Production] = [
            (
                turn.answer,
                *answer,
                Rule([(), (any_of(turn.answer_ends), *_optional(turn.after_answer))]),
            )
            for answer in self._answers()
        ]
        if is_free:
            closed = _free_text(form, *turn.answer_ends), *_optional(turn.after_answer)
            answers += [(turn.answer, *maybe_empty(_free_text(form))), (turn.answer, *closed)]
        endings = list(answers)
        if self._names:
            call, last = self._addressed_call(turn), Rule([_optional(*turn.last_call_ends)])
            if self._many:
                # No parser takes a message for the end of the turn, so any may follow a call.
                between = *_terminals((turn.call_end, turn.start)), _any_number(aside)
                answered = [(*between, *answer) for answer in answers if is_free]
                endings.append((call, _any_number((*between, call)), Rule([(last,), *answered])))
            else:
                endings.append((call, last))
        rest = _any_number(aside), Rule(endings)
        if not turn.may_start:
            return [rest]
        if turn.calls_need_start:
            return [(turn.start, *rest), (*aside, *rest), *answers]
        return [(*_optional(turn.start), *rest)]

    def _addressed_call(self, turn: Messages) -> Rule:
        if not turn.addresses:
            return self._block
        headers = {each.format(name): None for name in self._tools for each in turn.addresses}
        return Rule([(strings.one_of(headers), self._block)])

    def _answers(self) -> list[Production]:
        return [] if self._answer is None else [(self._answer,)]

    @cached_property
    def _block(self) -> Rule:
        """All that follows the trigger."""
        opening, closing = _terminals(self._form.opening), _terminals(self._form.closing)
        return Rule([(*opening, self._any_call, *self._more_calls(), *closing)])

    def _more_calls(self) -> Production:
        if not self._many or self._form.separator is None:
            return ()
        return (_any_number((*_terminals(self._form.separator), self._any_call)),)

    @cached_property
    def _any_call(self) -> Rule:
        return Rule(map(self._call, (self._form.call, *self._form.other_calls)))

    def _call(self, call: Call) -> Production:
        return (
            *_terminals(call.begin),
            self._named(call.after_name, call.middle),
            *_terminals(call.end),
        )

    def _named(self, after_name: str, middle: Pieces) -> Rule:
        if (after_name, middle) not in self._by_name:
            between, names = _terminals(middle), self._names
            if self._form.doubles_names:
                doubled = [(f"{name}.{name}", rule) for name, rule in names if "." not in name]
                names = names + [(name, rule) for name, rule in doubled if name not in self._tools]
            rule = Rule((name + after_name, *between, rule) for name, rule in names)
            self._by_name[after_name, middle] = rule
        return self._by_name[after_name, middle]

    def _name(self, name: str) -> str:
        form = self._form
        if form.unsafe is None:
            written, is_safe = strings.dumps(name), True
        elif form.style.syntax == "python":
            written, is_safe = name, pythonic.NAME.matches(name)
        else:
            written = escaped(name, form.entities)
            is_safe = (
                name.isprintable() and name == name.strip() and set(name).isdisjoint(form.unsafe)
            )
        is_safe = is_safe and form.names.matches(name)
        if not (name and is_safe and markers.is_clear(written, form.argument_style.markers)):
            reason = "this format's parser could not read such a name back; rename the tool"
            raise Refused(Problem(reason, tool=name) if name else "a tool's name is empty")
        return written

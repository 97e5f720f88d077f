"""The rules around a call's arguments: free text, markers and the tools' names."""

from functools import lru_cache

from maskd.grammar import markers
from maskd.grammar.arguments import pythonic
from maskd.grammar.arguments.styles import escaped
from maskd.grammar.cfg import Production, Repeat, Rule
from maskd.grammar.markers import any_of, maybe_empty
from maskd.grammar.parts import Frame, Part, Slot
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import strings
from maskd.grammar.regular.algebra import Re
from maskd.grammar.spec import Problem, Refused
from maskd.grammar.tools.form import Format, Pieces
from maskd.grammar.tools.request import Request

_PYTHON_TAG = "<|python_tag|>"
_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_CONTENT_TYPE = any_of(["", " json", " <|constrain|>json", "<|constrain|>json"])
_MESSAGE, _NEXT_MESSAGE = "<|message|>", "<|start|>assistant"


def write(form: Format, request: Request, calls: list[Part], answer: Part | None) -> Frame:
    """`calls` holds the arguments of each tool that may be called. Raises Refused."""
    writer = _Writer(form, request, calls, answer)
    by_frame = {
        "": writer.plain,
        "llama": writer.llama,
        "list": writer.bare_list,
        "harmony": writer.harmony,
        "kimi_k3": writer.kimi_k3,
    }
    return Frame(Rule(by_frame[form.frame]()), writer.slots)


def _terminals(pieces: Pieces) -> Production:
    rows = (maybe_empty(p) if isinstance(p, Re) else (p,) for p in pieces if p != "")
    return tuple(symbol for row in rows for symbol in row)


def _any_number(*productions: Production) -> Repeat:
    return Repeat(Rule(productions), 0, None)


@lru_cache(maxsize=256)
def _free_text(form: Format, *ends: str) -> Re:
    """Free text, followed by one of `ends` if there are any."""
    avoided = a.alt(form.all_markers, form.not_in_text)
    text = markers.until(ends, avoided) if ends else a.other_than(markers.holding(avoided))
    if form.not_first is a.NOTHING:
        return text
    start = a.literal(form.trigger) if form.trigger in ends else a.NOTHING
    return a.alt(start, a.both(text, a.other_than(a.cat(form.not_first, a.ANYTHING))))


class _Writer:
    def __init__(self, form: Format, request: Request, calls: list[Part], answer: Part | None):
        self._form, self._mode = form, request.mode
        self._many = request.parallel and request.mode != "named"
        self._may_answer = request.mode in ("auto", "none")
        self._names = [(self._name(part.tool), Rule()) for part in calls]
        # The end of `begin` sets a name apart from the same word in free text.
        trigger = form.trigger if form.separator in (None, (form.trigger,)) else ""
        last = form.call.begin[-1] if form.call.begin else trigger
        before = last if isinstance(last, str) else ""
        self.slots = [
            Slot(rule, part, before + name + form.call.after_name)
            for (name, rule), part in zip(self._names, calls, strict=True)
        ]
        self._answer = None
        if answer is not None:
            self._answer = Rule()
            self.slots.append(Slot(self._answer, answer, ""))

    def plain(self) -> list[Production]:
        form = self._form
        only_text = maybe_empty(_free_text(form))
        if self._mode == "none":
            return [only_text if self._answer is None else (self._answer,)]
        block = self._block()
        first = *maybe_empty(form.lead), form.trigger, block
        after_text = _free_text(form, form.trigger), block
        goes_on = self._many and form.goes_on
        if self._answer is not None or not self._may_answer:
            rest: Production = ()
            if goes_on and form.separator is None and self._answer is None:
                rest = _any_number(after_text), *only_text
            elif goes_on and form.separator is None:
                rest = (_any_number((any_of([form.trigger, f"\n{form.trigger}"]), block)),)
            return [(*first, *rest), *self._answers()]
        return [(_any_number(after_text), *only_text)] if goes_on else [only_text, after_text]

    def llama(self) -> list[Production]:
        form = self._form
        if self._mode == "none":
            return self.plain()
        block = self._block()
        if self._answer is None and self._may_answer:
            return [
                maybe_empty(_free_text(form)),
                (_free_text(form, form.trigger), block),
                (_free_text(form, _PYTHON_TAG), form.trigger, block),
            ]
        calls = "{", form.trigger[1:], block
        return [calls, (_PYTHON_TAG, *calls), *self._answers()]

    def bare_list(self) -> list[Production]:
        """The output is a list of calls or an answer, and never both."""
        form = self._form
        if self._mode == "none":
            return self.plain()
        calls = form.trigger, self._block()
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
        begin = _terminals((a.optional(a.literal("<|open|>response<|sep|>")),))
        response = *begin, (_free_text(form, end) if self._answer is None else end)
        options: list[Production] = []
        if self._names:
            options.append((*response, form.trigger, self._block(), last))
        if self._may_answer and self._answer is None:
            options.append((*response, last))
        return options + [(*begin, *answer, end, last) for answer in self._answers()]

    def harmony(self) -> list[Production]:
        """The token after the last message is optional here, since engines stop on it."""
        form, endings = self._form, list[Production]()
        channels, final = list(_CHANNELS), "<|channel|>final"
        if self._names:
            calls = self._harmony_call()
            more = [_any_number(("<|call|>", _NEXT_MESSAGE, calls))] * self._many
            endings.append((calls, *more, Rule([(), ("<|call|>",)])))
        header = a.cat(a.literal(final), _CONTENT_TYPE, a.literal(_MESSAGE))
        if self._may_answer and self._answer is None:
            channels.append(final)
            closed = _free_text(form, "<|end|>", "<|return|>")
            endings += [(header, *maybe_empty(_free_text(form))), (header, closed)]
        for answer in self._answers():
            endings.append((header, *answer, Rule([(), ("<|end|>",), ("<|return|>",)])))
        earlier = any_of(c + _MESSAGE for c in channels), _free_text(form, "<|end|>"), _NEXT_MESSAGE
        return [(_any_number(earlier), Rule(endings))]

    def _harmony_call(self) -> Rule:
        """The recipient comes before the channel, or after it."""
        to, channel = " to=functions.", any_of(_CHANNELS)
        rest = a.cat(_CONTENT_TYPE, a.literal(_MESSAGE))
        later, earlier = a.cat(channel, rest), a.cat(channel, a.literal(to))
        return Rule(
            [
                (to, Rule((name, later, rule) for name, rule in self._names)),
                (earlier, Rule((name, rest, rule) for name, rule in self._names)),
            ]
        )

    def _answers(self) -> list[Production]:
        return [] if self._answer is None else [(self._answer,)]

    def _block(self) -> Rule:
        """All that follows the trigger."""
        form, middle = self._form, _terminals(self._form.call.middle)
        named = Rule((name + form.call.after_name, *middle, rule) for name, rule in self._names)
        call = Rule([(*_terminals(form.call.begin), named, *_terminals(form.call.end))])
        more: Production = ()
        if self._many and form.separator is not None:
            more = (_any_number((*_terminals(form.separator), call)),)
        return Rule([(*_terminals(form.opening), call, *more, *_terminals(form.closing))])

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
        if not (name and is_safe and markers.is_clear(written, form.argument_style.markers)):
            reason = "this format's parser could not read such a name back; rename the tool"
            raise Refused(Problem(reason, tool=name) if name else "a tool's name is empty")
        return written

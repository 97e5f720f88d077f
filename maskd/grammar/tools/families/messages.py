"""Formats whose turn is a series of messages. Their grammars include the reasoning."""

from dataclasses import replace

from maskd.grammar.arguments import styles
from maskd.grammar.markers import any_of
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.tools.form import NEWLINE, Call, Format, Messages

_START, _MESSAGE = "<|start|>assistant", "<|message|>"
_CHANNELS = any_of(["<|channel|>commentary", "<|channel|>analysis"])
_CONSTRAINED = any_of(kind + _MESSAGE for kind in ("", " <|constrain|>json", "<|constrain|>json"))
# Where no recipient is named, the parser would take a bare "json" for one.
_TYPED = a.alt(_CONSTRAINED, a.literal(f" json{_MESSAGE}"))
_FINAL = a.cat(a.literal("<|channel|>final"), _CONSTRAINED)
_INVOKE, _END = "<|content_invoke_tool_json|>", "<|end_message|>"
_LAST = "<|content_model_end_sampling|>"

HARMONY_TURN = Messages(
    _START,
    asides=a.cat(_CHANNELS, a.literal(_MESSAGE)),
    end="<|end|>",
    answer=_FINAL,
    answer_ends=("<|end|>", "<|return|>"),
    call_end="<|call|>",
    last_call_ends=("<|call|>",),
    early_answers=_FINAL,
)
HARMONY = Format(
    "<|channel|>",
    # The recipient comes before the channel, or after it.
    Call((" to=functions.",), middle=(a.cat(_CHANNELS, _TYPED),)),
    tuple(f"<|{name}|>" for name in ("start", "constrain", "message", "end", "call", "return")),
    other_calls=(Call((a.cat(_CHANNELS, a.literal(" to=functions.")),), middle=(_TYPED,)),),
    prose_markers=(),
    unsafe=" <",
    frame="messages",
    messages=HARMONY_TURN,
)

_ROLES = "self", "commentary", "user", "developer"
_TO_USER = a.literal(f" to=user{_MESSAGE}")
MUSE = Format(
    _MESSAGE,
    Call(('<atem:invoke name="',), '">', (NEWLINE,), ("</atem:invoke>", NEWLINE)),
    ("<|start|>", "<|eom|>", "<|eot|>"),
    styles.MUSE,
    opening=(NEWLINE, "<atem:function_calls>", NEWLINE),
    separator=(),
    closing=("</atem:function_calls>",),
    prose_markers=(),
    names=a.both(patterns.whole(r"[A-Za-z0-9_.\-]+"), a.other_than(any_of(_ROLES))),
    doubles_names=True,
    frame="messages",
    messages=Messages(
        _START,
        asides=any_of(to + _MESSAGE for to in ("", " to=self", " to=commentary")),
        end="<|eom|>",
        answer=_TO_USER,
        answer_ends=("<|eom|>", "<|eot|>"),
        call_end="<|eom|>",
        last_call_ends=("<|eom|>", "<|eot|>"),
        early_answers=_TO_USER,
        addresses=(" to={0}" + _MESSAGE, " to={0}.{0}" + _MESSAGE),
    ),
)
MUSE_GLIMMER = replace(MUSE, style=styles.MUSE_GLIMMER)

_MODEL, _THINKING, _TEXT = "<|message_model|>", "<|content_thinking|>", "<|content_text|>"
INKLING = Format(
    _INVOKE,
    Call(('{"name":',), ',"args":', (), ("}" + _END,)),
    (_MODEL, _THINKING, _TEXT, _END, _LAST),
    styles.COERCED_JSON.avoiding(["<|content_invoke_tool_text|>"]),
    prose_markers=(),
    not_in_text=a.literal("<|content_invoke_tool_text|>"),
    unsafe=None,
    frame="messages",
    messages=Messages(
        _MODEL,
        asides=a.literal(_THINKING),
        end=_END,
        answer=a.literal(_TEXT),
        answer_ends=(_END,),
        call_end="",
        last_call_ends=(_LAST,),
        after_answer=_LAST,
        early_answers=a.literal(_TEXT),
        addresses=(_INVOKE, "{0}" + _INVOKE),
        may_start=True,
    ),
)

"""Streams a span or a draft through a tool parser one token at a time, as it would come on stock.

Given several at once, DeepSeek V3's and Mistral's older parser lose the end of a call's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any


def one_by_one(
    text: str, tokens: Sequence[int], decode: Callable[[list[int]], str]
) -> Iterator[tuple[str, list[int]]]:
    """Tokens stay together where they share a character, or where the text differs from theirs."""
    start = sent = 0
    for end in range(1, len(tokens)):
        piece = decode(list(tokens[start:end]))
        # SentencePiece drops the space with which a text begins.
        for each in (piece, f" {piece}") if piece else ():
            if text.startswith(each, sent) and sent + len(each) < len(text):
                yield each, list(tokens[start:end])
                start, sent = end, sent + len(each)
                break
    yield text[sent:], list(tokens[start:])


def merged(first: Any, second: Any) -> Any:
    """Two of vLLM's delta messages as one, with one entry for each call. Either may be None."""
    if first is None or second is None:
        return first or second
    _join(first, second, "content", "reasoning")
    for call in second.tool_calls:
        last = first.tool_calls[-1] if first.tool_calls else None
        if last and last.index == call.index and last.function and call.function:
            last.id, last.type = last.id or call.id, last.type or call.type
            last.function.name = last.function.name or call.function.name
            _join(last.function, call.function, "arguments")
        else:
            first.tool_calls = [*first.tool_calls, call]
    return first


def _join(first: Any, second: Any, *fields: str) -> None:
    for field in fields:
        if more := getattr(second, field):
            setattr(first, field, (getattr(first, field) or "") + more)

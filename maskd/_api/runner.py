"""Running any number of prompts for one output. One prompt's failure spares the others."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import xxhash

import maskd_client as mc
from maskd._api.outputs import Output
from maskd._api.result import Incomplete, Result
from maskd._api.settings import Settings
from maskd_client.engines._local.prompts import is_chat

_AGAIN = "That answer was rejected, because {}\nAnswer again, and correct it."


class Request(NamedTuple):
    number: int
    prompt: Any
    seed: int | None
    # The failure of the attempt before.
    last: Result | None = None


Finish = Callable[[Request, Result], None]


class Model(Protocol):
    """A model in this process or a server, ready for one output under one call's settings."""

    # Whether a string gets the chat template.
    chats: bool

    def as_text(self, text: str) -> str:
        """For part of a raw prompt, in which a special token must stay plain text."""

    def run(self, requests: Iterator[Request], finish: Finish) -> None:
        """Calls `finish` once for each request, in this thread. It reads only a few ahead."""


def failure(error: mc.MaskdError) -> Result:
    return Result(finish_reason="error", error=error)


def run(
    model: Model,
    output: Output,
    settings: Settings,
    prompts: Iterable[tuple[int, Any]],
    on_result: Callable[[int, Result], None],
) -> None:
    """Calls `on_result` once with each prompt's number, in the order in which they end."""
    fresh, again = iter(prompts), deque[Request]()

    def request(number: int, prompt: Any, last: Result | None) -> Request:
        # A sample depends on neither the batch nor the prompts that an earlier run has done.
        name = f"{settings.seed} {number} {last.attempts if last else 0}".encode()
        seed = None if settings.seed is None else xxhash.xxh32_intdigest(name)
        return Request(number, prompt, seed, last)

    def requests() -> Iterator[Request]:
        for number, prompt in fresh:
            if _is_empty(prompt):
                on_result(number, failure(mc.UsageError("the prompt is empty")))
            else:
                yield request(number, prompt, None)
            while again:
                yield again.popleft()
        while again:
            yield again.popleft()

    def finish(asked: Request, result: Result) -> None:
        if asked.last is not None and isinstance(result.error, mc.UsageError):
            # The chat has outgrown the context, and the validator's reason is the useful one.
            return on_result(asked.number, asked.last)
        result.attempts = asked.last.attempts + 1 if asked.last else 1
        is_cut = result.error is None and not result._is_complete
        if is_cut:
            result.error = Incomplete(len(result.tokens) or settings.max_tokens)
        elif result.error is None:
            try:
                result.value = output.value(result.text)
            except mc.ValidationFailed as error:
                result.finish_reason, result.error = "error", error
        is_rejected = isinstance(result.error, mc.ValidationFailed) and not is_cut
        if is_rejected and result.attempts <= settings.retries:
            return again.append(request(asked.number, _follow_up(model, asked, result), result))
        return on_result(asked.number, result)

    model.run(requests(), finish)
    while again:
        model.run(requests(), finish)


def _follow_up(model: Model, asked: Request, result: Result) -> Any:
    prompt, advice = asked.prompt, _AGAIN.format(result.error)
    if isinstance(prompt, str) and not model.chats:
        return prompt + model.as_text(f"{result.text}\n\n{advice}\n")
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    answer = {"role": "assistant", "content": result.text}
    return [*chat, answer, {"role": "user", "content": advice}]


def _is_empty(prompt: Any) -> bool:
    if is_chat(prompt):
        return all(isinstance(m, Mapping) and _is_empty(m.get("content")) for m in prompt)
    return isinstance(prompt, str) and not prompt.strip()

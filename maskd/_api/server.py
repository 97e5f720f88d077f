"""A vLLM or SGLang server as the model, through the `openai` client."""

import contextlib
import functools
import itertools
import math
import os
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion

import maskd_client as mc
from maskd._api import confidence, constraints
from maskd._api.confidence import END, Position, Token
from maskd._api.outputs import Output
from maskd._api.result import Result
from maskd._api.runner import Finish, Request, failure
from maskd._api.settings import Settings
from maskd_client.engines._local.prompts import as_chat

OPTIONS = ("top_p", "top_k", "min_p", "repetition_penalty", "logprobs", "extra_body")

# Not OPENAI_API_KEY, which is the key to another service.
_KEY = "MASKD_API_KEY"
# The client waits about 15 s in all between them.
_RETRIES = 5
# The most that vLLM gives by default.
_TOKENS_WEIGHED = 20
# After this many requests in a row have used up their retries, the rest are not sent.
_MAX_FAILURES = 8


class Endpoint(NamedTuple):
    client: openai.OpenAI
    # Without its credentials.
    url: str
    model: str
    # What the server has loaded under that name, and "vllm" or "sglang" unless a gateway hides it.
    root: str
    engine: str


@contextlib.contextmanager
def reach(given: Any, model: str | None) -> Iterator[Endpoint]:
    """`given` is a URL or a client. Raises UsageError or DaemonUnavailable."""
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(_client(given)) if isinstance(given, str) else given
        if not isinstance(client, openai.OpenAI):
            raise mc.UsageError(f"a server's client is openai.OpenAI, not {type(given).__name__}")
        parts = urlsplit(str(client.base_url))
        url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")
        try:
            cards = {card.id: card for card in client.models.list().data}
        except openai.APIError as error:
            raise _translated(error, url) from error
        except (AttributeError, TypeError, ValueError):
            raise mc.UsageError(f"{url}/models does not answer as vLLM and SGLang do") from None
        if model is None and len(cards) == 1:
            [model] = cards
        if model not in cards:
            has = ", ".join(cards) or "no model"
            raise mc.UsageError(f"{url} serves {has:.300}; name one as the served model")
        card = cards[model]
        yield Endpoint(client, url, card.id, str(getattr(card, "root", "")), card.owned_by)


def _client(url: str) -> openai.OpenAI:
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise mc.UsageError("a server's URL is like http://localhost:8000/v1")
    return openai.OpenAI(
        base_url=url if parts.path.strip("/") else parts._replace(path="/v1").geturl(),
        api_key=os.environ.get(_KEY) or "none",
        max_retries=_RETRIES,
    )


def _translated(error: openai.APIError, url: str) -> mc.MaskdError:
    status = getattr(error, "status_code", None)
    reason = error.body.get("message") if isinstance(error.body, Mapping) else None
    reason = f"{reason or error.__cause__ or error.message}"[:1000]
    if isinstance(error, openai.APITimeoutError):
        return mc.DeadlineExceeded(f"the server at {url} did not answer in time")
    if status is None:
        return mc.DaemonUnavailable(f"no answer from the server at {url}: {reason}")
    if status in (401, 403):
        return mc.UsageError(f"the server at {url} answered {status}; set {_KEY} to its key")
    kind = mc.DaemonError if status in (408, 409, 429) or status >= 500 else mc.UsageError
    return kind(f"the server at {url} answered {status}: {reason}")


@contextlib.contextmanager
def serving(
    endpoint: Endpoint, output: Output, settings: Settings, target: Callable[[], str]
) -> Iterator["ServerModel"]:
    """`target` gives a daemon, should outputs have to be checked by one."""
    fields = constraints.request_fields(output, endpoint.engine, settings)
    with constraints.checker(output, target) as check:
        yield ServerModel(endpoint, output, settings, fields, check)


class ServerModel:
    def __init__(
        self,
        endpoint: Endpoint,
        output: Output,
        settings: Settings,
        fields: dict[str, Any],
        check: Callable[[str], None],
    ) -> None:
        self._endpoint, self._output, self._settings = endpoint, output, settings
        self._fields, self._check, self.chats = fields, check, not settings.raw
        self._lost: mc.MaskdError | None = None
        self._failures, self._is_accepted = 0, False

    def as_text(self, text: str) -> str:
        return text

    def run(self, requests: Iterator[Request], finish: Finish) -> None:
        ended, running = queue.SimpleQueue[tuple[Request, Result | Exception]](), 0

        def ask(request: Request) -> None:
            try:
                ended.put((request, self._ask(request)))
            except Exception as error:
                ended.put((request, error))

        while True:
            room = 0 if self._lost else self._settings.batch_size - running
            for request in itertools.islice(requests, room):
                # An executor's threads would make Ctrl-C wait for their answers.
                threading.Thread(target=ask, args=[request], daemon=True).start()
                running += 1
            if not running:
                break
            (request, result), running = ended.get(), running - 1
            if isinstance(result, Exception):
                result = failure(self._judge(result))
            else:
                self._failures, self._is_accepted = 0, True
            if self._lost and isinstance(result.error, mc.DaemonUnavailable):
                # Reported last, so that the answers which are on their way are kept.
                requests = itertools.chain([request], requests)
            else:
                finish(request, result)
        for request in requests if self._lost else ():
            assert self._lost is not None
            finish(request, failure(self._lost))

    def _judge(self, raised: Exception) -> mc.MaskdError:
        """The error for one request. Raises what would fail all of them."""
        if isinstance(raised, mc.MaskdError):
            return raised
        if not isinstance(raised, openai.APIError):
            raise raised
        error = _translated(raised, self._endpoint.url)
        if isinstance(raised, openai.BadRequestError):
            self._refuse_unless_accepted()
            return error
        self._failures += 1
        if isinstance(error, mc.DaemonUnavailable) or self._failures >= _MAX_FAILURES:
            self._lost = self._lost or mc.DaemonUnavailable(str(error))
        return self._lost or error

    def _refuse_unless_accepted(self) -> None:
        """A 400 may be for the prompt, or for the grammar. A short prompt tells which."""
        try:
            if not self._is_accepted:
                self._send("Hi", self._fields, max_tokens=1)
            self._is_accepted = True
        except openai.BadRequestError as error:
            raise mc.GrammarError(str(_translated(error, self._endpoint.url))) from error
        except openai.APIError:
            return

    def _ask(self, request: Request) -> Result:
        settings = self._settings
        weighed = 0 if settings.others.get("logprobs") else None
        weighed = _TOKENS_WEIGHED if settings.confidence else weighed
        send = functools.partial(self._send, request.prompt, self._fields)
        try:
            choice = send(settings.max_tokens, request.seed, weighed)
        except openai.BadRequestError as error:
            # As for a local model, the limit is less where the context has no room for it.
            if not re.search(r"context length|max_(completion_)?tokens", error.message):
                raise
            choice = send(None, request.seed, weighed)
        result, positions = _read(choice), _positions(choice)
        if settings.others.get("logprobs"):
            result.logprobs = [math.log(each.tokens[0].probability or 1e-300) for each in positions]
        try:
            if result._is_complete:
                self._check(result.text)
        except mc.ValidationFailed as error:
            result.finish_reason, result.error = "error", error
        if settings.confidence and result._is_complete:
            self._rate(result, request.prompt, positions)
        return result

    def _send(
        self,
        prompt: Any,
        fields: dict[str, Any],
        max_tokens: int | None,
        seed: int | None = None,
        weighed: int | None = None,
        begun: str = "",
    ) -> Any:
        """`weighed` asks for log-probabilities, and `begun` is an answer to go on with."""
        settings, client = self._settings, self._endpoint.client
        body = {k: v for k, v in settings.others.items() if k not in ("logprobs", "extra_body")}
        body |= {"return_token_ids": True, "temperature": float(settings.temperature or 0)}
        body |= {"seed": seed} if seed is not None and settings.temperature else {}
        body |= settings.others.get("extra_body") or {}
        for name, value in fields.items():
            body[name] = body.get(name, {}) | value if isinstance(value, dict) else value
        body |= {"model": self._endpoint.model, "max_tokens": max_tokens}
        reply: Any
        if isinstance(prompt, str) and settings.raw:
            body |= {"prompt": prompt + begun, "logprobs": weighed}
            reply = client.post("/completions", cast_to=Completion, body=body)
        else:
            body["messages"] = as_chat(prompt)
            if begun:
                body["messages"].append({"role": "assistant", "content": begun})
                body |= {"continue_final_message": True, "add_generation_prompt": False}
            if variables := settings.template_variables:
                body["chat_template_kwargs"] = variables
            if weighed is not None:
                body |= {"logprobs": True, "top_logprobs": weighed}
            reply = client.post("/chat/completions", cast_to=ChatCompletion, body=body)
        if not getattr(reply, "choices", None):
            raise mc.DaemonError(f"the server at {self._endpoint.url} answered with no output")
        return reply.choices[0]

    def _rate(self, result: Result, prompt: Any, positions: list[Position]) -> None:
        # The server spells the stop token out.
        last = positions[-1].written if positions else b""
        stop = None if result.text.encode().endswith(last) else last

        def ending(tokens: list[Token]) -> list[Token]:
            return [token._replace(text=END) if token.text == stop else token for token in tokens]

        def follow(count: int, path: list[Token], rests: list[bytes]) -> list[Token]:
            texts = [*(each.written for each in positions[:count]), *(t.text for t in path)]
            try:
                begun = b"".join(texts).decode()
                pattern = "|".join(re.escape(rest.removesuffix(END).decode()) for rest in rests)
                # What may follow a value, since a token can hold both.
                pattern = f"({pattern})" + r"[,\]} \n]{0,4}" * (self._output.schema is not None)
                fields = constraints.for_regex(pattern, self._endpoint.engine)
                after = _positions(self._send(prompt, fields, 1, None, _TOKENS_WEIGHED, begun))
            # The path ends inside a character, or the chat template cannot go on with an answer.
            except (UnicodeDecodeError, openai.BadRequestError, mc.UsageError):
                return []
            return ending(after[0].tokens) if after else []

        marked = [Position(END if w == stop else w, ending(tokens)) for w, tokens in positions]
        confidence.rate(result, self._output, marked, follow)


def _read(choice: Any) -> Result:
    message = getattr(choice, "message", None)
    result = Result(
        text=(message.content if message else choice.text) or "",
        tokens=getattr(choice, "token_ids", None) or getattr(choice, "response_token_ids", []),
        reasoning=getattr(message, "reasoning", "")
        or getattr(message, "reasoning_content", "")
        or "",
    )
    if choice.finish_reason == "stop":
        result.finish_reason = "stop"
    elif choice.finish_reason == "length":
        # How the plug-ins for vLLM and SGLang say so.
        is_marked = "steered" in str(getattr(choice, "stop_reason", ""))
        result.steered = is_marked or getattr(choice, "matched_stop", None) is not None
    else:
        result = failure(mc.DaemonError(f"the server ended the output: {choice.finish_reason}"))
    return result


def _positions(choice: Any) -> list[Position]:
    """The written token comes first in each."""

    def position(written: Token, others: Iterable[Token]) -> Position:
        return Position(written.text, [written, *(t for t in others if t.text != written.text)])

    def token(text: str, logprob: float, data: list[int] | None = None) -> Token:
        return Token(bytes(data or text.encode(errors="replace")), math.exp(logprob))

    def of_a_chat(entry: Any) -> Token:
        return token(entry.token, entry.logprob, entry.bytes)

    if (given := choice.logprobs) is None:
        return []
    if hasattr(choice, "message"):
        entries = given.content or ()
        return [position(of_a_chat(each), map(of_a_chat, each.top_logprobs)) for each in entries]
    rows = itertools.zip_longest(given.tokens, given.token_logprobs, given.top_logprobs or ())
    return [
        position(token(text, logprob), itertools.starmap(token, (top or {}).items()))
        for text, logprob, top in rows
    ]

"""What an engine calls: connect, compile, open and step."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Literal

from maskd_client import _metrics
from maskd_client._api import compiling
from maskd_client._api.device_masks import DeviceMasks
from maskd_client._api.drafts import integers
from maskd_client._api.reasoning import Reasoning
from maskd_client._api.sequence import Sequence
from maskd_client._api.specs import Grammar, Spec, to_message
from maskd_client._api.step import MaxSpan, Step, check_sequences
from maskd_client._api.vocabulary import Vocabulary, describe, read_vocabulary
from maskd_client._cache.state_cache import GraphKey
from maskd_client._cache.visited import SequenceSettings
from maskd_client._errors import GrammarError, UsageError
from maskd_client._step.session import Session
from maskd_client._step.token_log import MAX_UINT32, TokenLog
from maskd_client._transport.connection import Options, logger
from maskd_client._transport.credentials import Credentials, from_environment
from maskd_client._transport.dispatcher import INHERITED
from maskd_client._transport.reconnect import Reconnector
from maskd_client._wire.layout import CUDA_IPC, INLINE, MAX_NAME_CHARS, SHARED_MEMORY
from maskd_client._wire.proto import maskd_pb2 as pb

STATE_CACHE_BYTES = 128 << 20
_COMPILE_TIMEOUT = 300.0
_TRANSPORTS = ("auto", CUDA_IPC, SHARED_MEMORY, INLINE)


class Client:
    """Made by `connect`. Threads may share it."""

    def __init__(
        self,
        session: Session,
        tokenizer_id: str,
        vocabulary: Vocabulary,
        stop_tokens: frozenset[int],
        tokenizer: Any,
    ) -> None:
        # The caller's own object, which the engine modules use to encode prompts.
        self._tokenizer = tokenizer
        self._session = session
        self._tokenizer_id = tokenizer_id
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens
        self._closed = False

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @property
    def vocab_size(self) -> int:
        return self._session.width

    @property
    def stop_tokens(self) -> list[int]:
        return sorted(self._stop_tokens)

    @property
    def transport(self) -> str:
        """How new masks arrive: "cuda_ipc", "shared_memory" or "inline"."""
        return self._session.dispatcher.table.transport

    @property
    def address(self) -> str | None:
        """The daemon in use. None while none answers."""
        connection = self._session.dispatcher.connection
        return None if connection is None else connection.target

    @property
    def has_spans(self) -> bool:
        """False if the tokenizer came without an encoder, so that every span is empty."""
        return bool(self._vocabulary.tokenizer_json)

    def compile(
        self,
        spec: Spec,
        backend: str = "auto",
        *,
        best_effort: bool = False,
        steerable: bool = False,
        tenant: str = "",
        request_id: str = "",
        name: str = "",
        timeout: float = _COMPILE_TIMEOUT,
    ) -> Grammar:
        """Raises GrammarError with the reason if the grammar cannot be enforced exactly.

        `backend` may force "xgrammar" or "llguidance". `best_effort` turns that option of the
        spec on, whatever its kind. `steerable` prepares it for `open(max_tokens=...)`. Tenants
        share the daemon's time equally, and have their own cached states and drafts. `request_id`,
        and the `name` of the schema or the tools, are for the daemon's log, traces and metrics.
        """
        request = self._compile_request(
            spec, backend, best_effort, steerable, tenant, request_id, name
        )
        return self._compile(request, timeout)

    def compile_async(
        self,
        spec: Spec,
        backend: str = "auto",
        *,
        best_effort: bool = False,
        steerable: bool = False,
        tenant: str = "",
        request_id: str = "",
        name: str = "",
        timeout: float = _COMPILE_TIMEOUT,
    ) -> Future[Grammar]:
        """As `compile`, but returns at once. The future holds the grammar or the error."""
        known: Future[Grammar] = Future()
        try:
            request = self._compile_request(
                spec, backend, best_effort, steerable, tenant, request_id, name
            )
        except GrammarError as error:
            known.set_exception(error)
            return known
        if (grammar := compiling.cached(self._session, request, timeout)) is None:
            return compiling.start(self._session, request, timeout)
        known.set_result(grammar)
        return known

    def open(
        self,
        grammar: Grammar,
        stop_tokens: Iterable[int] | None = None,
        max_tokens: int | None = None,
        *,
        reasoning: Reasoning | None = None,
        request_id: str = "",
        spans: bool = True,
    ) -> Sequence:
        """Starts a sequence. Its stop tokens are allowed only where the grammar may end.

        With `max_tokens`, the output is steered to be complete within that many tokens, counting
        its reasoning and its stop token. GrammarError is raised if no output is that short. The
        first such call waits for a compile, unless the grammar was compiled as steerable.

        Within a forced span, the mask allows only the span's own token. With `spans=False` there
        are none, and each mask allows every token that fits, as a sampler that bans tokens needs.
        """
        self._check_open()
        if not isinstance(grammar, Grammar):
            raise UsageError(f"open takes the result of compile(), not {type(grammar).__name__}")
        if grammar._tokenizer_id != self._tokenizer_id:
            raise UsageError("the grammar was compiled for another tokenizer or vocab_size")
        stops = self._stop_tokens
        if stop_tokens is not None:
            stops = read_stop_tokens(stop_tokens, self.vocab_size)
        marker, limit, budget = None, math.inf, math.inf
        if reasoning is not None:
            if not isinstance(reasoning, Reasoning):
                raise UsageError(f"reasoning must be a Reasoning, not {type(reasoning).__name__}")
            marker = reasoning._marker(self._vocabulary, stops)
            budget = math.inf if reasoning.budget is None else reasoning.budget
        if max_tokens is not None:
            grammar, limit = self._as_steerable(grammar), operator.index(max_tokens)
            needed = (grammar.min_tokens or 0) + (reasoning is not None)
            if limit < needed:
                raise GrammarError(
                    f"max_tokens is {limit}, but the shortest output takes {needed} tokens"
                )
        key = GraphKey(grammar.id, stops, marker, bool(spans), grammar._tenant)
        settings = SequenceSettings(
            key,
            grammar._source,
            not grammar.unenforced,
            self._vocabulary,
            limit,
            budget,
            grammar._name,
        )
        return Sequence(grammar, TokenLog(self._session, settings, _name(request_id)))

    def step(
        self,
        seqs: Iterable[Sequence | None],
        jump: bool = False,
        max_span: MaxSpan = None,
        drafts: Iterable[Any] | None = None,
        *,
        skip_slow: bool = False,
    ) -> Step:
        """Begins one step for a batch, and returns at once. None is an unconstrained request.

        `jump` turns on jump-forward decoding: each forced span is appended to its sequence at the
        first wait on the step, and the mask is for the position after the span. `max_span` caps the
        spans' length, for all sequences or for each. `drafts` holds None, a list of tokens or a
        Draft per sequence. With `skip_slow`, the step does not wait for sequences whose grammar is
        slow: see `Step.skipped`.
        """
        self._check_open()
        return Step(self._session, seqs, bool(jump), max_span, drafts, skip_slow)

    def propose(self, seqs: Iterable[Sequence | None], max_tokens: int = 8) -> list[list[int]]:
        """A draft for each sequence: its forced span, then the structure that usually follows.

        The drafts are for speculative decoding. They are learned from this client's finished
        sequences of the same tenant, never from a free string or a number, and from listed values
        only if the tenant has a name. Until then, they guess JSON's layout.
        This call never waits for the daemon, so a draft may be empty.
        """
        self._check_open()
        if (limit := operator.index(max_tokens)) < 0:
            raise UsageError(f"max_tokens cannot be negative: {limit}")
        logs = check_sequences(list(seqs), self._session, waits=False)
        return [[] if log is None else log.propose(limit) for log in logs]

    def device_masks(self, device: Any, max_rows: int) -> DeviceMasks:
        """Masks for logits of up to `max_rows` rows on a torch device, for use in a CUDA graph."""
        import torch

        self._check_open()
        if max_rows <= 0:
            raise UsageError(f"max_rows must be positive, not {max_rows}")
        table = self._session.dispatcher.table.new_on_device(torch.device(device), max_rows)
        return DeviceMasks(table, self.vocab_size)

    def close(self) -> None:
        """Frees every sequence in the daemon. Steps still in flight fail."""
        self._closed = True
        self._session.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the client is closed")
        if self._session.dispatcher.is_inherited:
            raise UsageError(INHERITED)

    def _as_steerable(self, grammar: Grammar) -> Grammar:
        if grammar.min_tokens is not None:
            return grammar
        request = pb.CompileRequest(tokenizer_id=self._tokenizer_id, grammar=grammar._source)
        request.grammar.steerable, request.tenant = True, grammar._tenant
        request.name = grammar._name
        return self._compile(request, _COMPILE_TIMEOUT)

    def _compile(self, request: pb.CompileRequest, timeout: float) -> Grammar:
        cached = compiling.cached(self._session, request, timeout)
        return cached or compiling.run(self._session, request, timeout)

    def _compile_request(
        self,
        spec: Spec,
        backend: str,
        best_effort: bool,
        steerable: bool,
        tenant: str,
        request_id: str,
        name: str,
    ) -> pb.CompileRequest:
        self._check_open()
        source = to_message(spec, backend, best_effort)
        source.steerable = steerable
        names = {"tenant": _name(tenant), "request_id": _name(request_id), "name": _name(name)}
        return pb.CompileRequest(
            tokenizer_id=self._tokenizer_id,
            grammar=source,
            shadow=self._session.is_shadow,
            **names,
        )


def connect(
    target: str,
    tokenizer: Any,
    vocab_size: int | None = None,
    stop_tokens: Iterable[int] | None = None,
    *,
    timeout: float = 10.0,
    step_timeout: float = 30.0,
    recovery_timeout: float = 30.0,
    transport: Literal["auto", "cuda_ipc", "shared_memory", "inline"] = "auto",
    cuda_ipc: bool = False,
    table_rows: int | None = None,
    credentials: Credentials | None = None,
    state_cache_bytes: int = STATE_CACHE_BYTES,
) -> Client:
    """Connects to a daemon, waits until it is ready, and from then on stays connected.

    `target` is `unix:PATH` or `HOST:PORT`, or several with commas between. `tokenizer` is from
    Hugging Face, or a Vocabulary. `vocab_size` is the width of the logits; it and `stop_tokens`
    default to the tokenizer's.

    In seconds, `timeout` bounds the wait for a first daemon, `step_timeout` each step, and
    `recovery_timeout` the wait for another daemon once one is lost. `table_rows` makes the mask
    table smaller than the daemon's limit. `cuda_ipc` lets "auto" try that transport, on torch's
    current device. `credentials` default to the MASKD_*_FILE variables. `state_cache_bytes` is the
    size of the state cache, which answers steps without the daemon; 0 turns it off.

    Raises DaemonUnavailable if no daemon answers, and UsageError for a bad argument.
    """
    if transport not in _TRANSPORTS:
        raise UsageError(f"transport is {transport!r}, not one of {list(_TRANSPORTS)}")
    if cuda_ipc and transport not in ("auto", CUDA_IPC):
        raise UsageError(f"cuda_ipc cannot be combined with transport={transport!r}")
    if not (0 < timeout < math.inf and 0 < step_timeout <= MAX_UINT32 / 1000):
        raise UsageError("timeout and step_timeout must be positive and finite")
    if not 0 <= recovery_timeout <= MAX_UINT32:
        raise UsageError("recovery_timeout must be finite, and not negative")
    if table_rows is not None and not 0 <= table_rows <= MAX_UINT32:
        raise UsageError(f"table_rows is out of range: {table_rows}")
    if operator.index(state_cache_bytes) < 0:
        raise UsageError(f"state_cache_bytes cannot be negative: {state_cache_bytes}")
    vocabulary = read_vocabulary(tokenizer)
    width = len(vocabulary.tokens) if vocab_size is None else operator.index(vocab_size)
    if width <= 0:
        raise UsageError(f"vocab_size must be positive, not {width}")
    stops = read_stop_tokens(vocabulary.stop_tokens if stop_tokens is None else stop_tokens, width)

    described = describe(vocabulary, width)
    options = Options(
        timeout,
        step_timeout,
        recovery_timeout,
        transport,
        cuda_ipc or transport == CUDA_IPC,
        table_rows,
        state_cache_bytes,
        credentials or from_environment(),
    )
    session = Session(Reconnector(target, described, options), width, options)
    if "prometheus_client" in sys.modules:
        _metrics.publish(_metrics.to_prometheus)
    if not vocabulary.tokenizer_json:
        logger.warning("this tokenizer has no tokenizer.json, so there will be no forced spans")
    return Client(session, described.id, vocabulary, stops, tokenizer)


def _name(value: object) -> str:
    """Names come from an engine's users, and a protobuf string must be valid Unicode."""
    return str(value)[:MAX_NAME_CHARS].encode(errors="replace").decode()


def read_stop_tokens(stop_tokens: Iterable[int], width: int) -> frozenset[int]:
    tokens = frozenset(integers([stop_tokens] if isinstance(stop_tokens, int) else stop_tokens))
    if not tokens:
        raise UsageError("there is no stop token; pass at least one in stop_tokens")
    for token in tokens:
        if not 0 <= token < width:
            raise UsageError(f"stop token {token} is out of range for a vocabulary of {width}")
    return tokens

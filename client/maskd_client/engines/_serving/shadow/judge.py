"""The verdict on each finished request. It is reached on a thread, so the engine never waits."""

from __future__ import annotations

import json
import logging
import queue
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import maskd_client as mc
from maskd_client import _metrics
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.senders import Sender
from maskd_client.engines._serving.service import Service
from maskd_client.engines._serving.shadow.reasons import Reason, explain
from maskd_client.engines._serving.shadow.walk import Walker

# A request's extra argument that carries the grammar that the switch would install.
SWITCHED = "_maskd_switched"

_MAX_QUEUED = 1024
_MAX_DRAFT = 8


class Case(NamedTuple):
    request_id: str
    sender: Sender
    spec_for: Callable[[Options], mc.Spec]
    extra: Mapping[str, Any] | None
    salt: str | None
    output: list[int]
    # Gives the index of the first token after any reasoning, which may take a while.
    start: Callable[[], int]
    stop_tokens: Collection[int]
    max_tokens: int
    has_spans: bool


class Verdict(NamedTuple):
    verdict: str
    why: Reason = Reason("")
    tokens: int = 0
    passes_saved: int = 0


class Judge:
    def __init__(self, service: Service, logger: logging.Logger) -> None:
        self.service, self._logger = service, logger
        self._walker: Walker | None = None
        self._waiting: queue.Queue[Case] = queue.Queue(_MAX_QUEUED)
        threading.Thread(target=self._judge_all, name="maskd-shadow", daemon=True).start()

    def submit(self, case: Case) -> None:
        try:
            self._waiting.put_nowait(case)
        except queue.Full:
            _count(case, Verdict("unchecked", Reason("backlog")))

    def verdict(self, case: Case) -> Verdict:
        try:
            return self._judge(case)
        except mc.DaemonError:
            return Verdict("unchecked", Reason("daemon"))
        except mc.GrammarError as error:
            reason = "keyword" if error.keyword else "grammar"
            return Verdict("refused", Reason(reason, error.pointer, error.tool))
        except mc.UsageError:
            return Verdict("refused", Reason("option"))
        except Exception as error:
            # One request must not end the thread. The message might quote its output.
            self._logger.warning("maskd could not judge a request: %s", type(error).__name__)
            return Verdict("unchecked", Reason("error"))

    def _judge_all(self) -> None:
        while True:
            verdict = self.verdict(case := self._waiting.get())
            if verdict.verdict != "unchecked":
                self._logger.info("maskd shadow: %s", _line(case, verdict))
            _count(case, verdict)

    def _judge(self, case: Case) -> Verdict:
        service, limit = self.service, case.max_tokens
        asked = case.spec_for, case.extra, case.request_id, case.salt
        grammar = service.compile(*asked, may_steer=limit != 1, name=case.sender.schema).result()
        assert service.client is not None
        walker = self._walker = self._walker or Walker(service.client)
        options, start = service.options.for_request(case.extra), case.start()
        tokens, room = case.output[start:], limit - start
        is_steered = grammar.min_tokens is not None and grammar.min_tokens <= room
        with service.client.open(
            grammar,
            case.stop_tokens,
            room if is_steered else None,
            request_id=case.request_id,
            spans=case.has_spans,
        ) as seq:
            walk = walker.walk(seq, tokens, case.stop_tokens, _MAX_DRAFT * options.drafts)
            counts = len(walk.taken), walk.passes_saved * options.spans
            error = seq.error
        if walk.masked is not None:
            why = explain(walker, case.spec_for(options), grammar, walk)
            return Verdict("masked", why, *counts)
        if isinstance(error, mc.ValidationFailed):
            gap = grammar.unenforced[0]
            # With several keywords left to the end, any of them may be the one.
            pointer = gap.pointer if len(grammar.unenforced) == 1 else ""
            return Verdict("invalid", Reason("value", pointer, gap.tool), *counts)
        if error is not None:
            raise error
        return Verdict("agreed", Reason(""), *counts)


def _line(case: Case, verdict: Verdict) -> str:
    """It holds nothing of the output: a place is made of the schema's own keys."""
    reason, pointer, tool = verdict.why
    fields = {
        "request_id": case.request_id,
        "verdict": verdict.verdict,
        "reason": reason,
        "tool": tool,
        "place": None if pointer is None else f"#{pointer}",
        "tokens": verdict.tokens,
        "passes_saved": verdict.passes_saved,
    }
    given = (f"{k}={json.dumps(v)}" for k, v in fields.items() if v not in (None, ""))
    return f"{' '.join(given)} {case.sender}"


def _count(case: Case, verdict: Verdict) -> None:
    schema = case.sender.schema
    _metrics.count(_metrics.key("shadow_tokens", schema=schema), verdict.tokens)
    _metrics.count(_metrics.key("shadow_passes_saved", schema=schema), verdict.passes_saved)
    labels = {"verdict": verdict.verdict, "reason": verdict.why.reason, "schema": schema}
    _metrics.count(_metrics.key("shadowed", **labels))

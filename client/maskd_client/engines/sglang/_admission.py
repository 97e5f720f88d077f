"""Starting a request's compile, with the options that the request sets."""

from __future__ import annotations

from concurrent.futures import Future
from functools import partial
from typing import Any

import maskd_client as mc
from maskd_client.engines._serving import calls, senders
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service


class Source(str):
    """A grammar's text that carries its compile, since SGLang gives a backend only the text."""

    compiling: Future[mc.Grammar]
    request_id: str
    sender: senders.Sender


class Admission:
    """Replaces a backend's cache look-up, and starts the request's compile there."""

    def __init__(self, service: Service, backend: Any) -> None:
        self._service, self._backend = service, backend
        # Set by a hook on the grammar manager, before each look-up.
        self.request: Any = None
        self.is_only_rank = False
        self._stock = backend.get_cached_or_future_value
        backend.get_cached_or_future_value = self._look_up

    def _look_up(self, key: tuple[str, str], reasoning: bool) -> tuple[Any, bool]:
        request, self.request, source = self.request, None, Source(key[1])
        spec_for = partial(_spec, key[0].partition(":")[0], key[1])
        params, salt = request.sampling_params, request._user_cache_salt
        # A disaggregated prefill asks for one token, and another server writes the output.
        may_steer = params.max_new_tokens != 1
        sender = senders.of(self._service.options, params.custom_params, salt, key[1])
        source.request_id, source.sender = request.rid, sender
        source.compiling = self._service.compile(
            spec_for, params.custom_params, request.rid, salt, may_steer, sender.schema
        )
        # A cached grammar skips SGLang's compile queue, but only with a single rank: the queue is
        # what makes tensor-parallel ranks admit a request in the same step. A failed compile is
        # queued too, since the queue catches what SGLang's own checks raise.
        is_cached = source.compiling.done() and source.compiling.exception() is None
        if is_cached and self.is_only_rank:
            return self._backend._init_value_dispatch((key[0], source), reasoning), True
        queued: tuple[Any, bool] = self._stock((key[0], source), reasoning)
        return queued


def _spec(kind: str, source: str, options: Options) -> mc.Spec:
    if kind == "json":
        return mc.JsonSchema(source == "$$ANY$$" or source, **options.for_schemas(False))
    if kind == "regex":
        return mc.Regex(source)
    if kind == "structural_tag":
        return calls.spec_of_tag(source, options)
    return (mc.Ebnf if "::=" in source else mc.Lark)(source)

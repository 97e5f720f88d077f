"""One compile, tried again on each new connection until its deadline."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace

import grpc

from maskd_client import _errors, _metrics
from maskd_client._api.specs import Grammar
from maskd_client._errors import DaemonUnavailable, GrammarError
from maskd_client._step.session import Session
from maskd_client._wire.layout import too_large
from maskd_client._wire.proto import maskd_pb2 as pb

# Limits the retries of a grammar that crashes every daemon it is sent to.
_MAX_ATTEMPTS = 4


def cached(session: Session, request: pb.CompileRequest, timeout: float) -> Grammar | None:
    """The grammar, if this client has compiled it on its current daemon."""
    grammar, needs_refresh = session.grammars.get(request.grammar.SerializeToString())
    if not isinstance(grammar, Grammar):
        return None
    if needs_refresh:

        def forget_if_refused(done: Future[Grammar]) -> None:
            if isinstance(done.exception(), GrammarError):
                session.grammars.forget(grammar.id)

        start(session, request, timeout).add_done_callback(forget_if_refused)
    if (grammar._tenant, grammar._name) == (request.tenant, request.name):
        return grammar
    return replace(grammar, _tenant=request.tenant, _name=request.name)


def start(session: Session, request: pb.CompileRequest, timeout: float) -> Future[Grammar]:
    """Cancelling the future also stops the daemon's compile, unless another caller awaits it."""
    future: Future[Grammar] = Future()

    def work() -> None:
        with contextlib.suppress(InvalidStateError):
            try:
                future.set_result(run(session, request, timeout, future))
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=work, name="maskd-compile", daemon=True).start()
    return future


def run(
    session: Session,
    request: pb.CompileRequest,
    timeout: float,
    future: Future[Grammar] | None = None,
) -> Grammar:
    deadline, attempts = time.monotonic() + timeout, 0
    while True:
        connection, attempts = session.dispatcher.wait_for_connection(deadline), attempts + 1
        method, remaining = connection.stub.Compile, deadline - time.monotonic()
        metadata = connection.metadata()
        limit = connection.daemon.max_grammar_bytes
        if limit and (size := request.grammar.ByteSize()) > limit:
            _metrics.count("refusals")
            raise GrammarError(too_large(size, limit))
        try:
            if future is None:
                response = method(request, timeout=remaining, metadata=metadata)
            else:
                call = method.future(request, timeout=remaining, metadata=metadata)
                future.add_done_callback(lambda _, call=call: call.cancel())  # type: ignore[misc]
                response = call.result()
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise GrammarError(failure.details()) from None
            error = _errors.from_rpc(failure, connection.target)
        except ValueError:
            error = DaemonUnavailable(f"lost the daemon at {connection.target}")
        else:
            source = request.grammar.SerializeToString()
            grammar = _read(response, request)
            session.grammars.put(source, grammar.id, grammar)
            return grammar
        if not isinstance(error, DaemonUnavailable) or attempts == _MAX_ATTEMPTS:
            raise error
        session.dispatcher.lose(connection, error)


def _read(response: pb.CompileResponse, request: pb.CompileRequest) -> Grammar:
    if response.HasField("refusal"):
        _metrics.count("refusals")
        raise _errors.from_problem(response.refusal)
    compiled, source = response.grammar, pb.Grammar()
    source.CopyFrom(request.grammar)
    source.backend = compiled.backend
    # A replay may reach another version of the daemon. If that cannot enforce a grammar that was
    # exact here, it must refuse it.
    source.schema_options.best_effort = bool(compiled.unenforced)
    unenforced = tuple(map(_errors.from_problem, compiled.unenforced))
    min_tokens = compiled.min_tokens if source.steerable else None
    return Grammar(
        compiled.id,
        source.backend,
        unenforced,
        request.tokenizer_id,
        source,
        min_tokens,
        request.tenant,
        request.name,
    )

"""`connect`: checking its arguments, and making a client."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, Literal

from maskd_client import _connection, _credentials, _metrics
from maskd_client._agreed import CUDA_IPC, INLINE, SHARED_MEMORY
from maskd_client._client import MAX_UINT32, Client, read_stop_tokens
from maskd_client._connection import Options, log
from maskd_client._credentials import Credentials
from maskd_client._errors import UsageError
from maskd_client._keeper import Keeper
from maskd_client._stream import Stream
from maskd_client._vocabulary import read_vocabulary

_TRANSPORTS = ("auto", CUDA_IPC, SHARED_MEMORY, INLINE)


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
) -> Client:
    """Connects to a daemon, waits until it is ready, and from then on stays connected.

    `target` is `unix:PATH` or `HOST:PORT`, or several with commas between. `tokenizer` is from
    Hugging Face, or a Vocabulary. `vocab_size` is the width of the logits; it and `stop_tokens`
    default to the tokenizer's.

    In seconds, `timeout` bounds the wait for a first daemon, `step_timeout` each step, and
    `recovery_timeout` the wait for another daemon once one is lost. `table_rows` makes the mask
    table smaller than the daemon's bound. `cuda_ipc` lets "auto" try that transport, on torch's
    current device. `credentials` default to the MASKD_*_FILE variables.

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
    vocabulary = read_vocabulary(tokenizer)
    width = len(vocabulary.tokens) if vocab_size is None else operator.index(vocab_size)
    if width <= 0:
        raise UsageError(f"vocab_size must be positive, not {width}")
    stops = read_stop_tokens(vocabulary.stop_tokens if stop_tokens is None else stop_tokens, width)

    described = _connection.describe(vocabulary, width)
    options = Options(
        timeout,
        step_timeout,
        recovery_timeout,
        transport,
        cuda_ipc or transport == CUDA_IPC,
        table_rows,
        credentials or _credentials.from_environment(),
    )
    stream = Stream(Keeper(target, described, options), width, options)
    if "prometheus_client" in sys.modules:
        _metrics.publish(_metrics.to_prometheus)
    if not vocabulary.tokenizer_json:
        log.warning("this tokenizer has no tokenizer.json, so there will be no forced spans")
    return Client(stream, described.id, vocabulary, stops)

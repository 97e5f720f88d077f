"""In a GPU worker: comparing the model's first choices with the masks, for the watched requests."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from maskd_client.engines._serving.first_choices import Position, Watcher
from maskd_client.engines.vllm import _relay

# The schema's name, by request id. It is empty at most passes.
Watched = Mapping[str, str]

_NOTHING = contextlib.nullcontext()
_watcher = Watcher()


def watch(watched: Watched, logits: Any, batch: Any) -> AbstractContextManager[None]:
    """Mask the logits inside the block. `batch` is the V2 model runner's."""
    if not _is_due(watched):
        return _NOTHING
    starts, positions = batch.cu_num_logits_np.tolist(), list[Position]()
    for index, request_id in enumerate(batch.req_ids):
        if (schema := watched.get(request_id)) is not None and starts[index] < starts[index + 1]:
            positions.append(Position(schema, starts[index]))
            for row in range(starts[index] + 1, starts[index + 1]):
                positions.append(Position(schema, row, len(positions) - 1))
    if not positions:
        return _NOTHING
    return _watcher.watch(logits, positions, batch.input_ids[batch.logits_indices])


def watch_v1(
    watched: Watched, logits: Any, logits_rows: Mapping[str, range]
) -> AbstractContextManager[None]:
    if not _is_due(watched):
        return _NOTHING
    positions = [Position(watched[id], logits_rows[id][0]) for id in watched if id in logits_rows]
    return _watcher.watch(logits, positions) if positions else _NOTHING


def _is_due(watched: Watched) -> bool:
    return _watcher.is_due() and bool(watched) and _is_first_rank()


@functools.cache
def _is_first_rank() -> bool:
    """The others have the same logits. The first also begins to publish its counts."""
    from vllm.distributed import get_tensor_model_parallel_rank

    if get_tensor_model_parallel_rank():
        return False
    _relay.send()
    return True

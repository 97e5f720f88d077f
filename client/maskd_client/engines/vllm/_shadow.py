"""Shadow mode: vLLM's own backend serves, and maskd counts what it would have done."""

from __future__ import annotations

import contextlib
import queue
import threading
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger

import maskd_client as mc
from maskd_client import _metrics
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines.vllm import _relay, _requests

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Base
else:
    _Base = object

log = init_logger("vllm.maskd")

_MAX_QUEUED = 1024


class Shadow(_Base):  # type: ignore[misc]
    """Each finished request is checked on a thread, so the scheduler never waits."""

    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(**arguments)
        _relay.send()
        width = self.vllm_config.model_config.get_vocab_size()
        self._maskd = Service(options, self.structured_output_manager.tokenizer, width)
        self._constrained: dict[str, list[int]] = {}
        self._finished: queue.Queue[tuple[str, Any, list[int]]] = queue.Queue(_MAX_QUEUED)
        threading.Thread(target=self._check_all, name="maskd-shadow", daemon=True).start()

    def _update_request_with_output(
        self, request: Any, new_token_ids: list[int], **kwargs: Any
    ) -> Any:
        tokens, stopped = super()._update_request_with_output(request, new_token_ids, **kwargs)
        if request.use_structured_output:
            start, _ = self.structured_output_manager._get_constraint_bounds(request, tokens, True)
            self._constrained.setdefault(request.request_id, []).extend(tokens[start:])
        return tokens, stopped

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (tokens := self._constrained.pop(request.request_id, None)) is not None:
            try:
                self._finished.put_nowait((request.request_id, request.sampling_params, tokens))
            except queue.Full:
                _metrics.count("shadowed:unchecked")
        return super()._free_request(request, *args, **kwargs)

    def _check_all(self) -> None:
        while True:
            request_id, params, tokens = self._finished.get()
            verdict = "unchecked"
            # One request, such as one with a stop token out of range, must not end the thread.
            with contextlib.suppress(mc.MaskdError):
                verdict = self._verdict(request_id, params, tokens)
            _metrics.count(f"shadowed:{verdict}")
            if verdict in ("refused", "masked"):
                log.info("maskd would have %s request %s", verdict, request_id)

    def _verdict(self, request_id: str, params: Any, tokens: list[int]) -> str:
        compiling = _requests.compile_for(self._maskd, self.vllm_config, params, request_id)
        client, error = self._maskd.client, compiling.exception()
        if error is not None or client is None:
            return "refused" if isinstance(error, mc.GrammarError) else "unchecked"
        with client.open(
            compiling.result(), params.all_stop_token_ids, request_id=request_id
        ) as seq:
            with contextlib.suppress(mc.TokenRejected):
                seq.accept(tokens)
            client.step([seq]).wait()
            if seq.error is None:
                return "agreed"
            return "unchecked" if isinstance(seq.error, mc.DaemonError) else "masked"

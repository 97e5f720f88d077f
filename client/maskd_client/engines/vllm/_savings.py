"""What each constrained request saves, counted by the name of its schema."""

from __future__ import annotations

from collections import Counter
from itertools import compress
from typing import TYPE_CHECKING, Any

from maskd_client.engines._serving.first_choices import Chooser
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.senders import Sender
from maskd_client.engines.vllm import _requests, _worker

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Base
else:
    _Base = object


class Savings(_Base):  # type: ignore[misc]
    """Goes before the scheduler that masks. At each pass it runs no Python for each request."""

    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(options, **arguments)
        self._senders: dict[str, Sender] = {}
        self._passes_of: Counter[str] = Counter()
        self._for_senders, self._chooser = options, Chooser()

    def add_request(self, request: Any) -> None:
        if request.use_structured_output and request.request_id not in self._senders:
            params, salt = request.sampling_params, request.cache_salt
            self._senders[request.request_id] = _requests.sender_of(self._for_senders, params, salt)
            self._senders[request.request_id].count_request()
        super().add_request(request)

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        output = super().get_grammar_bitmask(scheduler_output)
        if output is not None and self._chooser.is_due():
            chosen = self._chooser.among(output.structured_output_request_ids)
            if isinstance(masks := output.grammar_bitmask, _worker.BatchMasks):
                masks.watched = {
                    id: self._senders[id].schema for id in chosen if id in self._senders
                }
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if self._senders:
            sampled = model_runner_output.sampled_token_ids or ()
            ids = compress(model_runner_output.req_ids, sampled)
            self._passes_of.update(filter(self._senders.__contains__, ids))
        return super().update_from_output(scheduler_output, model_runner_output)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (sender := self._senders.pop(request.request_id, None)) is not None:
            passes = self._passes_of.pop(request.request_id, 0)
            sender.count_output(request.num_output_tokens, passes)
        return super()._free_request(request, *args, **kwargs)

"""vLLM's scheduler, with masks and spans from maskd."""

from __future__ import annotations

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.structured_output.utils import strip_speculative_padding

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._masks.mask import Mask, anything, to_bitmask
from maskd_client.engines._serving import masks as mask_rows
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines.vllm import _front_end, _relay, _requests, _versions, _worker
from maskd_client.engines.vllm._constraint import Constraint, fetch
from maskd_client.engines.vllm._jumps import Jumps

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Base
else:
    _Base = object


def constraint_of(request: Any) -> Constraint | None:
    """None also for a request that has fallen back to vLLM's own backend."""
    structured = request and request.structured_output_request
    grammar = structured and structured.grammar
    return grammar if isinstance(grammar, Constraint) else None


class Masking(_Base):  # type: ignore[misc]
    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(**arguments)
        manager, config = self.structured_output_manager, self.vllm_config
        _relay.send()
        self._width = config.model_config.get_vocab_size()
        self._maskd = Service(options, manager.tokenizer, self._width)
        self._jumps = Jumps(self, options.spans)
        self._sends_rows = _worker.is_known(config)
        self._stock_grammar_init, manager.grammar_init = manager.grammar_init, self._grammar_init

    def shutdown(self) -> None:
        super().shutdown()
        self._maskd.close()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        output = super().schedule(*args, **kwargs)
        self._jumps.tell_workers(output)
        return output

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        if not scheduler_output.has_structured_output_requests:
            return None
        requests = [
            request
            for request in map(self.requests.get, scheduler_output.num_scheduled_tokens)
            if request and request.use_structured_output and not request.is_prefill_chunk
        ]
        if not requests:
            return None
        drafts = [
            scheduler_output.scheduled_spec_decode_tokens.get(r.request_id, []) for r in requests
        ]
        self._fetch(requests, drafts, for_masks=True)
        masks: list[Mask] = []
        for request, draft in zip(requests, drafts, strict=True):
            rows = self._masks(request, draft)
            count = 1 + (self.num_spec_tokens if _versions.FIXED_STRIDE else len(draft))
            masks += rows + rows[-1:] * (count - len(rows))
        ids = [request.request_id for request in requests]
        bitmask = _worker.Rows(masks) if self._sends_rows else to_bitmask(masks, self._width)
        if _versions.FIXED_STRIDE:
            return GrammarOutput(ids, bitmask)
        return GrammarOutput(ids, bitmask, [len(strip_speculative_padding(d)) for d in drafts])

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if scheduler_output.has_structured_output_requests:
            self._jumps.find(scheduler_output, model_runner_output, constraint_of)
        return super().update_from_output(scheduler_output, model_runner_output)

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        self._jumps.drop_stale_drafts(draft_token_ids)
        self._fetch_for_drafts(draft_token_ids)
        super().update_draft_token_ids(draft_token_ids)

    def update_draft_token_ids_in_output(self, draft_token_ids: Any, scheduler_output: Any) -> None:
        self._fetch_for_drafts(draft_token_ids)
        super().update_draft_token_ids_in_output(draft_token_ids, scheduler_output)

    def _update_request_with_output(
        self, request: Any, new_token_ids: list[int], **kwargs: Any
    ) -> Any:
        tokens, stopped = super()._update_request_with_output(request, new_token_ids, **kwargs)
        return self._jumps.append(request, tokens, stopped)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._jumps.forget(request)
        if constraint := constraint_of(request):
            constraint.close()
        return super()._free_request(request, *args, **kwargs)

    def _grammar_init(self, request: Any) -> None:
        """Runs on vLLM's input thread, and must neither block nor raise."""
        ready: Future[Any] = Future()
        request.structured_output_request.grammar = ready

        def finish(compiled: Future[mc.Grammar]) -> None:
            error = compiled.exception()
            if self._maskd.may_fall_back(error):
                self.structured_output_manager.executor.submit(self._fall_back, request, ready)
            else:
                outcome = error or compiled.result()
                ready.set_result(self._constraint(request, outcome))

        params, key = request.sampling_params, request.request_id
        _requests.compile_for(self._maskd, self.vllm_config, params, key).add_done_callback(finish)

    def _constraint(self, request: Any, grammar: mc.Grammar | BaseException) -> Constraint:
        return Constraint(request, self._width, self.max_model_len, self._maskd.client, grammar)

    def _fall_back(self, request: Any, ready: Future[Any]) -> None:
        _metrics.count("fallbacks")
        try:
            # The front end skipped it if a daemon still answered then.
            _front_end.stock_check(request.sampling_params)
            self._stock_grammar_init(request)
        except Exception as error:
            ready.set_result(self._constraint(request, mc.GrammarError(str(error))))

    def _fetch_for_drafts(self, drafted: Any) -> None:
        pairs = zip(map(self.requests.get, drafted.req_ids), drafted.draft_token_ids, strict=True)
        live = [
            (r, draft)
            for r, draft in pairs
            if r and draft and not r.is_finished() and not r.is_prefill_chunk
        ]
        self._fetch([r for r, _ in live], [draft for _, draft in live], for_masks=False)

    def _fetch(self, requests: list[Any], drafts: list[list[int]], for_masks: bool) -> None:
        wanted = []
        for request, padded in zip(requests, drafts, strict=True):
            if constraint := constraint_of(request):
                draft = strip_speculative_padding(padded)
                start, masked_from = self.structured_output_manager._get_constraint_bounds(
                    request, draft
                )
                # Reasoning costs no step.
                if (masked_from <= len(draft)) if for_masks else (start < len(draft)):
                    if self._maskd.options.steer:
                        constraint.refit(start)
                    wanted.append((constraint, draft[start:]))
        fetch(wanted)

    def _masks(self, request: Any, padded: list[int]) -> list[Mask]:
        manager, constraint = self.structured_output_manager, constraint_of(request)
        if constraint is None:
            key = request.request_id
            bitmask = manager.grammar_bitmask(self.requests, [key], {key: padded})
            return [Mask(row.tobytes(), self._width) for row in bitmask]
        draft = strip_speculative_padding(padded)
        start, masked_from = manager._get_constraint_bounds(request, draft)
        if not masked_from:
            return constraint.masks(draft)
        free = anything(self._width)
        if _versions.FIXED_STRIDE and (banned := manager._masked_reasoning_ends(request)):
            free = mask_rows.edited(free, banned, False)
        if masked_from > len(draft):
            return [free] * (1 + len(draft))
        return [free] * masked_from + constraint.masks(draft[start:])[masked_from - start :]

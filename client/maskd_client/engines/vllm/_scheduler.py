"""vLLM's scheduler, with masks and spans from maskd."""

from __future__ import annotations

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.structured_output.utils import strip_speculative_padding

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._masks.mask import Mask, all_tokens
from maskd_client.engines._serving import masks as engine_masks
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines.vllm import _front_end, _relay, _requests, _sampling, _versions, _worker
from maskd_client.engines.vllm._constraint import Constraint, Fetch, fetch
from maskd_client.engines.vllm._drafts import Drafts
from maskd_client.engines.vllm._endings import Endings
from maskd_client.engines.vllm._jumps import Jumps
from maskd_client.engines.vllm._slow import SlowRequests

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
        # By request id, the constraints that apply to every further token: any reasoning is over.
        self._enforcing: dict[str, Constraint] = {}
        self._drafts = Drafts(self, self._enforcing, options.spans and options.drafts)
        self._jumps = Jumps(self, options.spans and not self._drafts.is_only_drafter)
        self._slow = SlowRequests(self, self._enforcing)
        self._endings = Endings(options)
        self._has_custom_processors = _sampling.has_custom_processors(config)
        speculation = config.speculative_config
        self._has_fixed_logits_rows = not (speculation and speculation.enable_adaptive_verification)
        self._sends_masks = _worker.is_known(config)
        if self._sends_masks:
            _worker.install()
        self._stock_grammar_init, manager.grammar_init = manager.grammar_init, self._grammar_init

    def shutdown(self) -> None:
        super().shutdown()
        self._maskd.close()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self._drafts.on:
            self._drafts.choose()
        self._slow.hold_back()
        output = super().schedule(*args, **kwargs)
        self._drafts.after_scheduling(output)
        self._jumps.tell_workers(output)
        return output

    def has_requests(self) -> bool:
        return bool(self._endings.held) or super().has_requests()

    def should_schedule(self) -> bool:
        return not self._drafts.should_wait_for_pass() and super().should_schedule()

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        if not scheduler_output.has_structured_output_requests:
            return None
        drafts = scheduler_output.scheduled_spec_decode_tokens
        ids: list[str] = []
        masks: list[Mask] = []
        counts: list[int] = []
        others = []
        for request_id in scheduler_output.num_scheduled_tokens:
            constraint, draft = self._enforcing.get(request_id), drafts.get(request_id)
            if constraint is None or constraint.fetch is None:
                if (request := self.requests.get(request_id)) and request.use_structured_output:
                    others += [request] * (not request.is_prefill_chunk)
            elif constraint.request.is_prefill_chunk:
                continue
            elif not draft:
                ids.append(request_id)
                masks.append(constraint.next_mask())
                counts.append(1)
            elif draft == constraint.ahead[: len(draft)]:
                ids.append(request_id)
                masks += constraint.masks_along_span(len(draft))
                counts.append(1 + len(draft))
            else:
                others.append(constraint.request)
        if not ids and not others:
            return None
        padded = [drafts.get(request.request_id, []) for request in others]
        self._fetch(others, padded, for_masks=True)
        for request, draft in zip(others, padded, strict=True):
            found = self._masks(request, draft)
            masks += found + found[-1:] * (1 + len(draft) - len(found))
            counts.append(1 + len(draft))
            ids.append(request.request_id)
        self._slow.preempt_skipped(ids)
        stride = 1 + self.num_spec_tokens if _versions.FIXED_STRIDE else 0
        batch_masks = _worker.BatchMasks(masks, counts, stride, self._has_fixed_logits_rows)
        bitmask = batch_masks if self._sends_masks else batch_masks.array
        if _versions.FIXED_STRIDE:
            return GrammarOutput(ids, bitmask)
        valid = [len(strip_speculative_padding(drafts.get(request_id, []))) for request_id in ids]
        return GrammarOutput(ids, bitmask, valid)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Starts maskd's next step first, so that the daemon works during vLLM's bookkeeping."""
        stepping = None
        # With only vLLM's own drafter, the step has to wait for its drafts, which come later.
        if self._enforcing and (self._jumps.on or self._drafts.on or not self.num_spec_tokens):
            stepping = self._take_sampled(scheduler_output, model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._drafts.after_pass(scheduler_output)
        jumped = stepping.spans() if stepping and (self._jumps.on or self._drafts.on) else None
        if jumped and self._jumps.on:
            emitted = {o.request_id: o for client in outputs.values() for o in client.outputs}
            for constraint in jumped:
                if output := emitted.get(constraint.request.request_id):
                    self._jumps.append(constraint, output.new_token_ids)
        if self._endings.held:
            self._endings.exchange(outputs)
        return outputs

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        if not self._drafts.is_only_drafter:
            self._jumps.drop_stale_drafts(draft_token_ids)
            self._fetch_for_drafts(draft_token_ids)
            super().update_draft_token_ids(draft_token_ids)

    def update_draft_token_ids_in_output(self, draft_token_ids: Any, scheduler_output: Any) -> None:
        self._fetch_for_drafts(draft_token_ids)
        super().update_draft_token_ids_in_output(draft_token_ids, scheduler_output)

    def _take_sampled(self, scheduled: Any, output: Any) -> Fetch | None:
        enforcing, stepping = self._enforcing, []
        all_sampled = output.sampled_token_ids or ()
        for request_id, sampled in zip(output.req_ids, all_sampled, strict=False):
            constraint = enforcing.get(request_id)
            if (
                constraint is None
                or not sampled
                or request_id not in scheduled.num_scheduled_tokens
            ):
                continue
            # vLLM may discard the in-flight tokens of a request that was preempted or has jumped.
            if not constraint.request.num_stale_output_tokens:
                constraint.take(sampled)
                constraint.sampled = sampled
                is_over = constraint.seq is None or sampled[-1] in constraint.stop_tokens
                if constraint.fetch is None and not is_over:
                    stepping.append(constraint)
        return Fetch(stepping, None, jump=True) if stepping else None

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        return super()._handle_blocked_waiting_request(request) and self._slow.may_run(request)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._jumps.forget(request)
        self._enforcing.pop(request.request_id, None)
        self._slow.constraints.pop(request.request_id, None)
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

        params, request_id = request.sampling_params, request.request_id
        compiling = _requests.compile_for(
            self._maskd, self.vllm_config, params, request_id, request.cache_salt
        )
        compiling.add_done_callback(finish)

    def _constraint(self, request: Any, grammar: mc.Grammar | BaseException) -> Constraint:
        shared = self._slow.skipped, self._endings, self._has_custom_processors
        return Constraint(request, self.max_model_len, self._maskd, grammar, *shared)

    def _fall_back(self, request: Any, ready: Future[Any]) -> None:
        _metrics.count("fallbacks")
        try:
            # The API server skipped this check if a daemon was still answering then.
            _front_end.stock_check(request.sampling_params)
            self._stock_grammar_init(request)
        except Exception as error:
            problem = f"no daemon answers, and the fallback cannot serve this request: {error}"
            ready.set_result(self._constraint(request, mc.DaemonUnavailable(problem)))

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
                # A request that is still reasoning needs no step.
                if (masked_from <= len(draft)) if for_masks else (start < len(draft)):
                    constraint.update_budget(start)
                    wanted.append((constraint, draft[start:]))
                    is_usual = (
                        not request.resumable and request.request_id not in self._slow.constraints
                    )
                    if not masked_from and constraint.seq is not None and is_usual:
                        self._enforcing[request.request_id] = constraint
        fetch(wanted)

    def _masks(self, request: Any, padded: list[int]) -> list[Mask]:
        manager, constraint = self.structured_output_manager, constraint_of(request)
        if constraint is None:
            request_id = request.request_id
            bitmask = manager.grammar_bitmask(self.requests, [request_id], {request_id: padded})
            return [Mask(words.tobytes(), self._width) for words in bitmask[: 1 + len(padded)]]
        draft = strip_speculative_padding(padded)
        start, masked_from = manager._get_constraint_bounds(request, draft)
        if not masked_from:
            return constraint.masks(draft)
        free = all_tokens(self._width)
        if _versions.MASKS_REASONING_ENDS and (banned := manager._masked_reasoning_ends(request)):
            free = engine_masks.edited(free, banned, False)
        if masked_from > len(draft):
            return [free] * (1 + len(draft))
        return [free] * masked_from + constraint.masks(draft[start:])[masked_from - start :]

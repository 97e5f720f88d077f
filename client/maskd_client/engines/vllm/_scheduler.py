"""vLLM's scheduler, with masks and spans from maskd."""

from __future__ import annotations

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.structured_output.utils import strip_speculative_padding

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._masks.mask import Mask, all_tokens
from maskd_client.engines._serving import masks as engine_masks
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines.vllm import (
    _front_end,
    _modes,
    _relay,
    _requests,
    _sampling,
    _speculation,
    _versions,
    _worker,
)
from maskd_client.engines.vllm._constraint import Constraint, Fetch, Status, fetch
from maskd_client.engines.vllm._drafts import Drafts
from maskd_client.engines.vllm._endings import Endings
from maskd_client.engines.vllm._jumps import Jumps
from maskd_client.engines.vllm._slow import SlowRequests

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Base
else:
    _Base = object

logger = init_logger("vllm.maskd")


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
        # By request id, the constraints that have been asked for a mask.
        self._constraints: dict[str, Constraint] = {}
        no_drafts, no_appending = _why_no_drafts(config, options), _modes.why_no_appending(self)
        no_appending = no_appending if options.spans else "MASKD_SPANS=false"
        logger.info(_summary(config, no_drafts, no_appending))
        self._drafts = None if no_drafts else Drafts(self)
        self._jumps, self._can_append = Jumps(self), not no_appending
        self._slow = SlowRequests(self)
        self._endings = Endings(options)
        self._has_custom_processors = _sampling.has_custom_processors(config)
        speculation = config.speculative_config
        self._has_fixed_logits_rows = not (speculation and speculation.enable_adaptive_verification)
        self._sends_masks = _modes.has_known_workers(config)
        if self._sends_masks:
            _worker.install()
        self._stock_grammar_init, manager.grammar_init = manager.grammar_init, self._grammar_init

    def shutdown(self) -> None:
        super().shutdown()
        self._maskd.close()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self._drafts is None:
            self._slow.hold_back(lambda _: [])
            output = super().schedule(*args, **kwargs)
        else:
            self._slow.hold_back(self._drafts.for_slow_request)
            output = self._drafts.schedule(super().schedule, *args, **kwargs)
        self._jumps.tell_workers(output)
        return output

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        if self._drafts is not None:
            self._drafts.plan_next(scheduler_output)
        super()._update_after_schedule(scheduler_output)

    def has_requests(self) -> bool:
        return bool(self._endings.held) or super().has_requests()

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        if not scheduler_output.has_structured_output_requests:
            return None
        drafts = scheduler_output.scheduled_spec_decode_tokens
        found = self._masks_by_request(scheduler_output)
        if not found:
            return None
        ids, masks, counts = list(found), list[Mask](), list[int]()
        for request_id, own in found.items():
            counts.append(count := 1 + len(drafts.get(request_id, ())))
            masks += own if len(own) == count else own + own[-1:] * (count - len(own))
        self._slow.preempt_skipped(ids)
        stride = 1 + self.num_spec_tokens if _versions.FIXED_STRIDE else 0
        batch_masks = _worker.BatchMasks(masks, counts, stride, self._has_fixed_logits_rows)
        if self._drafts is not None:
            known = self._constraints
            batch_masks.briefing = self._drafts.briefing({k: known[k] for k in ids if k in known})
        bitmask = batch_masks if self._sends_masks else batch_masks.array
        if _versions.FIXED_STRIDE:
            return GrammarOutput(ids, bitmask)
        valid = [len(strip_speculative_padding(drafts.get(request_id, []))) for request_id in ids]
        return GrammarOutput(ids, bitmask, valid)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Starts maskd's next step first, so that the daemon works during vLLM's bookkeeping."""
        drafts, stepping = self._drafts, None
        appends = self._can_append and not (drafts and drafts.length)
        if drafts is not None:
            drafts.observe(scheduler_output, model_runner_output)
        # With only vLLM's own drafter, the step has to wait for its drafts, which come later.
        if self._constraints and (appends or drafts or not self.num_spec_tokens):
            stepping = self._take_sampled(scheduler_output, model_runner_output, appends)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if stepping and appends and (jumped := stepping.spans()):
            emitted = {o.request_id: o for client in outputs.values() for o in client.outputs}
            for constraint in jumped:
                if output := emitted.get(constraint.request.request_id):
                    self._jumps.append(constraint, output.new_token_ids)
        if self._endings.held:
            self._endings.exchange(outputs)
        return outputs

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        self._jumps.drop_stale_drafts(draft_token_ids)
        if self._drafts is None:
            self._fetch_for_drafts(draft_token_ids)
            super().update_draft_token_ids(draft_token_ids)
            return
        # vLLM would cut each draft where it stops being valid, which makes the pass uneven.
        drafted = zip(draft_token_ids.req_ids, draft_token_ids.draft_token_ids, strict=True)
        for request_id, draft in drafted:
            if (request := self.requests.get(request_id)) and not request.is_finished():
                request.spec_token_ids = [] if request.is_prefill_chunk else draft

    def update_draft_token_ids_in_output(self, draft_token_ids: Any, scheduler_output: Any) -> None:
        if self._drafts is None:
            self._fetch_for_drafts(draft_token_ids)
        super().update_draft_token_ids_in_output(draft_token_ids, scheduler_output)

    def _masks_by_request(self, scheduled: Any) -> dict[str, list[Mask]]:
        """For each constrained request: one mask, and one after each of its draft's tokens."""
        drafts, constraints = scheduled.scheduled_spec_decode_tokens, self._constraints
        found: dict[str, list[Mask]] = {}
        stepping: list[tuple[Constraint, list[int]]] = []
        others = []
        for request_id in scheduled.num_scheduled_tokens:
            constraint = constraints.get(request_id)
            if constraint is None or constraint.status is not Status.ENFORCED:
                if (request := self.requests.get(request_id)) and request.use_structured_output:
                    others += [request] * (not request.is_prefill_chunk)
            elif not constraint.request.is_prefill_chunk:
                draft = _unpadded(drafts.get(request_id))
                if not draft and constraint.fetch is not None:
                    found[request_id] = [constraint.next_mask()]
                elif masks := constraint.cached_masks(draft):
                    found[request_id] = masks
                else:
                    stepping.append((constraint, draft))
        padded = [drafts.get(request.request_id, []) for request in others]
        fetch(stepping + self._wanted(others, padded, for_masks=True))
        for constraint, draft in stepping:
            found[constraint.request.request_id] = constraint.masks(draft)
        for request, draft in zip(others, padded, strict=True):
            found[request.request_id] = self._masks(request, draft)
        return found

    def _take_sampled(self, scheduled: Any, output: Any, appends: bool) -> Fetch | None:
        """Returns a step for the requests that need their spans, or the daemon."""
        constraints, drafts, stepping = (
            self._constraints,
            scheduled.scheduled_spec_decode_tokens,
            [],
        )
        proposed = accepted = 0
        positions = self._drafts.length if self._drafts else 0
        foretold: list[list[int]] = []
        for request_id, sampled in zip(
            output.req_ids, output.sampled_token_ids or (), strict=False
        ):
            constraint = constraints.get(request_id)
            if (
                constraint is None
                or constraint.status is not Status.ENFORCED
                or not sampled
                or request_id not in scheduled.num_scheduled_tokens
                # vLLM may discard the tokens in flight of a request that was preempted or jumped.
                or constraint.request.num_stale_output_tokens
            ):
                continue
            constraint.take(sampled)
            constraint.sampled = sampled
            if drafts and (draft := drafts.get(request_id)):
                proposed, accepted = proposed + len(_unpadded(draft)), accepted + len(sampled) - 1
            if constraint.fetch is None and constraint.seq is not None:
                is_over = not constraint.stop_tokens.isdisjoint(sampled)
                if not is_over and (appends or not constraint.is_cached()):
                    stepping.append(constraint)
                    foretold.append(constraint.foretold(sampled)[:positions])
        if proposed:
            _metrics.count("draft_tokens_proposed", proposed)
            _metrics.count("draft_tokens_accepted", accepted)
        if not stepping:
            return None
        # The drafts are still on the device. If they are as foretold, they need no further step.
        return Fetch(stepping, foretold if any(foretold) else None, jump=not positions)

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        return super()._handle_blocked_waiting_request(request) and self._slow.may_run(request)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._jumps.forget(request)
        self._slow.forget(request)
        self._constraints.pop(request.request_id, None)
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
        fetch(self._wanted([r for r, _ in live], [draft for _, draft in live], for_masks=False))

    def _wanted(
        self, requests: list[Any], drafts: list[list[int]], for_masks: bool
    ) -> list[tuple[Constraint, list[int]]]:
        """The constraints that apply somewhere along their drafts, and the drafts from there."""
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
                    self._constraints[request.request_id] = constraint
                    is_waiting = constraint.status is Status.WAITING
                    if is_waiting and not masked_from and not request.resumable:
                        constraint.status = Status.ENFORCED
        return wanted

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


def _unpadded(draft: list[int] | None) -> list[int]:
    return draft[: draft.index(-1)] if draft and -1 in draft else draft or []


def _why_no_drafts(config: Any, options: Options) -> str | None:
    if not (options.spans and options.drafts):
        return "MASKD_DRAFTS=false" if options.spans else "MASKD_SPANS=false"
    if not _versions.HAS_CUSTOM_SPECULATORS:
        return "a vLLM before 0.35"
    if config.speculative_config is None:
        return _speculation.why_off()
    return _modes.why_no_drafts(config)


def _summary(config: Any, no_drafts: str | None, no_appending: str | None) -> str:
    if no_drafts is None:
        speculation = config.speculative_config
        drafter = "look-up" if _modes.has_own_method(config) else speculation.method
        chosen = f"drafts of up to {speculation.num_speculative_tokens} tokens"
        why = "which this configuration verifies at little cost"
        why = why if _modes.has_own_method(config) else "which you configured"
        return f"maskd uses {chosen}, with vLLM's {drafter} drafter, {why}"
    if no_appending is None:
        return f"maskd uses appended spans, and no drafts because of {no_drafts}"
    return (
        f"maskd uses masks alone: no drafts because of {no_drafts}, "
        f"and no appended spans because of {no_appending}"
    )

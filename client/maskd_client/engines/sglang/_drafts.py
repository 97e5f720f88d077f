"""Drafts from the grammar and the request's own context, verified by SGLang's n-gram worker."""

from __future__ import annotations

from typing import Any

from sglang.srt.runtime_context import get_exec
from sglang.srt.speculative import ngram_worker

from maskd_client._drafts.context import Context
from maskd_client._drafts.drafter import LEAST_CHANCE
from maskd_client.engines.sglang._grammar import Constraint
from maskd_client.engines.sglang._trees import NoCorpus, full_mask, graft

# Without SGLang's n-grams, a position that maskd leaves empty is paid for all the same.
_LEAST_CHANCE_ALONE = 10


def drafting(worker: Any, has_corpus: bool) -> Any:
    """Subclasses SGLang's worker to put each request's draft in its tree's first branch."""

    class Worker(worker):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # Without a corpus, spare the worker compiling its C++ and reserving its memory.
            stock = ngram_worker.NgramCorpus
            ngram_worker.NgramCorpus = stock if has_corpus else NoCorpus
            try:
                super().__init__(*args, **kwargs)
            finally:
                ngram_worker.NgramCorpus = stock

        def _prepare_for_speculative_decoding(self, batch: Any) -> None:
            """On a GPU, SGLang builds the attention mask with three launches for each request."""
            if not (ngram_worker.USE_FULL_MASK and batch.forward_mode.is_decode()) or (
                ngram_worker._is_cpu
            ):
                super()._prepare_for_speculative_decoding(batch)
                return
            ngram_worker.USE_FULL_MASK = False
            try:
                super()._prepare_for_speculative_decoding(batch)
            finally:
                ngram_worker.USE_FULL_MASK = True
            info = batch.spec_info
            info.custom_mask = full_mask(info.custom_mask, batch.seq_lens_cpu, self.draft_token_num)

        def _prepare_draft_tokens(self, batch: Any) -> Any:
            tokens, ancestors = super()._prepare_draft_tokens(batch)
            width = self.draft_token_num
            trees = zip(tokens.reshape(-1, width), ancestors.reshape(-1, width, width), strict=True)
            # Under overlap, the last pass's tokens have not reached a request without a grammar.
            unseen = [
                self.prev_token_ids[index * width : index * width + count]
                for index, count in enumerate(self.prev_accept_lens)
            ]
            drafts = propose(batch.reqs, unseen, width - 1, has_corpus)
            for index, tree in enumerate(trees):
                if index in drafts:
                    # With topk 1 the tree must stay a chain, since some attention kernels then
                    # ignore the ancestor matrix.
                    graft(drafts[index], *tree, _padding(batch.reqs[index]), self.topk > 1)
            return tokens, ancestors

    return Worker


def propose(
    requests: list[Any], unseen: list[list[int]], limit: int, has_corpus: bool
) -> dict[int, list[int]]:
    """Drafts by batch index, equal on all ranks. `unseen` tokens follow each request's output."""
    least_chance = LEAST_CHANCE if has_corpus else _LEAST_CHANCE_ALONE
    contexts = [_context(request, more) for request, more in zip(requests, unseen, strict=True)]
    indexes = [index for index, request in enumerate(requests) if _is_in_force(request)]
    constrained = [(requests[index], contexts[index]) for index in indexes]
    drafts = dict(zip(indexes, _with_grammars(constrained, limit, least_chance), strict=True))
    for index, (request, context) in enumerate(zip(requests, contexts, strict=True)):
        if index not in drafts and not has_corpus:
            drafts[index] = context.extend([], limit, least_chance)
        if index in drafts:
            # A pass adds one token to its draft. A grammar must not see tokens past the limit.
            room = request.sampling_params.max_new_tokens - len(request.output_ids)
            del drafts[index][max(0, room - len(unseen[index]) - 1) :]
    return drafts


def _with_grammars(
    constrained: list[tuple[Any, Context]], limit: int, least_chance: float
) -> list[list[int]]:
    """The logs are up to date: SGLang gives a grammar one pass's tokens before the next begins."""
    drafts: list[list[int]] = [[] for _ in constrained]
    if not constrained or not limit:
        return drafts
    shared = _constraint(constrained[0][0]).shared
    if shared.ranks.is_first and (client := shared.service.client) is not None:
        seqs = {i: _constraint(each).seq_with_budget() for i, (each, _) in enumerate(constrained)}
        seqs = {i: seq for i, seq in seqs.items() if seq is not None}
        seeded = {i for i in seqs if _is_seeded(constrained[i][0].sampling_params)}
        unknown = {i: seq for i, seq in seqs.items() if i in seeded or not seq._log.is_cached()}
        if unknown:
            spans = client.step(unknown.values(), max_span=limit, skip_slow=True).forced()
            for i, span in zip(unknown, spans, strict=True):
                drafts[i] = span
        for i, seq in seqs.items():
            if i not in seeded:
                # The daemon's guess begins with the span.
                likely = seq._log.propose(limit, constrained[i][1], least_chance)
                drafts[i] = likely if likely[: len(drafts[i])] == drafts[i] else drafts[i]
            seq._log.proposal = len(seq._log.tokens), drafts[i]
    return list(shared.ranks.broadcast_drafts(drafts, limit))


def _context(request: Any, unseen: list[int]) -> Context:
    if not hasattr(request, "maskd_context"):
        request.maskd_context = Context(request.origin_input_ids_unpadded)
    context: Context = request.maskd_context
    context.update([*request.output_ids, *unseen])
    return context


def _padding(request: Any) -> int:
    """A stop token needs no mask after it."""
    return min(_constraint(request).shared.stop_tokens) if _is_in_force(request) else 0


def _is_seeded(params: Any) -> bool:
    """Random numbers are drawn by pass, so such a request's drafts must not depend on learning."""
    has_seed = params.sampling_seed is not None
    return params.top_k != 1 and (
        has_seed or get_exec().deterministic.enable_deterministic_inference
    )


def _constraint(request: Any) -> Any:
    """The request's grammar object, without the reasoning parser's wrapper."""
    return getattr(request.grammar, "grammar", request.grammar)


def _is_in_force(request: Any) -> bool:
    constraint = _constraint(request)
    if not isinstance(constraint, Constraint):
        return False
    return constraint is request.grammar or bool(request.grammar._grammar_active())

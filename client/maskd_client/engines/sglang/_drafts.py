"""The grammar's drafts, verified by SGLang's n-gram worker."""

from __future__ import annotations

from typing import Any

from sglang.srt.runtime_context import get_exec
from sglang.srt.speculative import ngram_worker

from maskd_client.engines.sglang._grammar import Constraint
from maskd_client.engines.sglang._trees import NoCorpus, graft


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

        def _prepare_draft_tokens(self, batch: Any) -> Any:
            tokens, ancestors = super()._prepare_draft_tokens(batch)
            width = self.draft_token_num
            trees = zip(tokens.reshape(-1, width), ancestors.reshape(-1, width, width), strict=True)
            drafts = propose(batch.reqs, width - 1)
            for index, tree in enumerate(trees):
                if index in drafts:
                    # Pad with a stop token, which needs no mask after it. With topk 1 the tree must
                    # stay a chain, since some attention kernels then ignore the ancestor matrix.
                    stop = min(_constraint(batch.reqs[index]).shared.stop_tokens)
                    graft(drafts[index], *tree, stop, may_branch=self.topk > 1)
            return tokens, ancestors

    return Worker


def propose(requests: list[Any], limit: int) -> dict[int, list[int]]:
    """Drafts by batch index, for the requests that are past any reasoning. Equal on all ranks.

    The logs are up to date: with this worker, SGLang gives a grammar the tokens of one forward pass
    before it begins the next.
    """
    indexes = [index for index, request in enumerate(requests) if _is_in_force(request)]
    if not indexes or not limit:
        return {}
    constraints = [_constraint(requests[index]) for index in indexes]
    ranks, client = constraints[0].shared.ranks, constraints[0].shared.service.client
    drafts: list[list[int]] = [[] for _ in indexes]
    if ranks.is_first and client is not None:
        seqs = [constraint.seq_with_budget() for constraint in constraints]
        seeded = [_is_seeded(requests[index].sampling_params) for index in indexes]
        drafts = client.propose(
            [None if s else q for q, s in zip(seqs, seeded, strict=True)], limit
        )
        unknown = {
            i: seq for i, seq in enumerate(seqs) if seq and (seeded[i] or seq._log.state is None)
        }
        if unknown:
            spans = client.step(unknown.values(), max_span=limit, skip_slow=True).forced()
            for (i, seq), span in zip(unknown.items(), spans, strict=True):
                # The daemon's guess begins with the span.
                drafts[i] = max(span, [] if seeded[i] else seq._log.propose(limit), key=len)
                seq._log.proposal = len(seq._log.tokens), drafts[i]
    # A pass adds one token to its draft. The grammar must not see tokens past the request's limit.
    rooms = [
        request.sampling_params.max_new_tokens - len(request.output_ids) for request in requests
    ]
    drafts = ranks.broadcast_drafts(drafts, limit)
    return {
        index: draft[: max(0, rooms[index] - 1)]
        for index, draft in zip(indexes, drafts, strict=True)
    }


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

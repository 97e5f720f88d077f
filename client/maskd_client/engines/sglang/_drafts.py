"""The grammar's drafts, verified by SGLang's n-gram worker."""

from __future__ import annotations

from typing import Any

from sglang.srt.speculative import ngram_worker

from maskd_client.engines.sglang._grammar import Constraint
from maskd_client.engines.sglang._trees import NoCorpus, graft


def drafting(worker: Any, has_corpus: bool) -> Any:
    """The worker's class, with each request's draft as the first branch of its tree."""

    class Worker(worker):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # The worker would compile its corpus from C++, and reserve its memory.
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
            for row, tree in enumerate(trees):
                if row in drafts:
                    # No mask is needed after a stop token. With one branch, some attention
                    # kernels do not read the matrix.
                    stop = min(_constraint(batch.reqs[row]).shared.stop_tokens)
                    graft(drafts[row], *tree, stop, may_branch=self.topk > 1)
            return tokens, ancestors

    return Worker


def propose(requests: list[Any], limit: int) -> dict[int, list[int]]:
    """By row, for the requests whose grammar is in force. Every rank gets the same.

    With this worker, SGLang gives a grammar the tokens of one pass before it begins the next.
    """
    rows = [row for row, request in enumerate(requests) if _is_in_force(request)]
    if not rows or not limit:
        return {}
    constraints = [_constraint(requests[row]) for row in rows]
    ranks, client = constraints[0].shared.ranks, constraints[0].shared.service.client
    drafts: list[list[int]] = [[] for _ in rows]
    if ranks.is_first and client is not None:
        seqs = [constraint.fitted() for constraint in constraints]
        drafts = client.propose(seqs, limit)
        unknown = {i: seq for i, seq in enumerate(seqs) if seq and seq._log.state is None}
        if unknown:
            spans = client.step(unknown.values(), max_span=limit).forced()
            for (i, seq), span in zip(unknown.items(), spans, strict=True):
                drafts[i], seq._log.proposal = span, (len(seq._log.tokens), span)
    # A pass adds one token to its draft. The grammar must not see tokens past the request's limit.
    rooms = [
        request.sampling_params.max_new_tokens - len(request.output_ids) for request in requests
    ]
    drafts = ranks.from_first(drafts, limit)
    return {row: draft[: max(0, rooms[row] - 1)] for row, draft in zip(rows, drafts, strict=True)}


def _constraint(request: Any) -> Any:
    """A reasoning parser wraps it."""
    return getattr(request.grammar, "grammar", request.grammar)


def _is_in_force(request: Any) -> bool:
    constraint = _constraint(request)
    if not isinstance(constraint, Constraint):
        return False
    return constraint is request.grammar or bool(request.grammar._grammar_active())

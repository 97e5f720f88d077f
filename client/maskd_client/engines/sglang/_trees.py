"""Draft trees as SGLang's n-gram worker holds them: tokens, and a matrix of ancestors."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def graft(
    draft: list[int],
    tokens: NDArray[np.int64],
    ancestors: NDArray[np.int64],
    padding: int,
    may_branch: bool,
) -> None:
    """Makes `draft` the tree's first branch, in place. Its old nodes stay while there is room.

    Node 0 is the request's last token, and every node follows its parent.
    """
    width = len(tokens)
    # Keyed by parent and token, so that no node has the same child token twice.
    nodes = {(parent, token): parent + 1 for parent, token in enumerate(draft)}
    moved = {0: 0}
    for old, token in enumerate(tokens[1:].tolist(), 1):
        parent = moved.get(int(ancestors[old, :old].nonzero()[0][-1]))
        # SGLang pads with token 0.
        if parent is None or token == 0:
            continue
        if len(nodes) + 1 < width and (may_branch or parent == len(nodes)):
            nodes.setdefault((parent, token), len(nodes) + 1)
        if (parent, token) in nodes:
            moved[old] = nodes[parent, token]
    edges = [*nodes, *((parent, padding) for parent in range(len(nodes), width - 1))]
    for node, (parent, token) in enumerate(edges, 1):
        tokens[node], ancestors[node] = token, ancestors[parent]
        ancestors[node, node] = 1


def full_mask(ancestors: Any, lengths: Any, width: int) -> Any:
    """The attention mask: for each request and node, ones for its context and then its ancestors.

    `ancestors` is a flat tensor on the device, and `lengths` one on the host.
    """
    import torch

    row_ends = torch.repeat_interleave(lengths.long() + width, width).cumsum(0)
    columns = (row_ends[:, None] + torch.arange(-width, 0)).flatten()
    mask = torch.ones(int(row_ends[-1]), dtype=torch.bool, device=ancestors.device)
    return mask.index_copy_(0, columns.to(mask.device, non_blocking=True), ancestors)


class NoCorpus:
    """Takes the place of SGLang's n-grams. Each tree is a chain of padding."""

    def __init__(self, draft_token_num: int, **_: object) -> None:
        self._width = draft_token_num

    def batch_get(
        self, req_ids: list[str], batch_tokens: list[list[int]], total_lens: list[int]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        tokens = np.zeros((len(req_ids), self._width), np.int64)
        tokens[:, 0] = [recent[-1] for recent in batch_tokens]
        return tokens.ravel(), np.tile(np.tri(self._width, dtype=np.int64).ravel(), len(req_ids))

    def list_external_corpora(self) -> dict[str, int]:
        return {}

    def _refuse(self, *_: object) -> None:
        raise ValueError("a corpus needs --speculative-algorithm NGRAM")

    def _ignore(self, *_: object) -> None:
        pass

    load_external_corpus_named = remove_external_corpus = _refuse
    batch_put = synchronize = reset = erase_match_state = _ignore

"""The tensor-parallel ranks of one batch. Each has its own client, so they must synchronize."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers import dp_attention
from sglang.srt.runtime_context import get_parallel

from maskd_client._wire.layout import INVALID_TOKEN


class Ranks:
    def __init__(self) -> None:
        groups, parallel = [dp_attention.get_dp_tp_group()], get_parallel()
        # With attention DP, the first group leaves out the context-parallel ranks.
        if parallel.attn_dp_enabled and parallel.attn_cp_size > 1:
            groups.append(parallel.attn_cp_group)
        self._groups: list[Any] = [group for group in groups if group.world_size > 1]
        self.are_several = bool(self._groups)
        self.is_first = all(group.is_first_rank for group in self._groups)

    def union(self, logits_rows: list[int], row_count: int) -> list[int]:
        """The logits rows that any rank passed. Every rank must call it."""
        flags = torch.zeros(row_count, dtype=torch.uint8, device="cpu")
        flags[logits_rows] = 1
        for group in self._groups:
            torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX, group.cpu_group)
        return flags.nonzero()[:, 0].tolist()

    def broadcast_drafts(self, drafts: list[list[int]], limit: int) -> list[list[int]]:
        """The first rank's drafts."""
        if not self.are_several:
            return drafts
        padded = [draft + [INVALID_TOKEN] * (limit - len(draft)) for draft in drafts]
        table = torch.tensor(padded, dtype=torch.int32, device="cpu")
        for group in self._groups:
            torch.distributed.broadcast(table, group.first_rank, group.cpu_group)
        return [[token for token in draft if token >= 0] for draft in table.tolist()]

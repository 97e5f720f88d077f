"""The ranks that run one batch. Each has its own client, so they must be made to agree."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers import dp_attention
from sglang.srt.runtime_context import get_parallel


class Ranks:
    def __init__(self) -> None:
        groups, parallel = [dp_attention.get_dp_tp_group()], get_parallel()
        # With attention DP, the first group leaves out the context-parallel ranks.
        if parallel.attn_dp_enabled and parallel.attn_cp_size > 1:
            groups.append(parallel.attn_cp_group)
        self._groups: list[Any] = [group for group in groups if group.world_size > 1]
        self.are_several = bool(self._groups)
        self.is_first = all(group.is_first_rank for group in self._groups)

    def on_any(self, rows: list[int], height: int) -> list[int]:
        """The rows that any rank gave."""
        flags = torch.zeros(height, dtype=torch.uint8, device="cpu")
        flags[rows] = 1
        for group in self._groups:
            torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX, group.cpu_group)
        return flags.nonzero()[:, 0].tolist()

    def from_first(self, drafts: list[list[int]], limit: int) -> list[list[int]]:
        """The first rank's drafts."""
        if not self.are_several:
            return drafts
        padded = [draft + [-1] * (limit - len(draft)) for draft in drafts]
        table = torch.tensor(padded, dtype=torch.int32, device="cpu")
        for group in self._groups:
            torch.distributed.broadcast(table, group.first_rank, group.cpu_group)
        return [[token for token in row if token >= 0] for row in table.tolist()]

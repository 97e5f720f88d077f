"""The draft table on a device, and improving a batch's drafts with it. Nothing here waits."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from maskd_client._drafts import kernel as draft_kernel
from maskd_client._drafts import layout
from maskd_client._masks.device import gpu
from maskd_client._wire.layout import INVALID_TOKEN

# The chance from which the grammar's token replaces an offer that the mask allows.
# A draft model is right far more often than a look-up is.
_SURE_BESIDE_LOOK_UP = 50
_SURE_BESIDE_MODEL = 90

# Takes each slot's length and which rows to draft for. Offers INVALID_TOKEN where it finds nothing.
LookUp = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Batch(NamedTuple):
    """The requests of a pass that has just sampled."""

    # By row: the request's slot, and how many tokens it has just got.
    slots: torch.Tensor
    sampled_counts: torch.Tensor
    # By slot: all of the request's tokens, and their number. What comes after them is overwritten.
    history: torch.Tensor
    lengths: torch.Tensor


class DeviceDrafts:
    def __init__(self, device: torch.device, max_requests: int, positions: int) -> None:
        self._device, self.positions = device, positions
        with torch.inference_mode(False):
            self._table = torch.zeros(layout.TABLE_WORDS, dtype=torch.int32, device=device)
            self._drafts = torch.zeros(max_requests, positions, dtype=torch.int64, device=device)
            self._ends = torch.zeros(max_requests, dtype=torch.int32, device=device)
            self._wants_more = torch.zeros_like(self._ends)

    def write(self, writes: layout.Writes) -> None:
        addresses, words = self._upload(np.stack(writes))
        self._table.index_copy_(0, addresses.long(), words)

    def beside_model(
        self, places: NDArray[np.int32], batch: Batch, offers: torch.Tensor
    ) -> torch.Tensor:
        """A model cannot be asked again, so its tokens after a replaced one stay."""
        return self._launch(self._upload(places), batch, offers, True, True, True)

    def beside_look_up(
        self, places: NDArray[np.int32], batch: Batch, look_up: LookUp
    ) -> torch.Tensor:
        """Looks up once more where the grammar has taken a draft elsewhere."""
        on_device, offers = self._upload(places), look_up(batch.lengths, batch.sampled_counts)
        self._launch(on_device, batch, offers, True, False, False)
        offers = look_up(self._ends, self._wants_more[: len(places)])
        return self._launch(on_device, batch, offers, False, True, False)

    def _launch(
        self,
        places: torch.Tensor,
        batch: Batch,
        offers: torch.Tensor,
        is_first: bool,
        is_last: bool,
        is_model: bool,
    ) -> torch.Tensor:
        offers = offers.contiguous()
        with gpu.selected(self._device):
            draft_kernel.improve[(len(places),)](
                self._table,
                places,
                places.stride(0),
                batch.slots,
                batch.history,
                batch.history.stride(0),
                batch.lengths,
                batch.sampled_counts,
                offers,
                offers.stride(0),
                self._drafts,
                self._drafts.stride(0),
                self._ends,
                self._wants_more,
                offers.shape[1],
                batch.history.shape[1],
                _SURE_BESIDE_MODEL if is_model else _SURE_BESIDE_LOOK_UP,
                int(is_first),
                int(is_last),
                int(is_model),
                INVALID_TOKEN,
                num_warps=1,
            )
        return self._drafts[: len(places), : offers.shape[1]]

    def _upload(self, words: NDArray[np.int32]) -> torch.Tensor:
        # torch keeps pinned memory from being reused until the copy out of it has ended.
        pinned = self._device.type == "cuda"
        staged = torch.empty(words.shape, dtype=torch.int32, pin_memory=pinned)
        staged.numpy()[:] = words
        return staged.to(self._device, non_blocking=pinned)

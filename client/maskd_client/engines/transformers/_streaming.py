"""Feeding a transformers streamer from outputs that grow at different speeds."""

from collections import deque
from typing import Any

import torch


class ColumnStreamer:
    """Hands over one token of each output at a time, as `model.generate` does."""

    def __init__(self, streamer: Any, prompts: torch.Tensor, pad: int) -> None:
        self._streamer, self._pad = streamer, pad
        self._waiting: list[deque[int]] = [deque() for _ in prompts]
        streamer.put(prompts.cpu())

    def add(self, index: int, tokens: list[int]) -> None:
        self._waiting[index].extend(tokens)

    def flush(self, ended: list[bool]) -> None:
        outputs = list(zip(self._waiting, ended, strict=True))
        while any(self._waiting) and all(waiting or done for waiting, done in outputs):
            column = [waiting.popleft() if waiting else self._pad for waiting in self._waiting]
            self._streamer.put(torch.tensor(column))

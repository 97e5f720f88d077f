"""What drafts on the modelled worker: one of two drafters of the engine's, and maskd's own code."""

import random
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.serving import kernels
from maskd_client._drafts import kernel as draft_kernel
from maskd_client.engines.vllm._drafter import Drafter

# The engine's `lookup`: its tokens a pass, and its shortest and longest match.
LOOK_UP_TOKENS, _MATCH_TOKENS = 4, (2, 4)
MODEL_TOKENS, _MODEL_IS_RIGHT = 3, 0.8
# Seconds on the device: each look-up, each token of the model, and each launch of maskd's kernel.
_LOOK_UP, _MODEL_TOKEN, _KERNEL = 0.08e-3, 0.3e-3, 0.05e-3
_WRONG_TOKEN = 100

kernel = kernels.Compiled(draft_kernel.improve)


def model_offers(prompt: list[int], output: list[int]) -> NDArray[np.int64]:
    """The model's draft after each number of output tokens. Its errors are independent."""
    draw, padded = random.Random(len(prompt)).random, output + [_WRONG_TOKEN] * MODEL_TOKENS
    drafts = (padded[at : at + MODEL_TOKENS] for at in range(len(output) + 1))
    return np.array([[t if draw() < _MODEL_IS_RIGHT else _WRONG_TOKEN for t in d] for d in drafts])


class Drafting:
    """Stands in for the model runner's request states and its speculator."""

    def __init__(self, config: Any, kind: str, has_maskd: bool) -> None:
        speculation, requests = config.speculative_config, config.scheduler_config.max_num_seqs
        self._is_model, self._seconds = kind == "model", 0.0
        own = speculation.prompt_lookup_min, speculation.prompt_lookup_max
        self._match = own if kind == "none" else _MATCH_TOKENS
        self.history = np.zeros((requests, config.model_config.max_model_len), np.int32)
        self.lengths = np.zeros(requests, np.int32)
        self._drafts = np.zeros((requests, speculation.num_speculative_tokens), np.int64)
        self._model_offers: list[NDArray[np.int64]] = []
        self.req_states = SimpleNamespace(
            device=torch.device("cpu"),
            max_num_reqs=requests,
            num_speculative_steps=speculation.num_speculative_tokens,
            all_token_ids=SimpleNamespace(gpu=torch.from_numpy(self.history)),
            total_len=SimpleNamespace(gpu=torch.from_numpy(self.lengths)),
            last_sampled_tokens=torch.full((requests,), _WRONG_TOKEN),
        )
        self._maskd = Drafter(config, self, self.req_states) if has_maskd else None
        if self._maskd is not None:
            self._maskd.looks_up = not self._is_model

    def draft(
        self,
        slots: dict[str, int],
        sampled_counts: list[int],
        positions: int,
        masks: Any,
        offers: list[NDArray[np.int64]],
    ) -> tuple[list[list[int]], float]:
        """The drafts, and the device's time for them. `offers` are the model drafter's."""
        briefing = masks and self._maskd and masks.grammar_bitmask.briefing
        if briefing and self._maskd:
            self._maskd.brief(briefing)
        indexes = np.fromiter(slots.values(), np.int32)
        batch = SimpleNamespace(req_ids=list(slots), num_reqs=len(slots), idx_mapping_np=indexes)
        batch.idx_mapping, counts = torch.from_numpy(indexes), np.array(sampled_counts, np.int32)
        self._seconds, self._model_offers, kernel.launches = 0.0, offers, 0
        rest = torch.from_numpy(counts), None, self.req_states.last_sampled_tokens
        drafts = self.propose(batch, *[None] * 4, *rest, num_speculative_tokens=positions)
        return drafts.numpy()[:, :positions].tolist(), self._seconds + _KERNEL * kernel.launches

    # The speculator's interface.

    def add_request(self, slot: int, request: Any) -> None:
        pass

    def propose(self, batch: Any, *args: Any, dummy_run: bool = False, **_: Any) -> torch.Tensor:
        drafts = self._drafts[: batch.num_reqs]
        if self._is_model:
            drafts[:] = self._model_offers
            self._seconds += _MODEL_TOKEN * MODEL_TOKENS
        elif not dummy_run:
            given = self.req_states.total_len.gpu.numpy(), args[4].numpy(), args[6].numpy()
            kernels.look_up(self.history, batch.idx_mapping_np, *given, *self._match, drafts)
            self._seconds += _LOOK_UP
        return torch.from_numpy(drafts)

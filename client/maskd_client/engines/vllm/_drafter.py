"""In a GPU worker: the engine's drafter, with the grammar's tokens put into its drafts."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton

from maskd_client._drafts import layout
from maskd_client._drafts.device import Batch, DeviceDrafts
from maskd_client._wire.layout import INVALID_TOKEN
from maskd_client.engines.vllm import _modes, _sampling

# The positions of `num_sampled` and `last_sampled` among the arguments after the batch.
_SAMPLED_COUNTS, _LAST_SAMPLED = 4, 6


class Drafter:
    """Takes the place of the speculator's `propose`."""

    def __init__(self, config: Any, speculator: Any, states: Any) -> None:
        """`states` is the model runner's `RequestState`."""
        self._speculator, self._states = speculator, states
        self._is_own = _modes.has_own_method(config)
        self.looks_up = config.speculative_config.method in _modes.LOOK_UPS
        if self.looks_up and triton.knobs.runtime.interpret:
            _mend_interpreter()
        self._briefing: layout.Briefing | None = None
        self._is_compiled = False
        self._is_seeded = np.zeros(states.max_num_reqs, bool)
        self._stock_propose, speculator.propose = speculator.propose, self._propose
        self._stock_add, speculator.add_request = speculator.add_request, self._add_request

    @functools.cached_property
    def on_device(self) -> DeviceDrafts:
        states = self._states
        return DeviceDrafts(states.device, states.max_num_reqs, states.num_speculative_steps)

    @functools.cached_property
    def _no_tokens(self) -> torch.Tensor:
        return torch.full_like(self._states.last_sampled_tokens, INVALID_TOKEN)

    def brief(self, briefing: layout.Briefing) -> None:
        """Call it before the pass that it is for drafts."""
        self._briefing = briefing
        if briefing.writes is not None:
            self.on_device.write(briefing.writes)

    def _add_request(self, slot: int, request: Any) -> None:
        self._stock_add(slot, request)
        params = request.sampling_params
        self._is_seeded[slot] = self._is_own and params is not None and _sampling.is_seeded(params)

    def _propose(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        briefing, self._briefing = self._briefing, None
        if kwargs.get("dummy_run"):
            return self._stock_propose(batch, *args, **kwargs)
        if kwargs.get("num_speculative_tokens") == 0:
            # A look-up would run even though nothing is wanted.
            return self._stock_propose(batch, *args, **kwargs | {"dummy_run": self._is_own})
        is_seeded = self._is_seeded[batch.idx_mapping_np]
        # vLLM's warm-up has no briefing, and is where the kernel should be compiled.
        if self._is_compiled and not (briefing and briefing.request_ids) and not is_seeded.any():
            return self._stock_propose(batch, *args, **kwargs)
        self._is_compiled, states = True, self._states
        places = np.zeros((batch.num_reqs, layout.place_words(states.num_speculative_steps)), "i4")
        if briefing is not None:
            rows = {request_id: row for row, request_id in enumerate(batch.req_ids)}
            places[[rows[request_id] for request_id in briefing.request_ids]] = briefing.places
        places[is_seeded, layout.DEAF] = 1
        history, lengths = states.all_token_ids.gpu, states.total_len.gpu
        sampled = Batch(batch.idx_mapping, args[_SAMPLED_COUNTS], history, lengths)
        if self.looks_up:
            look_up = functools.partial(self._look_up, batch, args, kwargs)
            return self.on_device.beside_look_up(places, sampled, look_up)
        offers = self._stock_propose(batch, *args, **kwargs)
        return self.on_device.beside_model(places, sampled, offers)

    def _look_up(
        self, batch: Any, args: Any, kwargs: Any, lengths: torch.Tensor, wanted: torch.Tensor
    ) -> Any:
        """vLLM's look-up offers the last sampled token where it finds nothing."""
        args = list(args)
        args[_SAMPLED_COUNTS], args[_LAST_SAMPLED] = wanted, self._no_tokens
        self._speculator.req_states = SimpleNamespace(
            all_token_ids=self._states.all_token_ids, total_len=SimpleNamespace(gpu=lengths)
        )
        try:
            return self._stock_propose(batch, *args, **kwargs)
        finally:
            self._speculator.req_states = self._states


@functools.cache
def _mend_interpreter() -> None:
    """Triton's interpreter broadcasts a comparison of scalars as integers, and so fails in vLLM's
    look-up. It is how a machine with no GPU runs vLLM's model runner."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock = InterpreterBuilder.create_splat

    def splat(self: Any, kind: Any, value: Any) -> Any:
        is_boolean = value.data.dtype == bool
        given = TensorHandle(value.data, triton.language.int1) if is_boolean else value
        return stock(self, kind, given)

    InterpreterBuilder.create_splat = splat

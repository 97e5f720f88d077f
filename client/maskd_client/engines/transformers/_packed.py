"""Running a batch through the model as one row of tokens, with no padding.

Spans give each output a different number of new tokens, and padding them all to the longest
costs most of what the spans save. Only attention has to tell the outputs apart.
"""

from __future__ import annotations

import copy
import itertools
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.cache_utils import DynamicLayer

# Their attention is plain and causal, and nothing else in them looks at another position.
FAMILIES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "granite",
    "granitemoehybrid",
    "olmo2",
    "smollm3",
)

_ATTENTION = "maskd_packed"
# Slots with at most this many new tokens attend in one padded call. The others get a call each,
# which costs less than padding on a CPU.
_FEW_ON_A_CPU, _FEW = 4, 24
# A prompt attends in blocks, so that its mask does not grow with the square of its length.
_BLOCK = 256


def can_pack(model: Any) -> bool:
    config = model.config
    return (
        config.model_type in FAMILIES
        and type(model).__module__.startswith("transformers.models.")
        and all(type(x) is DynamicLayer for x in transformers.DynamicCache(config=config).layers)
        # Under dynamic scaling, one output's length would change another's positions.
        and (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        not in ("dynamic", "longrope")
        # A replaced or compiled `forward` is bound to the original, and would bypass the twin.
        and not any("forward" in vars(m) or m._compiled_call_impl for m in model.modules())
        and len({parameter.device for parameter in model.parameters()}) == 1
    )


class PackedFeeder:
    """Holds keys and values in a slot per output. A slot is used again when its output ends."""

    may_pad = True

    def __init__(self, model: Any, slots: int) -> None:
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        config = copy.deepcopy(model.config)
        config._attn_implementation = _ATTENTION
        self._model = _twin(model, model.config, config)
        # What each slot has read.
        self._tokens: list[list[int]] = [[] for _ in range(slots)]
        # By layer: keys and values, as (2, slot, head, position, feature).
        self._layers: dict[int, torch.Tensor] = {}

    @torch.inference_mode()
    def start(self, slot: int, prompt: list[int]) -> list[int]:
        """Returns the part of the prompt that is left to read.

        A prefix that some slot holds already is not read again.
        """
        shared = [_shared(tokens, prompt[:-1]) for tokens in self._tokens]
        if (known := max(shared)) > shared[slot]:
            for layer in self._layers.values():
                layer[:, slot, :, :known] = layer[:, shared.index(known), :, :known]
        self._tokens[slot] = prompt[:known]
        return prompt[known:]

    def forget(self, counts: list[int]) -> None:
        for tokens, count in zip(self._tokens, counts, strict=False):
            del tokens[len(tokens) - count :]

    @torch.inference_mode()
    def feed(
        self, queues: list[list[int]], keep: list[int]
    ) -> tuple[list[torch.Tensor], list[int]]:
        """As `Feeder.feed`. It always takes all of each queue."""
        taken = [len(queue) for queue in queues]
        this = _Pass(self._layers, list(map(len, self._tokens)), taken, self._model.device)
        keep = list(map(min, keep, taken))
        ends = zip(itertools.accumulate(taken), keep, strict=True)
        output = self._model(
            input_ids=this.tensor([list(itertools.chain(*queues))]),
            position_ids=this.positions[None],
            logits_to_keep=this.tensor([n for end, count in ends for n in range(end - count, end)]),
            use_cache=False,
            maskd_pass=this,
        )
        for tokens, queue in zip(self._tokens, queues, strict=False):
            tokens += queue
        return list(output.logits[0].split(keep)), taken


class _Pass:
    """Where each token of one pass belongs, worked out once for all layers."""

    def __init__(
        self, layers: dict[int, torch.Tensor], read: list[int], new: list[int], device: Any
    ) -> None:
        self._layers, self._size, self._device = layers, len(read), device
        places = [(slot, n) for slot, count in enumerate(new) for n in range(count)]
        self._slots = self.tensor([slot for slot, _ in places])
        self.positions = self.tensor([read[slot] + n for slot, n in places])
        self._length = max(read[slot] + n for slot, n in places) + 1

        most = _FEW_ON_A_CPU if device.type == "cpu" else _FEW
        # By the first token of a block, or None for the slots that attend together.
        self._masks: dict[int | None, torch.Tensor] = {}
        self._blocks = [
            (slot, slice(start, stop := min(start + _BLOCK, end)), read[slot] + count - end + stop)
            for slot, (count, end) in enumerate(zip(new, itertools.accumulate(new), strict=True))
            if count > most
            for start in range(end - count, end, _BLOCK)
        ]
        few = [
            (i, slot, n, read[slot] + n) for i, (slot, n) in enumerate(places) if new[slot] <= most
        ]
        self._few = self.tensor(few).T if few else None
        if self._few is not None:
            # An unused place sees the first position, so that none attends to nothing.
            rows, width, length = (max(column) + 1 for column in list(zip(*few, strict=True))[1:])
            last = torch.zeros(rows, width, dtype=torch.long, device=device)
            last[self._few[1], self._few[2]] = self._few[3]
            self._last, self._longest = last[:, None], length

    def tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        """The tensors, and the result, are (token, head, feature)."""
        keys, values = held = self._with_room(layer, key)
        keys[self._slots, :, self.positions] = key
        values[self._slots, :, self.positions] = value
        result = query.new_empty(query.shape)

        if self._few is not None:
            tokens, slots, columns, _ = self._few
            rows, _, width = self._last.shape
            padded = query.new_zeros(rows, query.shape[1], width, query.shape[2])
            padded[slots, :, columns] = query[tokens]
            seen = held[:, :rows, :, : self._longest]
            padded = self._attended(None, padded, seen, self._last, scale)
            result[tokens] = padded[slots, :, columns]
        for slot, span, length in self._blocks:
            own, last = query[span].transpose(0, 1)[None], self.positions[None, None, span]
            seen = held[:, slot, None, :, :length]
            result[span] = self._attended(span.start, own, seen, last, scale)[0].transpose(0, 1)
        return result

    def _attended(
        self, block: int | None, queries: Any, seen: Any, last: Any, scale: float | None
    ) -> Any:
        """`queries` is (row, head, token, feature), and each sees up to its `last` position."""
        _, rows, heads, length, features = seen.shape
        if (mask := self._masks.get(block)) is None:
            hidden = torch.arange(length, device=self._device) > last[..., None]
            mask = queries.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            mask = mask.repeat(1, 1, queries.shape[1] // heads, 1)
            # The masks of whole prompts would take too much memory to keep.
            if queries.shape[2] <= _FEW:
                self._masks[block] = mask
        # Heads that share their keys attend as more positions of one head, with no copy.
        folded = queries.reshape(rows, heads, -1, features)
        result = scaled_dot_product_attention(folded, seen[0], seen[1], mask, scale=scale)
        return result.reshape(queries.shape)

    def _with_room(self, layer: int, key: torch.Tensor) -> torch.Tensor:
        held = self._layers.get(layer)
        if held is None or held.shape[3] < self._length:
            _, heads, features = key.shape
            room = self._length + max(64, self._length // 8)
            self._layers[layer] = key.new_zeros(2, self._size, heads, room, features)
            if held is not None:
                self._layers[layer][:, :, :, : held.shape[3]] = held
        return self._layers[layer]


def _shared(a: list[int], b: list[int]) -> int:
    differences = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def _attention(
    module: Any, query: Any, key: Any, value: Any, _: Any, *, maskd_pass: _Pass, **options: Any
) -> tuple[torch.Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    result = maskd_pass.attend(module.layer_idx, query, key, value, options.get("scaling"))
    return result[None], None


def _twin(module: Any, old: Any, new: Any) -> Any:
    """A shallow copy of the model that shares its weights and hooks.

    The original is not changed, because another thread may be using it.
    """
    twin = copy.copy(module)
    twin._modules = {
        name: None if child is None else _twin(child, old, new)
        for name, child in module._modules.items()
    }
    if vars(module).get("config") is old:
        twin.config = new
    return twin

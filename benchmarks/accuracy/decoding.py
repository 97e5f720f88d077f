"""Running the model for several sides at once. They share its work for as long as they agree."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.accuracy.sides import Output
from maskd_client.engines.transformers._packed import PackedFeeder

_SLOTS = 40


@dataclass(frozen=True)
class Branch:
    """Outputs for one prompt that have the same tokens so far."""

    prompt: list[int]
    max_tokens: int
    outputs: list[Output]


def decode(model: Any, branches: Iterable[Branch], stop_tokens: Collection[int]) -> None:
    """Extends every output to its end."""
    feeder, new = PackedFeeder(model, _SLOTS), iter(branches)
    running: dict[int, Branch] = {}
    parted: deque[Branch] = deque()
    queues: list[list[int]] = [[] for _ in range(_SLOTS)]
    while True:
        # One new prompt a pass, so that each can reuse the prefix of the one before.
        for slot in (slot for slot in range(_SLOTS) if slot not in running):
            is_last = not parted
            if branch := parted.popleft() if parted else next(new, None):
                running[slot] = branch
                queues[slot] = feeder.start(slot, branch.prompt + branch.outputs[0].tokens)
            if is_last:
                break
        if not running:
            return
        logits, _ = feeder.feed(queues, [1] * _SLOTS)
        for slot, branch in list(running.items()):
            if going_on := list(_advance(branch, logits[slot][0].cpu(), stop_tokens)):
                running[slot], *others = going_on
                queues[slot] = running[slot].outputs[0].tokens[-1:]
                parted += others
            else:
                del running[slot]
                queues[slot] = []


def _advance(branch: Branch, logits: Any, stop_tokens: Collection[int]) -> Iterator[Branch]:
    by_token = defaultdict(list)
    for output in branch.outputs:
        output.extend(logits)
        if output.tokens[-1] in stop_tokens or len(output.tokens) == branch.max_tokens:
            output.close()
        else:
            by_token[output.tokens[-1]].append(output)
    return (replace(branch, outputs=outputs) for outputs in by_token.values())

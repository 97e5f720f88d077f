"""A plan replaces SGLang's vocabulary mask tensor.

SGLang fills its mask one logits row at a time, also through its reasoning wrapper. Here a fill only
records what the logits row needs, and one step then fetches every mask.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Protocol

import numpy as np
import torch

import maskd_client as mc
from maskd_client._masks.mask import Mask, all_tokens, stop_only
from maskd_client._wire.layout import ROOT
from maskd_client.engines._serving import masks as engine_masks
from maskd_client.engines._serving.first_choices import Chooser, Position, Watcher
from maskd_client.engines._serving.senders import Sender
from maskd_client.engines._serving.service import Service
from maskd_client.engines.sglang._ranks import Ranks
from maskd_client.engines.sglang._slow import OwnStep, SlowRequests

Path = tuple[int, ...]

# True while a draft tree is walked, when accepted tokens are only speculative. A global is safe,
# since SGLang schedules on one thread.
walking = False
_chooser, _watcher = Chooser(), Watcher()


class Constraint(Protocol):
    seq: mc.Sequence | None
    failure: mc.MaskdError | None
    when_failed: Mask
    request: Any
    own_step: OwnStep | None
    sender: Sender

    @property
    def error(self) -> mc.MaskdError | None: ...


class Plan:
    def __init__(self, service: Service, ranks: Ranks, slow: SlowRequests, row_count: int) -> None:
        self._service, self._ranks, self._slow = service, ranks, slow
        self.endings = slow.endings
        self._masks = [all_tokens(service.width)] * row_count
        self._wanted: dict[int, tuple[Constraint, Path]] = {}
        self._filters: dict[int, list[tuple[tuple[int, ...], bool]]] = defaultdict(list)
        self._positions: dict[int, int] = {}
        self._step: mc.Step | None = None
        # By batch index: the constraint, its draft, and its first position.
        self._sent: list[tuple[Constraint, mc.Draft, int]] = []
        # The batch indexes of the requests that are back with the mask that they left for.
        self._returned: list[int] = []

    def want(self, logits_row: int, constraint: Constraint, path: Path) -> None:
        self.set(logits_row, constraint.when_failed)
        self._wanted[logits_row] = constraint, path

    def set(self, logits_row: int, mask: Mask) -> None:
        self._masks[logits_row] = mask
        self._wanted.pop(logits_row, None)
        self._filters.pop(logits_row, None)

    def filter(self, logits_row: int, tokens: tuple[int, ...], allowed: bool, reset: bool) -> None:
        if reset:
            width = self._service.width
            self.set(logits_row, stop_only(frozenset(), width) if allowed else all_tokens(width))
        self._filters[logits_row].append((tokens, allowed))

    def __getitem__(self, item: tuple[int, int]) -> int:
        """One int32 of a mask. SGLang's reasoning wrapper reads it when its budget runs out."""
        logits_row, word = item
        single = Plan(self._service, self._ranks, SlowRequests(), 1)
        single.set(0, self._masks[logits_row])
        if logits_row in self._wanted:
            single.want(0, *self._wanted[logits_row])
        return int(np.frombuffer(single.to()._resolve()[0].bits, np.int32)[word])

    def to(self, *_: Any, **__: Any) -> Plan:
        """Sends the step. SGLang calls this to move its mask tensor to the device."""
        trees: dict[Constraint, dict[Path, int]] = {}
        for constraint, path in self._wanted.values():
            if constraint.seq is not None and constraint.failure is None:
                nodes = trees.setdefault(constraint, {(): ROOT})
                for length in range(1, len(path) + 1):
                    nodes.setdefault(path[:length], len(nodes) - 1)
        client, first, drafts, start = self._service.client, {}, [], 0
        for constraint, nodes in trees.items():
            paths = list(nodes)[1:]
            drafts.append(mc.Draft([p[-1] for p in paths], [nodes[p[:-1]] for p in paths]))
            first[constraint], start = start, start + len(nodes)
        self._positions = {
            logits_row: first[constraint] + 1 + trees[constraint][path]
            for logits_row, (constraint, path) in self._wanted.items()
            if constraint in trees
        }
        if client is not None and trees:
            seqs = [constraint.seq for constraint in trees]
            for index, constraint in enumerate(trees):
                own = constraint.own_step
                if own is not None and own.is_for(seqs[index]) and not drafts[index].tokens:
                    seqs[index] = None
                    self._returned.append(index)
            self._sent = list(zip(trees, drafts, first.values(), strict=True))
            given = drafts if start > len(trees) else None
            self._step = client.step(seqs, drafts=given, skip_slow=self._slow.can_leave)
        return self

    def apply(self, logits: torch.Tensor) -> None:
        masks = self._resolve()
        if _watcher.is_due() and _chooser.is_due() and (watched := self._watched()):
            with _watcher.watch(logits, watched):
                self._mask(logits, masks)
        else:
            self._mask(logits, masks)

    def _watched(self) -> list[Position]:
        """Each position of a few requests. A node of a draft tree comes after its parent."""
        live = [constraint for constraint, _, _ in self._sent if constraint.failure is None]
        chosen = _chooser.among(live if self._ranks.is_first else [])
        positions, indexes = list[Position](), dict[tuple[Constraint, Path], int]()
        for logits_row, (constraint, path) in self._wanted.items():
            if constraint in chosen:
                parent = indexes.get((constraint, path[:-1]), ROOT) if path else ROOT
                indexes[constraint, path] = len(positions)
                positions.append(Position(constraint.sender.schema, logits_row, parent, *path[-1:]))
        return positions

    def _mask(self, logits: torch.Tensor, masks: list[Mask]) -> None:
        width = self._service.width
        if self._step is None or logits.is_cpu:
            engine_masks.apply(logits, range(len(masks)), masks, width)
            return
        # The client's own table, which the daemon may be writing to by CUDA IPC.
        self._step._apply_on_device(
            engine_masks.trim_to_vocab(logits, width), range(len(masks)), masks, 0
        )

    def _resolve(self) -> list[Mask]:
        masks = self._masks.copy()
        fetched = self._fetch(self._step) if self._step else []
        self._share_failures()
        for logits_row, position in self._positions.items():
            if self._wanted[logits_row][0].failure is None:
                masks[logits_row] = fetched[position]
        for logits_row, filters in self._filters.items():
            for tokens, allowed in filters:
                masks[logits_row] = engine_masks.edited(masks[logits_row], tokens, allowed)
        return masks

    def _fetch(self, step: mc.Step) -> list[Mask]:
        """The mask of each position. Those of a request that sits out allow only stop tokens."""
        masks, client = step._position_masks().copy(), self._service.client
        skipped = {index: self._sent[index][0].own_step for index in step.skipped()}
        for index in skipped:
            constraint, draft, _ = self._sent[index]
            assert client is not None
            assert constraint.seq is not None
            constraint.own_step = OwnStep.start(client, constraint.seq, draft)
        for index in [*self._returned, *skipped]:
            constraint, draft, first = self._sent[index]
            own, count = constraint.own_step, 1 + len(list(draft.tokens))
            assert own is not None
            if index in self._returned or not self._slow.sits_out(
                constraint.request(), own, skipped[index]
            ):
                masks[first : first + count] = own.step._position_masks()[:count]
        return masks

    def _share_failures(self) -> None:
        """Tensor-parallel ranks share their failures, or their batches would diverge and hang."""
        if not self._ranks.are_several:
            return
        # By logits row, since the number of those is all that the ranks are sure to agree on.
        failed = [logits_row for logits_row, (wanting, _) in self._wanted.items() if wanting.error]
        for logits_row in self._wanted.keys() & self._ranks.union(failed, len(self._masks)):
            constraint = self._wanted[logits_row][0]
            constraint.failure = constraint.error or mc.DaemonError(
                "the request failed on another rank"
            )


class Planning:
    """What SGLang calls on whichever grammar object or backend is at hand."""

    @staticmethod
    def move_vocab_mask(vocab_mask: Plan, device: Any) -> Plan:
        return vocab_mask.to(device)

    @staticmethod
    def apply_vocab_mask(logits: torch.Tensor, vocab_mask: Plan) -> None:
        vocab_mask.apply(logits)


def plan_trees(
    grammars: list[Any],
    retrieve_next_token_cpu: torch.Tensor,
    retrieve_next_sibling_cpu: torch.Tensor,
    draft_tokens_cpu: torch.Tensor,
    vocab_size: int,
) -> tuple[Plan | None, Any]:
    """Replaces SGLang's walk of the draft trees, which needs each node's mask before the next."""
    global walking
    first = next((grammar for grammar in grammars if grammar is not None), None)
    if first is None:
        return None, None
    children, siblings = retrieve_next_token_cpu, retrieve_next_sibling_cpu
    tokens = draft_tokens_cpu
    plan = first.allocate_vocab_mask(vocab_size, tokens.numel(), "cpu")
    trees = zip(grammars, children.tolist(), siblings.tolist(), tokens.tolist(), strict=True)
    walking = True
    try:
        for index, (grammar, *tree) in enumerate(trees):
            if grammar is not None:
                _walk(plan, index * tokens.shape[-1], grammar, tree, 0)
    finally:
        walking = False
    return plan, first


def _walk(
    plan: Plan, first_logits_row: int, grammar: Any, tree: list[list[int]], node: int
) -> None:
    if grammar.is_terminated():
        return
    children, siblings, tokens = tree
    grammar.fill_vocab_mask(plan, first_logits_row + node)
    child = children[node]
    while child != -1:
        try:
            grammar.accept_token(tokens[child])
        except ValueError:
            pass
        else:
            _walk(plan, first_logits_row, grammar, tree, child)
            grammar.rollback(1)
        child = siblings[child]

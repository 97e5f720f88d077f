"""Sampling from the model's distribution conditioned on a grammar, which masking distorts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from maskd_client._api.client import Client
from maskd_client._api.reasoning import Reasoning
from maskd_client._api.sequence import Sequence
from maskd_client._api.specs import Grammar
from maskd_client._errors import TooManyRestarts, UsageError, ValidationFailed
from maskd_client._masks.mask import Mask, as_matrix, check_width
from maskd_client._masks.pressure import log_probabilities, log_sum

NextLogits = Callable[[list[int]], Any]

_GIVE_UP = -1


class _Node:
    """A prefix that an attempt has reached."""

    __slots__ = ("bound", "children", "forced", "is_new")

    def __init__(self, is_new: bool = True) -> None:
        self.is_new = is_new
        # The log of an upper bound on the probability that this prefix leads to a valid output.
        self.bound = 0.0
        self.children: dict[int, _Node] = {}
        # If only one token is allowed, the model need not be asked again.
        self.forced: _Choice | None = None


class _Choice(NamedTuple):
    # _GIVE_UP if the attempt ends here.
    token: int
    # The token's log-probability, and the log of the bound summed over all other allowed tokens.
    # Keeping the two apart avoids subtracting nearly equal numbers.
    score: float
    others: float


class AlignedSampler:
    """Draws many outputs for one prompt and model, and learns from each.

    With "cars" every draw is exact, and may take restarts. With "asap" the first draw is
    as under plain masks, and later ones approach the exact distribution. Past `max_nodes`
    prefixes it stops learning; "cars" stays exact. The other options are those of `Client.open`.
    """

    def __init__(
        self,
        client: Client,
        grammar: Grammar,
        method: Literal["cars", "asap"] = "cars",
        *,
        temperature: float = 1.0,
        seed: int | None = None,
        max_nodes: int = 100_000,
        max_restarts: int = 1000,
        stop_tokens: Iterable[int] | None = None,
        max_tokens: int | None = None,
        reasoning: Reasoning | None = None,
    ) -> None:
        if method not in ("cars", "asap"):
            raise UsageError(f"method is {method!r}, not 'cars' or 'asap'")
        if not 0 < temperature < math.inf:
            raise UsageError(f"temperature must be positive and finite, not {temperature}")
        if max_nodes < 1 or max_restarts < 0:
            raise UsageError("max_nodes must be positive, and max_restarts not negative")
        self._client, self._is_exact, self._temperature = client, method == "cars", temperature
        stops = None if stop_tokens is None else list(stop_tokens)
        self._open = partial(client.open, grammar, stops, max_tokens, reasoning=reasoning)
        self._random = np.random.default_rng(seed)
        self._root, self._nodes_left, self._max_restarts = _Node(False), max_nodes - 1, max_restarts
        self.restarts = 0

    def draw(self, next_logits: NextLogits) -> list[int]:
        """A valid output, with its stop token. `restarts` counts the attempts that failed.

        `next_logits(tokens)` gives the model's logits after the prompt and these tokens. Raises
        TooManyRestarts; what was learned is kept, so another call is likelier to succeed.
        """
        for _ in range(self._max_restarts + 1):
            with self._open() as seq:
                if self._attempt(seq, next_logits):
                    return seq.tokens
            self.restarts += 1
        raise TooManyRestarts(
            f"no valid output in {self._max_restarts} restarts: the model gives the grammar "
            "little probability; describe the format in the prompt, or use 'asap'"
        )

    def _attempt(self, seq: Sequence, next_logits: NextLogits) -> bool:
        path: list[tuple[_Node, _Choice]] = []
        node: _Node | None = self._root
        while not seq.finished:
            [mask] = self._client.step([seq])._position_masks()
            if seq.error is not None:
                raise seq.error
            ask = partial(next_logits, seq.tokens)
            choice = self._choose(node or _Node(), mask, ask)
            if node is not None:
                path.append((node, choice))
            if choice.token == _GIVE_UP:
                break
            seq.accept([choice.token])
            if seq.error is not None and not isinstance(seq.error, ValidationFailed):
                raise seq.error
            if node is not None and (seq.error or not seq.finished):
                node = self._child(node, choice.token)
        if seq.error is not None and node is not None:
            node.bound = -math.inf
        for node, (token, score, others) in reversed(path):
            child = node.children.get(token)
            node.bound = np.logaddexp(others, score + (child.bound if child else 0))
            node.is_new = False
        return seq.finished and seq.error is None

    def _child(self, node: _Node, token: int) -> _Node | None:
        if token not in node.children and self._nodes_left:
            node.children[token], self._nodes_left = _Node(), self._nodes_left - 1
        return node.children.get(token)

    def _choose(self, node: _Node, mask: Mask, ask: Callable[[], Any]) -> _Choice:
        """To be exact, "cars" samples a new prefix unmasked, and gives up on a disallowed token."""
        if node.forced is not None and not node.is_new and node.bound > -math.inf:
            return node.forced
        logits = as_matrix(ask())
        check_width(logits.shape[1], mask.width, None)
        scores = log_probabilities(logits[-1], self._temperature)
        allowed = mask.unpack()
        if np.count_nonzero(allowed) == 1:
            node.forced = _Choice(int(allowed.argmax()), scores[allowed.argmax()], -math.inf)
        weights = np.where(allowed, scores, -np.inf)
        for token, child in node.children.items():
            weights[token] += child.bound
        drawn = scores if self._is_exact and node.is_new else weights
        if (total := log_sum(drawn)) > -math.inf:
            token = int(self._random.choice(len(drawn), p=np.exp(drawn - total)))
            if weights[token] > -math.inf:
                weights[token] = -np.inf
                return _Choice(token, scores[token], log_sum(weights))
        return _Choice(_GIVE_UP, -math.inf, log_sum(weights))

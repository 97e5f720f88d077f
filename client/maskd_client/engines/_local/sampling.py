"""Running an AlignedSampler on an engine that keeps a cache of the last prefix."""

from collections.abc import Callable, Iterator
from typing import Any

from maskd_client import AlignedSampler, Client, Grammar, Spec, UsageError
from maskd_client._cache.visited import common_prefix
from maskd_client.engines._local.result import Result, complete

# Takes how many cached tokens to keep and the tokens to read next, and returns the logits.
Forward = Callable[[int, list[int]], Any]


def draws(
    client: Client,
    forward: Forward,
    prompt: list[int],
    spec: Spec | Grammar,
    options: dict[str, Any],
) -> Iterator[Result]:
    if not prompt:
        raise UsageError("a prompt needs at least one token")
    steerable = options.get("max_tokens") is not None
    grammar = spec if isinstance(spec, Grammar) else client.compile(spec, steerable=steerable)
    sampler = AlignedSampler(client, grammar, **options)
    cached: list[int] = []
    passes = 0

    def next_logits(tokens: list[int]) -> Any:
        nonlocal cached, passes
        wanted = prompt + tokens
        kept = common_prefix(cached, wanted[:-1])
        cached, passes = wanted, passes + 1
        return forward(kept, wanted[kept:])

    def draw() -> Result:
        before, tokens = passes, sampler.draw(next_logits)
        result = Result(tokens=tokens, forward_passes=passes - before, finish_reason="stop")
        return complete(result, client, tokens[-1:], options.get("reasoning"))

    return iter(draw, None)

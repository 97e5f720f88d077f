"""Grammar-aligned sampling with llama-cpp-python."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskd_client import Client, Grammar, Spec
from maskd_client.engines._local.prompts import Prompt
from maskd_client.engines._local.result import Result
from maskd_client.engines._local.sampling import draws
from maskd_client.engines.llama_cpp._generate import logits_at, room_after
from maskd_client.engines.llama_cpp._prompts import prompt_ids


def sample(
    client: Client, llm: Any, prompt: Prompt, grammar: Grammar | Spec, **options: Any
) -> Iterator[Result]:
    """Yields any number of outputs for one prompt.

    `options` are those of AlignedSampler. Do not use `llm` for anything else between outputs.
    """
    ids = prompt_ids(client, llm, prompt)
    room = room_after(llm, ids)

    def forward(kept: int, tokens: list[int]) -> NDArray[np.single]:
        # `eval` drops the cache past this count.
        llm.n_tokens = kept
        llm.eval(tokens)
        return logits_at(llm, -1)

    limit = min(room, options.get("max_tokens") or room)
    return draws(client, forward, ids, grammar, options | {"max_tokens": limit})

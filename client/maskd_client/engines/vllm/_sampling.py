"""Which of spans and drafts a request's sampling parameters leave it."""

from __future__ import annotations

from importlib.metadata import entry_points
from typing import Any

from vllm.sampling_params import SamplingType

from maskd_client.engines._serving.sampling import lowers_a_token


def has_custom_processors(config: Any) -> bool:
    """A logits processor may ban any token of any request."""
    return bool(
        config.model_config.logits_processors or entry_points(group="vllm.logits_processors")
    )


def can_ban(params: Any) -> bool:
    return bool(params.bad_words_token_ids or params.allowed_token_ids) or lowers_a_token(
        params.logit_bias, params.all_stop_token_ids
    )


def is_seeded(params: Any) -> bool:
    """Verifying a guess draws other random numbers than sampling does. A span is no guess."""
    return bool(params.sampling_type == SamplingType.RANDOM_SEED)

"""What a request's sampling parameters mean for its spans.

Inside a span, the mask allows one token. A request that can ban that token would have none left,
where the engine's own backend lets the model spell the text another way. So it gets no spans.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import maskd_client as mc

_Error = TypeVar("_Error")


def lowers_a_token(logit_bias: Mapping[Any, float] | None, stop_tokens: Collection[int]) -> bool:
    """A negative bias is how most callers ban a token. No span holds a stop token."""
    biases = (logit_bias or {}).items()
    return any(bias < 0 and int(token) not in stop_tokens for token, bias in biases)


def explained(error: _Error, can_ban: bool) -> _Error | mc.TokenRejected:
    """With no token left, an engine samples any one, which the grammar then rejects."""
    if can_ban and isinstance(error, mc.TokenRejected):
        return mc.TokenRejected(
            f"{error}: the request's sampling parameters ban every token that is allowed there"
        )
    return error

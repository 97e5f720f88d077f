"""What an SGLang request's parameters say about its grammar."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import maskd_client as mc
from maskd_client.engines._serving import sampling

# In the order in which SGLang's grammar manager looks for them.
_KINDS = {"json_schema": "json", "regex": "regex", "ebnf": "ebnf"}
_KINDS |= {"structural_tag": "structural_tag"}

# Set in shadow mode, while a copy of a request is treated as it would be after the switch.
is_twin = contextvars.ContextVar("maskd_is_twin", default=False)


def constraint_in(parameter: Callable[[str], Any]) -> dict[str, Any]:
    """The `kind` and the `source` of the constraint, or nothing."""
    for name, kind in _KINDS.items():
        if (source := parameter(name)) is not None:
            return {"kind": kind, "source": source}
    return {}


def stop_tokens(tokenizer: Any, eos_token_ids: Any) -> frozenset[int]:
    more = getattr(tokenizer, "additional_stop_token_ids", None) or ()
    return frozenset({*(eos_token_ids or ()), *more, tokenizer.eos_token_id} - {None})


def sampling_of(
    request: Any, usual_stops: frozenset[int], client: mc.Client | None
) -> tuple[frozenset[int], bool]:
    """The grammar's stop tokens, and whether the request can ban a token of a span."""
    params = request.sampling_params
    # An ordinary stop token may be part of the grammar's text, and ends the request there.
    given = frozenset(params.stop_token_ids or ())
    special = client.vocabulary.special_tokens if given and client else ()
    stops = usual_stops | given.intersection(special)
    return stops, bool(
        request.custom_logit_processor
        or (params.min_new_tokens and given - stops)
        or sampling.lowers_a_token(params.logit_bias, stops)
    )

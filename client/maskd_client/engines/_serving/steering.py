"""Token budgets in a serving engine, whose own parser tracks the reasoning before the answer."""

import contextlib

import maskd_client as mc


def limit_for(grammar: mc.Grammar, limit: int) -> int | None:
    """None unless the operator turned steering on, and this grammar can be steered."""
    return None if grammar.min_tokens is None else limit


def update_budget(client: mc.Client, seq: mc.Sequence, limit: int, used: int) -> mc.Sequence:
    """Reopens the sequence with the token budget that is left after the reasoning.

    `used` counts all of the request's output tokens. The sequence is returned unchanged once its
    answer has begun, or if no answer fits; it then runs into the token limit.
    """
    log, grammar = seq._log, seq._grammar
    room = limit - used + len(log.tokens)
    if grammar.min_tokens is None or log.settings.max_tokens == room:
        return seq
    is_under_way = log.last_step is not None and log.tokens
    if seq.error is not None or is_under_way or room < grammar.min_tokens:
        return seq
    key = log.settings.key
    twin = client.open(grammar, key.stop_tokens, room, request_id=log.request_id, spans=key.spans)
    with contextlib.suppress(mc.TokenRejected):
        twin.accept(seq.tokens)
    seq.close()
    return twin

"""Token budgets in a serving engine, where the engine's own parser decides how long it reasons."""

import contextlib

import maskd_client as mc


def limit_for(grammar: mc.Grammar, limit: int) -> int | None:
    """None unless the operator turned steering on, and this grammar can be steered."""
    return None if grammar.min_tokens is None else limit


def refit(client: mc.Client, seq: mc.Sequence, limit: int, used: int) -> mc.Sequence:
    """Before its answer is under way: the sequence with the budget that reasoning has left it.

    `used` counts all of the request's tokens. If too few are left, it runs into the limit.
    """
    log, grammar = seq._log, seq._grammar
    room = limit - used + len(log.tokens)
    if grammar.min_tokens is None or log.settings.max_tokens == room:
        return seq
    is_under_way = log.last_step is not None and log.tokens
    if seq.error is not None or is_under_way or room < grammar.min_tokens:
        return seq
    twin = client.open(grammar, log.settings.key.stop_tokens, room, request_id=log.request_id)
    with contextlib.suppress(mc.TokenRejected):
        twin.accept(seq.tokens)
    seq.close()
    return twin

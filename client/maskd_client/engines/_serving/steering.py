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
    opening, room = seq._log.terms.opening, limit - used + len(seq._log.tokens)
    if seq._grammar.min_tokens is None or opening.max_tokens == room:
        return seq
    if (
        seq.error is not None
        or (seq._log.opened and seq._log.tokens)
        or room < seq._grammar.min_tokens
    ):
        return seq
    twin = client.open(
        seq._grammar, seq._log.terms.stop_tokens, room, request_id=opening.request_id
    )
    with contextlib.suppress(mc.TokenRejected):
        twin.accept(seq.tokens)
    seq.close()
    return twin

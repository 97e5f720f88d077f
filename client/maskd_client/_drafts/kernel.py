"""The Triton kernel that puts a grammar's forced and likely tokens into drafts.

One program follows one request, with scalars only, since each step needs the one before.
`draft_layout.py` defines the words that it reads.
"""

import triton
import triton.language as tl

from maskd_client._drafts import layout

# A kernel can read no other kind of global.
LIKELY, EDGES = tl.constexpr(layout.LIKELY), tl.constexpr(layout.EDGES)
CLASSES, TARGETS = tl.constexpr(layout.CLASSES), tl.constexpr(layout.TARGETS)
STATE, KEY, DEAF = tl.constexpr(layout.STATE), tl.constexpr(layout.KEY), tl.constexpr(layout.DEAF)
DRAFTED, HINTED = tl.constexpr(layout.DRAFTED), tl.constexpr(layout.HINTED)
HINT = tl.constexpr(layout.HINT)
ADDRESS_BITS, ADDRESS = tl.constexpr(layout.ADDRESS_BITS), tl.constexpr(layout.TABLE_WORDS - 1)
CHANCE_BITS, CHANCE = tl.constexpr(layout.CHANCE_BITS), tl.constexpr(layout.FORCED)


# Triton reads annotations as types of its own, so the arguments have none.
@triton.jit
def find(table, address, key):  # type: ignore[no-untyped-def]
    """The key's value in the map at this address."""
    count, value = tl.load(table + address), tl.load(table + address + 1)
    low, high = count * 0, count
    while low < high:
        middle = (low + high) >> 1
        found = tl.load(table + address + 2 + middle)
        if found == key:
            value = tl.load(table + address + 2 + count + middle)
            low = high
        elif found < key:
            low = middle + 1
        else:
            high = middle
    return value


@triton.jit
def follow(table, state, token):  # type: ignore[no-untyped-def]
    """The token's edge. Its target is 0 if the token is not allowed, or the state is unknown."""
    edge = find(table, tl.load(table + state + EDGES), token)
    classes = tl.load(table + state + CLASSES)
    if ((edge & ADDRESS) == 0) & (classes != 0):
        edge += find(table, tl.load(table + state + TARGETS), find(table, classes, token))
    return edge


@triton.jit
def advance(place, key, hinted, edge, token):  # type: ignore[no-untyped-def]
    """The state, the latest key and the position in the hint, after a token with this edge."""
    if (edge >> ADDRESS_BITS) != 0:
        key = edge >> ADDRESS_BITS
    if hinted >= 0:
        hint = tl.load(place + HINT + hinted)
        hinted = tl.where((hint != 0) & ((hint >> CHANCE_BITS) == token), hinted + 1, -1)
    return edge & ADDRESS, key, hinted


# With nothing to specialize on, the launch at start-up compiles all that is ever needed.
@triton.jit(do_not_specialize=list(range(21)))
def improve(  # type: ignore[no-untyped-def]
    table,
    places,
    place_stride,
    slots,
    history,
    history_stride,
    lengths,
    sampled_counts,
    offers,
    offer_stride,
    drafts,
    draft_stride,
    ends,
    wants_more,
    positions,
    max_length,
    sure,
    is_first,
    is_last,
    offers_stay_valid,
    no_token,
):
    """Goes on with each request's draft. `offers` are the engine's tokens for what is left of it.

    A bid of at least `sure` replaces an offer, and a lower one only an offer that is missing or
    not allowed. Unless this round `is_last`, a draft stops where it has neither, and is appended
    to the request's `history` for the engine's drafter to go on from.
    """
    row = tl.program_id(0)
    place = places + row * place_stride
    slot = tl.cast(tl.load(slots + row), tl.int64)
    tokens, length = history + slot * history_stride, tl.load(lengths + slot)
    state, key, hinted = tl.load(place + STATE), tl.load(place + KEY), tl.load(place + HINTED)
    if is_first != 0:
        for at in range(length - tl.cast(tl.load(sampled_counts + row), tl.int32), length):
            accepted = tl.load(tokens + at)
            taken = follow(table, state, accepted)
            state, key, hinted = advance(place, key, hinted, taken, accepted)

    start, listens = tl.load(place + DRAFTED), tl.load(place + DEAF) == 0
    drafted, in_step = start, listens
    for position in range(start, positions):
        token = no_token
        if drafted == position:
            if in_step:
                token = tl.cast(tl.load(offers + row * offer_stride + (position - start)), tl.int32)
            bid, edge = state * 0, state * 0
            if state != 0:
                bid = find(table, tl.load(table + state + LIKELY), key)
                if token >= 0:
                    edge = follow(table, state, token)
            if hinted >= 0:
                hint = tl.load(place + HINT + hinted)
                bid = tl.where(hint != 0, hint, bid)
            is_banned = ((edge & ADDRESS) == 0) & (tl.load(table + state + EDGES) != 0)
            # Before the last round, a better offer may yet come.
            is_open = ((token < 0) | is_banned) & (in_step | (is_last != 0))
            wins = ((bid & CHANCE) >= sure) | ((bid != 0) & is_open)
            if wins & ((bid >> CHANCE_BITS) != token):
                in_step, token = in_step & (offers_stay_valid != 0), bid >> CHANCE_BITS
                if state != 0:
                    edge = follow(table, state, token)
            if token >= 0:
                state, key, hinted = advance(place, key, hinted, edge, token)
                drafted += 1
                if (is_last == 0) & (length + position < max_length):
                    tl.store(tokens + length + position, token)
        tl.store(drafts + row * draft_stride + position, tl.cast(token, tl.int64))

    if is_last == 0:
        tl.store(place + STATE, state)
        tl.store(place + KEY, key)
        tl.store(place + HINTED, hinted)
        tl.store(place + DRAFTED, drafted)
        tl.store(ends + slot, tl.minimum(length + drafted, max_length))
        is_partial = listens & (drafted > start) & (drafted < positions)
        tl.store(wants_more + row, tl.cast(is_partial, tl.int32))

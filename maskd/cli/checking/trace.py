"""Following a text through a grammar, to see where it leaves it."""

import json
from typing import Any

import numpy as np

import maskd_client as mc
from maskd._walks import allowed_tokens
from maskd.grammar.regular.algebra import merge


def trace(client: mc.Client, grammar: mc.Grammar, text: str) -> dict[str, Any]:
    """`accepted`, with the forced share, or else where the text left and what was expected."""
    data, spelled = text.encode(errors="surrogateescape"), client.vocabulary.tokens
    ids: dict[bytes, list[int]] = {}
    for token, piece in enumerate(spelled):
        if token not in client.stop_tokens:
            ids.setdefault(piece, []).append(token)
    longest, done, forced = max(map(len, ids)), 0, 0
    with client.open(grammar) as seq:
        while True:
            step = client.step([seq])
            [span], allowed = step.forced(), allowed_tokens(step)
            if seq.error is not None:
                raise seq.error
            can_end = bool(allowed[client.stop_tokens[0]])
            if done == len(data) and can_end:
                seq.accept(client.stop_tokens[:1])
                if seq.error is not None:
                    return {"accepted": False, "violation": str(seq.error)}
                return {"accepted": True, "forced_share": forced / max(1, len(seq.tokens) - 1)}
            sizes = range(min(longest, len(data) - done), 0, -1)
            fitting = (t for n in sizes for t in ids.get(data[done : done + n], ()) if allowed[t])
            if (taken := next(fitting, None)) is None:
                break
            seq.accept([taken])
            done, forced = done + len(spelled[taken]), forced + bool(span)

    options = [spelled[t] for t in np.flatnonzero(allowed) if t not in client.stop_tokens]
    options = [client.vocabulary.decode(span)] if span else options
    rest = data[done:]
    shared = max((_shared(option, rest) for option in options), default=0)
    endings = [o[shared:] for o in options if o[:shared] == rest[:shared] and len(o) > shared]
    before = data[: done + shared].decode(errors="ignore")
    # Part of a character may have matched.
    partial = data[len(before.encode()) : done + shared]
    if span:
        expected = [json.dumps((partial + endings[0]).decode(errors="replace"), ensure_ascii=False)]
    else:
        expected = _describe({ending[0] for ending in endings})
    return {
        "accepted": False,
        "offset": len(before),
        "line": before.count("\n") + 1,
        "column": len(before.rpartition("\n")[2]) + 1,
        "found": text[len(before) : len(before) + 20],
        "expected": expected + ["the end"] * (can_end and not shared),
    }


def _shared(a: bytes, b: bytes) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def _describe(first_bytes: set[int]) -> list[str]:
    names = []
    for start, end in merge((byte, byte + 1) for byte in first_bytes if byte < 0x80):
        shown = [json.dumps(chr(code)) for code in range(start, end)]
        names += shown if len(shown) <= 3 else [f"{shown[0]} to {shown[-1]}"]
    return names + ["a non-ASCII character"] * any(byte >= 0x80 for byte in first_bytes)

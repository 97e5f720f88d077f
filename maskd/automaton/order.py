"""A group whose named entries keep a fixed order: which may come next, and how it ends soonest.

`used` has a bit for each named entry: the required ones in their order, then the optional ones.
"""

from maskd.grammar.cfg import Counts


def passed(counts: Counts, used: int, free: int = 0) -> int:
    """How many of the optional entries can no longer come."""
    if free:
        return counts.named - counts.required
    return max((used >> counts.required).bit_length(), _gate(counts, _done(counts, used) - 1))


def coming(counts: Counts, used: int, spare: int) -> int:
    """The entries that may be next, and leave enough for the minimum with `spare` free ones."""
    required, done = counts.required, _done(counts, used)
    lacking = counts.low - required - (used >> required).bit_count() - spare
    # At most so many optional entries may be left behind.
    most = counts.named - required - lacking
    first, gate = passed(counts, used), _gate(counts, done)
    optional = (1 << max(first, min(gate, most + 1))) - (1 << first)
    return optional << required | (done < required and gate <= most) << done


def canonical(counts: Counts, used: int) -> int:
    """One set for all that have the same future, so that states are few."""
    required = counts.required
    last, count = (used >> required).bit_length(), (used >> required).bit_count()
    if counts.high is None:
        count = min(count, counts.low - required)
    if last > _gate(counts, _done(counts, used) - 1):
        optional = (1 << max(0, count - 1)) - 1 | 1 << last - 1
    else:
        optional = (1 << count) - 1
    return optional << required | used & (1 << required) - 1


def cheapest(
    counts: Counts, needed: dict[int, bytes], others: dict[int, bytes], more: int
) -> list[bytes]:
    """The needed texts and `more` of the others, in order: shortest, then first in the alphabet."""
    if more <= 0:
        return list(needed.values())
    longest = sorted(map(len, others.values()))[more - 1]
    entries = [((_gate(counts, n), 0, n), text, False) for n, text in needed.items()]
    entries += [
        ((n - counts.required, 1, n), text, len(text) == longest)
        for n, text in others.items()
        if len(text) <= longest
    ]
    # Only some of the longest are needed. One is dropped where that brings a lesser text forward.
    surplus, kept = len(entries) - len(needed) - more, list[tuple[bytes, bool]]()
    for _, text, may_go in sorted(entries):
        while surplus and kept and kept[-1][1] and kept[-1][0] > text:
            kept.pop()
            surplus -= 1
        kept.append((text, may_go))
    dropped = set([n for n, (_, may_go) in enumerate(kept) if may_go][::-1][:surplus])
    return [text for n, (text, _) in enumerate(kept) if n not in dropped]


def _done(counts: Counts, used: int) -> int:
    return counts.required - counts.missing(used)


def _gate(counts: Counts, index: int) -> int:
    """The optional entries before a required one, also just outside their range."""
    assert counts.gates is not None
    if index < 0:
        return 0
    return counts.gates[index] if index < counts.required else counts.named - counts.required

"""The words with which a host tells a device what to draft. All are 32-bit integers.

The *draft table* is one array, in which an address is an index. It holds:

- maps: a count, a default value, the sorted keys, and then their values;
- states: the addresses of the four maps named below.

It begins with zeros, so address 0 is both an empty map and a state of which nothing is known.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A state. LIKELY maps the latest key to a bid. EDGES maps a token to an edge. A token that has no
# edge, or none with a target, has a class in CLASSES, and TARGETS maps that to an address.
LIKELY, EDGES, CLASSES, TARGETS = range(STATE_WORDS := 4)

# An edge is its target's address, and above that the number of the key that the token singles out.
ADDRESS_BITS = 23
TABLE_WORDS = 1 << ADDRESS_BITS

# A bid is a token, and below it the chance in percent that it comes next, or FORCED. 0 is no bid.
CHANCE_BITS = 7
FORCED = 127

# A place is where a request stands before a pass: its state, and its latest key. With DEAF, the
# engine's drafter is not heard. The kernel keeps its progress in DRAFTED and HINTED. From HINT on
# come bids for the next tokens, which stand in for a state that the table lacks, and then a 0.
STATE, KEY, DEAF, DRAFTED, HINTED, HINT = range(6)


def bid(token: int, chance: int) -> int:
    return token << CHANCE_BITS | chance if chance else 0


def place_words(positions: int) -> int:
    """A hint may have to cover the pass's draft, its sampled token, and the next draft."""
    return HINT + 2 * positions + 2


class Writes(NamedTuple):
    """Changes to the draft table. No address comes twice."""

    addresses: NDArray[np.int32]
    words: NDArray[np.int32]


class Briefing(NamedTuple):
    """What a device needs for the drafts that follow one pass. It must get every briefing."""

    writes: Writes | None
    request_ids: list[str]
    places: NDArray[np.int32]

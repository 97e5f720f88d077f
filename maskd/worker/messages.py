"""What the server and its child processes say to each other, and how it is framed."""

import ctypes
import enum
import pickle
import select
import socket
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from maskd.backends.base import Compiled
from maskd.grammar.spec import Spec

HEADER = struct.Struct("<Q")
_READ_SIZE = 1 << 16

OUT_OF_MEMORY = "compiling ran out of memory (--compile-memory)"

# Negative mask codes name the masks that need no bytes, as in the protocol's `Masks.positions`.
NO_TOKENS = -1


def only_token(token: int) -> int:
    """The mask code that allows only this token."""
    return -2 - token


# In a draft, the parent of a token that directly follows the log.
ROOT = -1


class Fault(enum.Enum):
    """The protocol's failure codes, plus CRASHED and STALLED, which clients see as GRAMMAR."""

    TOKEN_REJECTED = enum.auto()
    UNKNOWN_SEQUENCE = enum.auto()
    UNKNOWN_GRAMMAR = enum.auto()
    INVALID_EDIT = enum.auto()
    GRAMMAR = enum.auto()
    DEADLINE_EXCEEDED = enum.auto()
    INTERNAL = enum.auto()
    VALIDATION = enum.auto()
    OVERLOADED = enum.auto()
    SLOW = enum.auto()
    CRASHED = enum.auto()
    STALLED = enum.auto()


class Failure(NamedTuple):
    fault: Fault
    message: str


LOST = Failure(Fault.UNKNOWN_SEQUENCE, "unknown sequence: its worker no longer holds it")


class Failed(Exception):
    def __init__(self, fault: Fault, message: str) -> None:
        self.failure = Failure(fault, message)


class Compile(NamedTuple):
    spec: Spec
    # Whether a small grammar may skip its trial in the compiler, and first be tried in a worker.
    may_defer: bool


class AsWorker(NamedTuple):
    """Orders a worker from the forker. Every child starts by sending its pid."""

    # The index of the shared Progress that the worker writes to.
    slot: int
    # Whether it serves the grammars that were set aside as slow, at a low priority.
    is_aside: bool
    # What its sequences may take, and the masks that it remembers.
    memory: int
    mask_bytes: int
    # What its grammars may take.
    cache_bytes: int
    # Whether it is in the group for grammar files, whose masks may take longer.
    has_files: bool = False


class AsCompiler(NamedTuple):
    memory: int
    nesting: int


class AsDeriver(NamedTuple):
    memory: int


Order = AsWorker | AsCompiler | AsDeriver


class Progress(ctypes.Structure):
    """What a worker is doing, in shared memory.

    The server reads it to notice a stall, and to find the sequence behind a stall or a crash.
    """

    _fields_ = (
        # The key of the sequence being worked on, or 0.
        ("sequence", ctypes.c_uint64),
        # Counts time slices.
        ("ticks", ctypes.c_uint64),
    )


class Open(NamedTuple):
    stop_tokens: frozenset[int]
    max_tokens: int | None = None
    # The text or token that ends the reasoning, and after how many tokens it is forced.
    marker: bytes | int | None = None
    reasoning_budget: int | None = None
    grammar: int = 0
    parent: int | None = None
    tenant: str = ""
    spans: bool = True


# (tokens, parents)
Draft = tuple[list[int], list[int]]


class Edits(NamedTuple):
    """A batch's edits, in columns, which are cheap to build and to pickle.

    `max_spans` and `drafts` may be empty.
    """

    sequences: list[int]
    keep: list[int]
    append: list[list[int]]
    max_spans: list[int]
    drafts: list[Draft]


class Job(NamedTuple):
    """One worker's share of a step. It is answered with Masks, after Spans if `jump` is set."""

    # Ids increase in the order in which jobs are sent.
    id: int
    # Its connection and tenant. Owners share a worker's time equally.
    owner: Hashable
    opens: dict[int, Open]
    edits: Edits
    jump: bool
    # By time.monotonic, which all processes share.
    sent: float
    # The CPU seconds that validating one finished output may take. 0 is no limit.
    stall_timeout: float = 0


class Pause(NamedTuple):
    """From a job to the worker's scheduler: let later jobs pass, and go on after this long."""

    seconds: float


class Drop(NamedTuple):
    """Cancels a job. Unless the job has ended, the worker echoes this in place of its Masks."""

    job: int


class Forget(NamedTuple):
    """Takes effect after the jobs that were sent before it."""

    sequences: Sequence[int] = ()
    grammars: Sequence[int] = ()


class Load(NamedTuple):
    """Loads a grammar. Answered, in any order, with (grammar, None) or (grammar, why it failed)."""

    grammar: int
    compiled: Compiled


class Ahead(NamedTuple):
    """What comes next in each sequence of a job or a step."""

    spans: list[Sequence[int]]
    # By index, a draft for the log as this step leaves it.
    guesses: dict[int, Sequence[int]]


class Spans(NamedTuple):
    job: int
    spans: Ahead
    # By index in the job.
    failures: dict[int, Failure]


class Masks(NamedTuple):
    job: int
    # None if the spans were already sent in a Spans message.
    spans: Ahead | None
    # Per sequence: a negative mask code, or the number of a mask sent in this reply or an earlier
    # one. NO_TOKENS for a sequence that failed.
    codes: list[int]
    # Per sequence, if the job has drafts: such a code after each draft token, and how many leading
    # draft tokens are valid.
    drafts: list[tuple[list[int], int]]
    # The positions whose mask a token budget narrowed, as (index in the job, nth position).
    # Position 0 follows the log, and position n + 1 follows draft token n.
    steered: list[tuple[int, int]]
    failures: dict[int, Failure]
    # The seconds that the job waited to start, and the seconds then spent on each grammar.
    queued: float
    costs: dict[int, float]
    # The key of a sequence for each grammar and tenant that the Meter found too slow.
    costly: list[int]
    # Masks are numbered in the order sent, from 0 again after a reset.
    reset: bool
    new_masks: list[bytes]


class Derive(NamedTuple):
    """Asks the deriver for a grammar's states.

    The answer is Derived, or None if the request must be sent again with `source`.
    """

    # Each combination of grammar, stop tokens, reasoning marker and tenant has its own graph.
    opened: Open
    source: tuple[Spec, Compiled] | None
    # The id of the client's graph, and how many of its states the client has.
    graph: int
    known: int
    logs: list[list[int]]
    explore: bool
    watches_keys: bool = False


class Condition(NamedTuple):
    """As in the protocol."""

    levels: int
    keys: bytes
    tokens: list[int]


class State(NamedTuple):
    """As `CachedState` in the protocol."""

    id: int
    slack: int = 0
    need: int = 0
    reasoning: bool = False
    span: Sequence[int] = ()
    tokens: Sequence[int] = ()
    targets: Sequence[int] = ()
    mask: int = 0
    classes: int = 0
    class_targets: bytes = b""
    blobs: Sequence[bytes] = ()
    by_context: bool = False
    structure: Sequence[int] = ()
    uncacheable: bool = False
    guess: Sequence[int] = ()
    in_keyed_object: Sequence[bool] = ()
    conditions: Sequence[Condition] = ()


class StateAt(NamedTuple):
    offset: int
    state: int
    context_of: int = 0


class Derived(NamedTuple):
    # The graph's id, or 0 if the grammar has no states that a client can cache.
    graph: int
    states: Sequence[State] = ()
    # For each log that was followed, in order.
    states_at: Sequence[list[StateAt]] = ()
    more_states: bool = False
    more_to_explore: bool = False
    # Only with the graph's first states.
    key_names: Sequence[bytes] = ()


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


INCOMPLETE = object()


def unframe(buffer: bytearray) -> Any:
    """Takes the first message out of the buffer, or returns INCOMPLETE."""
    if len(buffer) < HEADER.size or len(buffer) < (
        end := HEADER.size + HEADER.unpack_from(buffer)[0]
    ):
        return INCOMPLETE
    message = pickle.loads(memoryview(buffer)[HEADER.size : end])
    del buffer[:end]
    return message


class Pipe:
    """A child's end of a socket to the server."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._buffer = bytearray()
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))

    def has_input(self, seconds: float = 0) -> bool:
        return bool(self._buffer or self._poll.poll(1000 * seconds))

    def receive(self, wait: bool = True) -> Any:
        """Without `wait`, None unless a whole message has arrived. Raises EOFError."""
        while (message := unframe(self._buffer)) is INCOMPLETE:
            if not wait and not self._poll.poll(0):
                return None
            if not (data := self._socket.recv(_READ_SIZE)):
                raise EOFError
            self._buffer += data
        return message

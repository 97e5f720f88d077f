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

# Masks that need no bytes. The numbers are those of `Masks.positions` in the protocol.
NO_TOKENS = -1


def only_token(token: int) -> int:
    return -2 - token


# In a draft, the parent of a token that directly follows the log.
ROOT = -1


class Fault(enum.Enum):
    """Named after the protocol's failure codes, but for the last two."""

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
    may_defer: bool


class AsWorker(NamedTuple):
    """This and the next two order a process from the forker. It first sends its process id."""

    # Which Progress it writes to.
    slot: int
    # It serves costly grammars, at a low priority.
    is_aside: bool


class AsCompiler(NamedTuple):
    memory: int
    nesting: int


class AsDeriver(NamedTuple):
    memory: int


Order = AsWorker | AsCompiler | AsDeriver


class Progress(ctypes.Structure):
    """Shared with the server, which reads it to notice a stall, and to blame that or a crash."""

    _fields_ = (
        ("sequence", ctypes.c_uint64),
        ("ticks", ctypes.c_uint64),
        # A slow validation is the fault of one output, and not of its grammar.
        ("validating", ctypes.c_bool),
    )


class Open(NamedTuple):
    stop_tokens: frozenset[int]
    max_tokens: int | None = None
    # The text or token that ends its reasoning, and the tokens after which that is forced.
    marker: bytes | int | None = None
    reasoning_budget: int | None = None
    grammar: int = 0
    parent: int | None = None
    tenant: str = ""


# (tokens, parents)
Draft = tuple[list[int], list[int]]


class Edits(NamedTuple):
    """In columns, which are cheap to build and to pickle. The last two may be empty."""

    sequences: list[int]
    keep: list[int]
    append: list[list[int]]
    max_spans: list[int]
    drafts: list[Draft]


class Job(NamedTuple):
    """One worker's share of a step. It gets Spans if it jumps, and always Masks."""

    # Each is higher than the one before.
    id: int
    # Its connection and tenant. Owners share a worker's time equally.
    owner: Hashable
    opens: dict[int, Open]
    edits: Edits
    jump: bool
    # By time.monotonic, which all processes share.
    sent: float


class Drop(NamedTuple):
    """Nobody waits for this job any more. It is sent back in place of the job's Masks."""

    job: int


class Forget(NamedTuple):
    """Takes effect after the jobs that were sent before it."""

    sequences: Sequence[int] = ()
    grammars: Sequence[int] = ()


class Load(NamedTuple):
    """Answered, in any order, with the grammar and None or the reason why it failed."""

    grammar: int
    compiled: Compiled


class Spans(NamedTuple):
    job: int
    spans: list[Sequence[int]]
    # By index in the job.
    failures: dict[int, Failure]


class Masks(NamedTuple):
    job: int
    # None if they were sent ahead.
    spans: list[Sequence[int]] | None
    # Per edit: a negative code, or the number of a mask sent now or before. NOTHING if it failed.
    codes: list[int]
    # Per edit, if there are drafts: the same after each token, and how many of those are valid.
    drafts: list[tuple[list[int], int]]
    # The positions whose mask a token budget narrowed: the edit, and 0 or 1 + the draft token.
    steered: list[tuple[int, int]]
    failures: dict[int, Failure]
    # Seconds that the job waited, and that each grammar then took.
    queued: float
    costs: dict[int, float]
    # A sequence of each grammar and tenant that has been holding the worker up.
    costly: list[int]
    # Masks are numbered in the order sent, from 0 again after a reset.
    reset: bool
    new_masks: list[bytes]


class Derive(NamedTuple):
    """Asks the deriver for a grammar's states. Answered with Derived, or with None for `source`."""

    # Its grammar, its stop tokens and its reasoning marker name a graph.
    opened: Open
    source: tuple[Spec, Compiled] | None
    # The graph that the client has, and how many of its states.
    graph: int
    known: int
    logs: list[list[int]]
    explore: bool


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
    blind: bool = False


class Detour(NamedTuple):
    offset: int
    state: int
    context_of: int = 0


class Derived(NamedTuple):
    # 0 if the grammar has no exact states.
    graph: int
    states: Sequence[State] = ()
    # For each log that was followed, in order.
    detours: Sequence[list[Detour]] = ()
    more_states: bool = False
    more_to_explore: bool = False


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

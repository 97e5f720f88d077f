"""Reading and checking the protocol's messages."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from maskd.grammar.spec import KeyOrder, Problem, Refused, Spec, Whitespace
from maskd.server.settings import Settings
from maskd.tokens.vocab import Vocab
from maskd.worker.messages import ROOT, Draft, Edits, Failure, Fault, Open
from maskd_client._wire.layout import MAX_MARKER_BYTES, MAX_NAME_CHARS, too_large
from maskd_client._wire.proto import maskd_pb2 as pb

M = TypeVar("M", bound=Message)

MAX_VOCAB_SIZE = 1 << 22
_MIN_MESSAGE_BYTES = 64 << 20

_WHITESPACE: dict[int, Whitespace] = {
    pb.WHITESPACE_UNSPECIFIED: "spaced",
    pb.WHITESPACE_SPACED: "spaced",
    pb.WHITESPACE_COMPACT: "compact",
    pb.WHITESPACE_FLEXIBLE: "flexible",
    pb.WHITESPACE_AUTO: "auto",
}
_KEY_ORDERS: dict[int, KeyOrder] = {
    pb.KEY_ORDER_UNSPECIFIED: "schema",
    pb.KEY_ORDER_ANY: "any",
    pb.KEY_ORDER_AUTO: "auto",
    # Clients of 0.2 send this for tool calls, and daemons are upgraded before them.
    2: "any",
}


class Malformed(Exception):
    """A message cannot be understood as a whole, which ends its call."""


class Overloaded(Exception):
    """The daemon is at a limit on its load. The message names the flag."""


def max_bytes(settings: Settings) -> int:
    """The limit on a message's size.

    It is well above the limits on grammars and tokenizers, so that an oversized one gets an error
    that names its flag.
    """
    largest = max(settings.max_tokenizer_bytes, settings.max_grammar_bytes)
    return min(2**31 - 1, max(_MIN_MESSAGE_BYTES, 2 * largest))


def parse(kind: type[M], data: bytes, allow_unknown: bool = False) -> M:
    try:
        message = kind.FromString(data)
    except DecodeError:
        raise Malformed(f"the message is not a valid {kind.DESCRIPTOR.name}") from None
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size and not allow_unknown:
        raise Malformed(
            f"the {message.DESCRIPTOR.name} has an option that this daemon does not know; "
            "upgrade the daemon"
        )
    return message


def read_vocab(tokenizer: pb.Tokenizer) -> Vocab:
    tokens, width = list(tokenizer.tokens), tokenizer.vocab_size
    if not any(tokens):
        raise Malformed("the tokenizer has no tokens")
    if not len(tokens) <= width <= MAX_VOCAB_SIZE:
        raise Malformed(
            f"vocab_size is {width}, but must be from {len(tokens)} to {MAX_VOCAB_SIZE}"
        )
    special = frozenset(tokenizer.special_tokens)
    if special and max(special) >= len(tokens):
        raise Malformed(f"special token {max(special)} is out of range for {len(tokens)} tokens")
    return Vocab(tokens, special, width, tokenizer.tokenizer_json)


def check_size(grammar_bytes: int, settings: Settings) -> None:
    if grammar_bytes > settings.max_grammar_bytes:
        raise Refused(too_large(grammar_bytes, settings.max_grammar_bytes), "max-grammar-bytes")


def read_spec(grammar: pb.Grammar, settings: Settings) -> Spec:
    check_size(grammar.ByteSize(), settings)
    kind = grammar.WhichOneof("kind")
    if kind is None:
        raise Refused("the request holds no grammar")
    options = grammar.schema_options
    if options.whitespace not in _WHITESPACE:
        raise Refused(f"unknown whitespace mode {options.whitespace}")
    if options.key_order not in _KEY_ORDERS:
        raise Refused(f"unknown key order {options.key_order}")
    text = ""
    if kind == "tools":
        tools = grammar.tools
        # The tools may be large, so a compiler process parses them and the server does not.
        options_of_calls = tools.parallel_tool_calls, tools.format, tools.answer_schema
        text = json.dumps([tools.tools, tools.tool_choice, *options_of_calls])
    elif kind != "choice":
        text = getattr(grammar, kind)
    return Spec(
        kind,
        text,
        tuple(grammar.choice.strings),
        _WHITESPACE[options.whitespace],
        options.extra_properties,
        options.best_effort,
        grammar.backend,
        grammar.steerable,
        _KEY_ORDERS[options.key_order],
    )


def read_open(request: pb.Open, width: int) -> Open | Failure:
    """Builds the worker's Open message. The caller sets its grammar and its parent."""
    stop_tokens, reasoning = frozenset(request.stop_tokens), request.reasoning
    if not stop_tokens or max(stop_tokens) >= width:
        return Failure(
            Fault.INVALID_EDIT, f"stop_tokens needs at least one id, and all below {width}"
        )
    max_tokens = request.max_tokens if request.HasField("max_tokens") else None
    tenant = request.tenant[:MAX_NAME_CHARS]
    opened = Open(stop_tokens, max_tokens, tenant=tenant, spans=not request.without_spans)
    if not request.HasField("reasoning"):
        return opened
    marker = reasoning.token if reasoning.HasField("token") else reasoning.text.encode()
    if isinstance(marker, bytes) and not 0 < len(marker) <= MAX_MARKER_BYTES:
        message = f"the reasoning marker needs 1 to {MAX_MARKER_BYTES} bytes, or a token"
        return Failure(Fault.INVALID_EDIT, message)
    budget = reasoning.budget if reasoning.HasField("budget") else None
    return opened._replace(marker=marker, reasoning_budget=budget)


def write_problem(problem: Problem) -> pb.Problem:
    def clean(text: str) -> str:
        # A schema may hold a lone surrogate, and a protobuf string may not.
        return text.encode(errors="backslashreplace").decode()

    return pb.Problem(
        message=clean(str(problem)),
        pointer=None if problem.pointer is None else clean(problem.pointer),
        keyword=problem.keyword,
        tool=clean(problem.tool),
        cause=problem.cause,
        fact=clean(problem.fact),
        line=problem.line,
        column=problem.column,
    )


def write_failure(sequence: int, failure: Failure) -> pb.Failure:
    # A crash or a stall is the grammar's fault, so the code tells the client not to replay.
    name = "GRAMMAR" if failure.fault in (Fault.CRASHED, Fault.STALLED) else failure.fault.name
    message = failure.message.encode(errors="backslashreplace").decode()
    code = pb.FailureCode.Value(f"FAILURE_CODE_{name}")
    return pb.Failure(sequence=sequence, code=code, message=message)


def past_limits(edits: Edits, settings: Settings) -> Iterator[tuple[int, Failure]]:
    """Yields the batch index and the failure of each sequence that is over a limit."""
    limit = settings.max_tokens
    if max(edits.keep, default=0) + max(map(len, edits.append), default=0) > limit:
        too_long = Failure(
            Fault.INVALID_EDIT, f"the sequence has over {limit} tokens (--max-tokens)"
        )
        for index, (keep, append) in enumerate(zip(edits.keep, edits.append, strict=True)):
            if keep + len(append) > limit:
                yield index, too_long
    for index, (tokens, _) in enumerate(edits.drafts):
        if len(tokens) > settings.max_draft_tokens:
            message = f"the draft has over {settings.max_draft_tokens} tokens (--max-draft-tokens)"
            yield index, Failure(Fault.INVALID_EDIT, message)


def read_edits(step: pb.Step) -> Edits:
    """Checks the step's columns. The result names sequences by the client's numbers."""
    sequences = step.sequences[:]
    count = len(sequences)
    named = set(sequences)
    if len(named) != count:
        raise Malformed("a sequence appears twice in the step")
    opened = {entry.sequence for entry in step.opens}
    if len(opened) != len(step.opens) or not opened <= named:
        raise Malformed("each entry of opens must name a different one of the step's sequences")
    if len(step.keep) != count or len(step.max_spans) not in (0, count):
        raise Malformed("keep and max_spans must have one entry per sequence")
    appends = _split_column(step.append, step.append_counts, count, "append")
    return Edits(sequences, step.keep[:], appends, step.max_spans[:], _read_drafts(step, count))


def _read_drafts(step: pb.Step, count: int) -> list[Draft]:
    if not (step.draft_counts or step.draft_tokens or step.draft_parents):
        return []
    if step.jump:
        raise Malformed("drafts cannot be combined with jump")
    tokens = _split_column(step.draft_tokens, step.draft_counts, count, "draft_tokens")
    if step.draft_parents:
        parents = _split_column(step.draft_parents, step.draft_counts, count, "draft_parents")
    else:
        parents = [list(range(ROOT, len(chain) - 1)) for chain in tokens]
    return list(zip(tokens, parents, strict=True))


def _split_column(column: Any, counts: Any, sequences: int, name: str) -> list[list[int]]:
    values, ends = column[:], [0, *itertools.accumulate(counts[:])]
    if len(counts) != sequences or ends[-1] != len(values):
        raise Malformed(f"{name} needs one count per sequence, adding up to its length")
    return [values[start:end] for start, end in itertools.pairwise(ends)]

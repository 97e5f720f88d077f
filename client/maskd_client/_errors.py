"""The client's errors, and how the daemon's answers map onto them."""

import grpc

from maskd_client._wire.proto import maskd_pb2 as pb


class MaskdError(Exception):
    """The base of every error that maskd raises or puts in `Sequence.error`."""


class GrammarError(MaskdError, ValueError):
    """The grammar was refused, or no token of the vocabulary can continue it.

    For a fault in a schema, `pointer` is the JSON pointer of its `keyword`, and `tool` names the
    tool whose schema it is. Each is None where it does not apply.
    """

    pointer: str | None = None
    keyword: str | None = None
    tool: str | None = None
    # As in the protocol's Problem.
    _cause = _fact = ""
    _line = _column = 0


class ValidationFailed(MaskdError, ValueError):
    """The finished output violates what a best-effort grammar left unenforced."""


class TokenRejected(MaskdError, ValueError):
    """A token is out of range, or not allowed where it was accepted."""


class UsageError(MaskdError, ValueError):
    """The API was misused: a closed sequence, a step that is over, logits of the wrong shape."""


class TooManyRestarts(MaskdError):
    """An AlignedSampler found no valid output within `max_restarts`."""


class DaemonError(MaskdError):
    """The daemon is at fault, not the request. Trying again may help."""


class DaemonUnavailable(DaemonError, ConnectionError):
    """No daemon answers, or the connection to it was lost."""


class Overloaded(DaemonError):
    """The daemon is at one of its limits, which the message names."""


class DeadlineExceeded(DaemonError, TimeoutError):
    """The daemon did not answer in time."""


_BY_FAILURE: dict[int, type[MaskdError]] = {
    pb.FAILURE_CODE_TOKEN_REJECTED: TokenRejected,
    pb.FAILURE_CODE_INVALID_EDIT: UsageError,
    pb.FAILURE_CODE_GRAMMAR: GrammarError,
    pb.FAILURE_CODE_VALIDATION: ValidationFailed,
    pb.FAILURE_CODE_DEADLINE_EXCEEDED: DeadlineExceeded,
    pb.FAILURE_CODE_OVERLOADED: Overloaded,
}


# NOT_FOUND means that the daemon has lost the registered tokenizer, so it must have restarted.
_RESTARTED = grpc.StatusCode.NOT_FOUND


def from_problem(problem: pb.Problem) -> GrammarError:
    error = GrammarError(problem.message)
    error.pointer = problem.pointer if problem.HasField("pointer") else None
    error.keyword, error.tool = problem.keyword or None, problem.tool or None
    error._cause, error._fact = problem.cause, problem.fact or problem.message
    error._line, error._column = problem.line, problem.column
    return error


def from_failure(failure: pb.Failure) -> MaskdError:
    return _BY_FAILURE.get(failure.code, DaemonError)(failure.message)


def from_rpc(error: grpc.RpcError, target: str) -> MaskdError:
    code, details = error.code(), error.details()
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        return UsageError(details)
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return Overloaded(f"the daemon at {target} refused: {details}")
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceeded(f"the daemon at {target} did not answer in time")
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, _RESTARTED):
        return DaemonUnavailable(f"lost the daemon at {target}: {details}")
    return DaemonError(f"the daemon at {target} answered {code.name}: {details}")

"""What the subcommands share: their error, and their checks of a flag's value."""

import argparse
import math

from maskd.grammar.spec import UNENFORCEABLE


class CommandError(Exception):
    """Ends the command with this message and no traceback."""


def with_flags(error: Exception) -> str:
    """An error's advice names an option, which on a command line is a flag."""
    # Imported late: child processes import this module too, and gRPC must stay out of them.
    from maskd._api.result import Incomplete
    from maskd_client import GrammarError

    if isinstance(error, GrammarError) and error._cause == UNENFORCEABLE:
        return f"{error._fact}, or pass --best-effort to have it checked when the output ends"
    if isinstance(error, Incomplete):
        return f"{error.fact}; raise --max-tokens, or pass --steer"
    return str(error)


def text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is no encoding; try cp1252") from None
    return name


def whole_number(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def positive_float(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return value

"""What the subcommands share: their error, and their checks of a flag's value."""

import argparse
import math

from maskd.grammar.spec import UNENFORCEABLE


class CommandError(Exception):
    """Ends the command with this message and no traceback."""


def with_flags(error: Exception) -> str:
    """A refusal names the client's option, which on a command line is a flag."""
    if getattr(error, "_cause", "") == UNENFORCEABLE:
        fact = vars(error)["_fact"]
        return f"{fact}, or pass --best-effort to have it checked when the output ends"
    return str(error).replace("max_tokens, or pass steer=True", "--max-tokens, or pass --steer")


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

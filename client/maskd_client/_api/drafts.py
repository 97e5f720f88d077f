"""Draft tokens, and reading token lists as engines hold them."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from maskd_client._errors import UsageError
from maskd_client._step.token_log import Tree
from maskd_client._wire.layout import INVALID_TOKEN, ROOT


class Draft(NamedTuple):
    """A tree of speculated tokens.

    `parents[i]` is the index of the earlier token that token i follows, or -1 if it
    follows the sequence itself. Without `parents` the tokens form a chain.
    """

    tokens: Iterable[int]
    parents: Iterable[int] | None = None


def read_draft(draft: Any, width: int) -> Tree:
    """Takes None, a list of tokens, a Draft, or a (tokens, parents) pair."""
    if draft is None:
        return Tree([], [])
    is_pair = isinstance(draft, tuple) and len(draft) == 2 and isinstance(draft[0], Iterable)
    given_tokens, given_parents = draft if is_pair else (draft, None)
    # A token outside the vocabulary is only a wrong guess by the drafter, so it raises nothing.
    tokens = [token if 0 <= token < width else INVALID_TOKEN for token in integers(given_tokens)]
    if given_parents is None:
        return Tree(tokens, list(range(ROOT, len(tokens) - 1)))
    parents = integers(given_parents)
    if len(parents) != len(tokens):
        raise UsageError(f"a draft has {len(tokens)} tokens but {len(parents)} parents")
    if not all(ROOT <= parent < index for index, parent in enumerate(parents)):
        raise UsageError("each draft parent must be -1 or the index of an earlier token")
    return Tree(tokens, parents)


def integers(values: Any) -> list[int]:
    """Plain ints from a list, a numpy array or a tensor."""
    try:
        return list(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
    except TypeError as error:
        raise UsageError(f"expected a list of integers: {error}") from error

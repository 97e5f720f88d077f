"""What a child process remembers of its functions' results, and how much memory that may take.

Grammars share most of their terminals and many of their rules, so such results outlive a grammar.
Each function keeps one of the counts below, chosen so that its entries take a few megabytes at
most. An entry can also keep a closed sequence's keys and counts alive, so a worker that has grown
calls `forget_all`. Compilers and the deriver are replaced instead (`worker/children.py`).

Tables that depend on the vocabulary alone are built once, and use `functools` directly.
"""

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# For results as large as an array over the vocabulary, or a compiled grammar.
FEW = 16
# For whole automata, and for masks.
SOME = 256
# For rules, and the terminals of one schema's keyword.
MANY = 2048
# For small expressions, sets of bytes and numbers.
MOST = 4096

# Unlike a WeakSet, this can be listed while another thread adds to it.
_all = weakref.WeakValueDictionary[int, Any]()


def remember(count: int) -> Callable[[F], F]:
    """A decorator that keeps this many of the latest results."""

    def decorate(function: F) -> F:
        cached = lru_cache(count)(function)
        _all[id(cached)] = cached
        return cast(F, cached)

    return decorate


def remember_method(method: F, count: int) -> F:
    """For a bound method, to be stored on the method's own object.

    It refers to the object weakly. A reference cycle would free large arrays late.
    """
    weak: Any = weakref.WeakMethod(method)
    return cast(F, remember(count)(lambda *arguments: weak()(*arguments)))


def forget_all() -> None:
    for reference in _all.valuerefs():
        if (cached := reference()) is not None:
            cached.cache_clear()

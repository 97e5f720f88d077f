"""Caching a method for one object."""

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def remembering(method: F, size: int) -> F:
    """An LRU cache of a bound method, to be stored on the method's own object.

    It refers to the object weakly. A plain cache would form a reference cycle, and so free large
    arrays late.
    """
    weak: Any = weakref.WeakMethod(method)
    return lru_cache(size)(lambda *arguments: weak()(*arguments))  # type: ignore[return-value]

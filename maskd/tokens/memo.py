"""Caching a method for one object."""

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def remembering(method: F, size: int) -> F:
    """For its own object to keep. A plain cache would be a cycle, and free large arrays late."""
    weak: Any = weakref.WeakMethod(method)
    return lru_cache(size)(lambda *arguments: weak()(*arguments))  # type: ignore[return-value]

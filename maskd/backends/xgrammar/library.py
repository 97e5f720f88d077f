"""Importing xgrammar on first use, also in a process where importing torch is blocked."""

import functools
import importlib
import sys
import threading
import types
from typing import TYPE_CHECKING, Any

# xgrammar imports these at its top, for features that maskd does not use.
_UNUSED = ("torch", "transformers")
_importing = threading.Lock()


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


@functools.cache
def _load() -> types.ModuleType:
    with _importing:
        # tvm_ffi comes first: it works without torch, but would try to use a stand-in for it.
        importlib.import_module("tvm_ffi")
        barred: dict[str, Any] = {n: None for n in _UNUSED if sys.modules.get(n, sys) is None}
        sys.modules.update({name: _StandIn(name) for name in barred})
        try:
            return importlib.import_module("xgrammar")
        finally:
            sys.modules.update(barred)


class _Late:
    def __getattr__(self, name: str) -> Any:
        return getattr(_load(), name)


if TYPE_CHECKING:
    import xgrammar as xgr
else:
    xgr = _Late()

__all__ = ["xgr"]

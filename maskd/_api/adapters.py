"""A pydantic adapter for any type. On Python 3.11, pydantic alone refuses `typing.TypedDict`.

Its reason is that such a class may not record its bases, and so could lose their pydantic config.
"""

import sys
import threading
import typing
from typing import Any

import pydantic

_patching = threading.RLock()


def adapter_for(kind: Any) -> pydantic.TypeAdapter[Any]:
    if sys.version_info >= (3, 12):
        return pydantic.TypeAdapter(kind)
    from pydantic._internal import _generate_schema

    with _patching:
        before, _generate_schema._SUPPORTS_TYPEDDICT = _generate_schema._SUPPORTS_TYPEDDICT, True
        try:
            return _with_bases_recorded(kind)
        finally:
            _generate_schema._SUPPORTS_TYPEDDICT = before


def _with_bases_recorded(kind: Any) -> pydantic.TypeAdapter[Any]:
    while True:
        try:
            return pydantic.TypeAdapter(kind)
        except AttributeError as error:
            lacking: Any = error.obj
            if error.name != "__orig_bases__" or not typing.is_typeddict(lacking):
                raise
            lacking.__orig_bases__ = (typing.TypedDict,)

"""Reading a GGUF file's metadata.

llama.cpp does not hand out its arrays, and the gguf package takes many seconds over a vocabulary.
"""

import struct
from typing import Any, BinaryIO

from maskd_client import UsageError

_STRING, _ARRAY = 8, 9
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}


def metadata(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            magic, version, _, count = _unpack(file, "4sIQQ")
            if magic != b"GGUF" or version not in (2, 3):
                raise ValueError("it is not little-endian GGUF of version 2 or 3")
            return {_value(file, _STRING): _value(file, *_unpack(file, "I")) for _ in range(count)}
    except (OSError, ValueError, KeyError, struct.error) as error:
        raise UsageError(f"cannot read the vocabulary from {path}: {error}") from None


def _value(file: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        return file.read(*_unpack(file, "Q")).decode(errors="replace")
    if kind != _ARRAY:
        return _unpack(file, _SCALARS[kind])[0]
    kind, count = _unpack(file, "IQ")
    if kind in _SCALARS:
        return list(_unpack(file, f"{count}{_SCALARS[kind]}"))
    return [_value(file, kind) for _ in range(count)]


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))

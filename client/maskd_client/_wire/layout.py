"""What the client and the server have to compute alike."""

import hashlib
import struct

from maskd_client._wire.proto import maskd_pb2 as pb

MAX_MARKER_BYTES = 256

CUDA_IPC, SHARED_MEMORY, INLINE = "cuda_ipc", "shared_memory", "inline"
# The capability of a daemon that derives states for the client's cache.
STATES = "states"
# That of one which takes SchemaOptions.key_order.
KEY_ORDER = "key_order"
# That of one which takes Tools.answer_schema, and enforces custom tools.
TOOL_FORMATS = "tool_formats"
# That of one which takes Grammar.substring.
SUBSTRING = "substring"

# The shared file's layout, as written out at `Started` in the protocol.
WORD = struct.Struct("<Q")


def tokenizer_id(message: pb.Tokenizer) -> str:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()


def mask_bytes(width: int) -> int:
    return (width + 31) // 32 * 4


def version_offset(row: int) -> int:
    return WORD.size * (1 + row)


def row_offset(row: int, rows: int, row_bytes: int) -> int:
    return (version_offset(rows) + 63) // 64 * 64 + row * row_bytes

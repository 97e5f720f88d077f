"""Constants and formulas that the client and the server must agree on."""

import hashlib
import struct

from maskd_client._wire.proto import maskd_pb2 as pb

MAX_MARKER_BYTES = 256
# The longest tenant or request id.
MAX_NAME_CHARS = 200
# Each token that a step appends extends its deadline by this, so that a long replay has time.
SECONDS_PER_TOKEN = 20e-6

# The mask code of a position where no token is allowed. Code -2 - t allows only token t.
NO_TOKENS = -1
# The parent of a draft token that directly follows its sequence.
ROOT = -1
# A draft token that is outside the vocabulary.
INVALID_TOKEN = -1

# The transports. A handshake tells which of the first two a daemon has.
CUDA_IPC, SHARED_MEMORY, INLINE = "cuda_ipc", "shared_memory", "inline"

# The shared-memory file's layout is described at `Started` in the protocol.
WORD = struct.Struct("<Q")


def tokenizer_id(message: pb.Tokenizer) -> str:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()


def too_large(grammar_bytes: int, limit: int) -> str:
    return f"the grammar has {grammar_bytes} bytes, over {limit} (--max-grammar-bytes)"


def mask_bytes(width: int) -> int:
    return (width + 31) // 32 * 4


def version_offset(table_row: int) -> int:
    return WORD.size * (1 + table_row)


def row_offset(table_row: int, table_rows: int, row_bytes: int) -> int:
    return (version_offset(table_rows) + 63) // 64 * 64 + table_row * row_bytes

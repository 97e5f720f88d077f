"""What the client and the server have to compute alike."""

import hashlib
import struct

from maskd_client._wire.proto import maskd_pb2 as pb

MAX_MARKER_BYTES = 256
# Of a tenant or a request id.
MAX_NAME_CHARS = 200
# A step's deadline is later by this for each token that it appends, so that a replay fits.
SECONDS_PER_TOKEN = 20e-6

CUDA_IPC, SHARED_MEMORY, INLINE = "cuda_ipc", "shared_memory", "inline"
# The capability of a daemon that derives states for the client's cache.
STATES = "states"
# That of one which takes SchemaOptions.key_order.
KEY_ORDER = "key_order"
# That of one which takes Tools.answer_schema, and enforces custom tools.
TOOL_FORMATS = "tool_formats"
# That of one which takes Grammar.substring.
SUBSTRING = "substring"
# That of one which takes Open.tenant and Step.skip_slow.
FAIR_STEPS = "fair_steps"

# The shared file's layout, as written out at `Started` in the protocol.
WORD = struct.Struct("<Q")


def tokenizer_id(message: pb.Tokenizer) -> str:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()


def too_large(grammar_bytes: int, limit: int) -> str:
    return f"the grammar has {grammar_bytes} bytes, over {limit} (--max-grammar-bytes)"


def mask_bytes(width: int) -> int:
    return (width + 31) // 32 * 4


def version_offset(row: int) -> int:
    return WORD.size * (1 + row)


def row_offset(row: int, rows: int, row_bytes: int) -> int:
    return (version_offset(rows) + 63) // 64 * 64 + row * row_bytes

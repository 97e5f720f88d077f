"""Reading a tokenizer into what the daemon needs: the bytes of each token."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from maskd_client._errors import UsageError
from maskd_client._transport.connection import Tokenizer
from maskd_client._wire.keys import KeyReader
from maskd_client._wire.layout import tokenizer_id
from maskd_client._wire.proto import maskd_pb2 as pb

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE_MARK = "\u2581"
_MAX_WRAPPERS = 4


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as plain data, for one that is not from Hugging Face.

    `tokens` holds the bytes of each token, by id. `special_tokens` are allowed only by
    grammars that name them. Without `tokenizer_json` there are no forced spans.
    """

    tokens: Sequence[bytes] = field(repr=False)
    stop_tokens: Collection[int] = ()
    special_tokens: Collection[int] = field(default=(), repr=False)
    tokenizer_json: str | None = field(default=None, repr=False)

    def decode(self, tokens: Iterable[int]) -> bytes:
        """The exact bytes that the grammar saw for these tokens."""
        return b"".join([self.tokens[token] for token in tokens])

    @cached_property
    def _key_reader(self) -> KeyReader:
        return KeyReader(self.tokens)


def read_vocabulary(tokenizer: Any) -> Vocabulary:
    """Takes a Vocabulary, a transformers tokenizer or a `tokenizers.Tokenizer`."""
    if isinstance(tokenizer, Vocabulary):
        return tokenizer
    if (tekken := _tekken_inside(tokenizer)) is not None:
        return _read_tekken(tekken)
    if not hasattr(tokenizer, "get_vocab"):
        raise UsageError(
            "tokenizer must be a Hugging Face tokenizer or a maskd_client.Vocabulary, "
            f"not {type(tokenizer).__name__}"
        )
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    has_encoder = hasattr(backend, "to_str")
    if has_encoder:
        added = backend.get_added_tokens_decoder()
    else:
        added = getattr(tokenizer, "added_tokens_decoder", {})

    pieces: dict[str, int] = tokenizer.get_vocab()
    piece_bytes, added_bytes = _spelling(pieces)
    tokens = [b""] * (max(pieces.values()) + 1)
    for piece, token in pieces.items():
        tokens[token] = added_bytes(piece) if token in added else piece_bytes(piece)

    special = {token for token, entry in added.items() if entry.special}
    special.update(getattr(tokenizer, "all_special_ids", ()))
    eos = getattr(tokenizer, "eos_token_id", None)
    return Vocabulary(
        tokens,
        stop_tokens=() if eos is None else (eos,),
        special_tokens=sorted(special),
        tokenizer_json=backend.to_str() if has_encoder else None,
    )


def _tekken_inside(tokenizer: Any) -> Any:
    """vLLM, transformers and mistral-common each wrap Mistral's tokenizer in their own way."""
    for _ in range(_MAX_WRAPPERS):
        if hasattr(tokenizer, "id_to_byte_piece"):
            return tokenizer
        tokenizer = getattr(tokenizer, "instruct_tokenizer", getattr(tokenizer, "tokenizer", None))
    return None


def _read_tekken(tekken: Any) -> Vocabulary:
    """Converts it first: Tekken's pieces are decoded text, without partial characters' bytes."""
    from transformers.integrations.mistral.tokenizer import MistralConverter

    converted = MistralConverter(str(tekken.file_path)).converted()
    return replace(read_vocabulary(converted), stop_tokens=(tekken.eos_id,))


def describe(vocabulary: Vocabulary, width: int) -> Tokenizer:
    try:
        message = pb.Tokenizer(
            tokens=vocabulary.tokens[:width],
            special_tokens=sorted(t for t in vocabulary.special_tokens if t < width),
            vocab_size=width,
            tokenizer_json=vocabulary.tokenizer_json or "",
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"bad vocabulary: {error}") from error
    return Tokenizer(message, tokenizer_id(message))


def _spelling(pieces: Collection[str]) -> tuple[Callable[[str], bytes], Callable[[str], bytes]]:
    """Returns the functions that give the bytes of an ordinary piece and of an added one.

    The scheme is inferred from the pieces, since a converted tokenizer's decoder may be wrong.
    """
    alphabet = _byte_level_alphabet()
    marked = sum(piece.startswith(_SPACE_MARK) for piece in pieces)
    byte_level = sum(piece.startswith("\u0120") for piece in pieces)
    # Pieces that are decoded text have lost the bytes of partial characters.
    decoded = sum(piece.startswith(" ") for piece in pieces)
    if marked > max(byte_level, decoded):
        return _sentencepiece_bytes, _sentencepiece_bytes
    # Some byte-level vocabularies leave out bytes that their training text lacked.
    if byte_level > decoded and sum(char in pieces for char in alphabet) >= 200:

        def unmap(piece: str) -> bytes:
            try:
                return bytes([alphabet[char] for char in piece])
            except KeyError:
                return piece.encode()

        return unmap, str.encode
    raise UsageError(
        "the tokenizer is neither byte-level nor SentencePiece; "
        "pass a maskd_client.Vocabulary with the bytes of each token"
    )


def _sentencepiece_bytes(piece: str) -> bytes:
    if match := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace(_SPACE_MARK, " ").encode()


def _byte_level_alphabet() -> dict[str, int]:
    """Printable Latin-1 bytes stand for themselves; the rest are numbered from U+0100."""
    shown = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    hidden = [b for b in range(256) if b not in shown]
    return {chr(b): b for b in shown} | {chr(256 + i): b for i, b in enumerate(hidden)}

"""SGLang's tiktoken tokenizer as a Vocabulary, with an encoder that the daemon can run."""

from __future__ import annotations

import json
from typing import Any

from maskd_client._api.vocabulary import Vocabulary, _byte_level_alphabet


def as_vocabulary(tokenizer: Any) -> Any:
    """Any other tokenizer is returned as it is."""
    encoding = getattr(tokenizer, "tokenizer", None)
    if encoding is None or not hasattr(encoding, "_mergeable_ranks"):
        return tokenizer
    ranks, special = encoding._mergeable_ranks, encoding._special_tokens
    tokens = [b""] * encoding.n_vocab
    for piece, token in (ranks | {text.encode(): n for text, n in special.items()}).items():
        tokens[token] = piece
    encoder = _encoder(ranks, special, encoding._pat_str)
    return Vocabulary(tokens, [tokenizer.eos_token_id], sorted(special.values()), encoder)


def _encoder(ranks: dict[bytes, int], special: dict[str, int], pattern: str) -> str:
    """Builds a tokenizer.json that encodes as tiktoken does.

    tiktoken merges the adjacent pair whose result has the lowest rank, so every split of a token
    into two tokens is a BPE merge.
    """
    letters = {byte: letter for letter, byte in _byte_level_alphabet().items()}
    vocab = {piece.decode("latin-1").translate(letters): rank for piece, rank in ranks.items()}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
    ]
    return json.dumps(
        {
            "added_tokens": [
                {"id": token, "content": text, "special": True, **plain}
                for text, token in special.items()
            ],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            # An added token keeps its id only if the model has it too.
            "model": {
                "type": "BPE",
                "vocab": special | vocab,
                "merges": merges,
                "ignore_merges": True,
            },
        }
    )

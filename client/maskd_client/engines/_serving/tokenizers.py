"""An engine's tokenizer as a Vocabulary, with an encoder that the daemon can run.

Forced spans need a tokenizer.json. For tiktoken and SentencePiece files, one is built here.
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from maskd_client._api.vocabulary import Vocabulary, _byte_level_alphabet, read_vocabulary

_BPE = 2


def as_vocabulary(tokenizer: Any) -> Vocabulary:
    if (encoding := _inside(tokenizer, "_mergeable_ranks")) is not None:
        return _read_tiktoken(tokenizer, encoding)
    vocabulary, pieces = read_vocabulary(tokenizer), _inside(tokenizer, "serialized_model_proto")
    if vocabulary.tokenizer_json is None and pieces is not None:
        return replace(vocabulary, tokenizer_json=_encoder_of_pieces(pieces, tokenizer.get_vocab()))
    return vocabulary


def _inside(tokenizer: Any, attribute: str) -> Any:
    """Each model's own tokenizer class has its own name for the library's object."""
    held = getattr(tokenizer, "__dict__", {}).values()
    return next((each for each in held if hasattr(each, attribute)), None)


def _read_tiktoken(tokenizer: Any, encoding: Any) -> Vocabulary:
    ranks, added = encoding._mergeable_ranks, dict(encoding._special_tokens)
    # To tiktoken every added token is special, but a model may write `<think>` anywhere.
    entries = getattr(tokenizer, "added_tokens_decoder", None) or {}
    added |= {entry.content: token for token, entry in entries.items() if token >= len(ranks)}
    plain = {token for token, entry in entries.items() if not entry.special}
    special = {*added.values()} - (plain - {*getattr(tokenizer, "all_special_ids", ())})
    spelled = {token: piece for piece, token in ranks.items()}
    spelled |= {token: text.encode() for text, token in added.items()}
    tokens = [spelled.get(token, b"") for token in range(1 + max(spelled))]

    letters = {byte: letter for letter, byte in _byte_level_alphabet().items()}
    vocab = {piece.decode("latin-1").translate(letters): rank for piece, rank in ranks.items()}
    pattern = {"Regex": encoding._pat_str}
    steps = [
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
    ]
    model = {"vocab": added | vocab, "merges": _merges(sorted(vocab, key=vocab.__getitem__))}
    encoder = {
        "added_tokens": _added_tokens(added),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        # An added token keeps its id only if the model has it too.
        "model": {"type": "BPE", "ignore_merges": True, **model},
    }
    stop_tokens = {tokenizer.eos_token_id} - {None}
    return Vocabulary(tokens, sorted(stop_tokens), sorted(special), json.dumps(encoder))


def _encoder_of_pieces(pieces: Any, vocab: Mapping[str, int]) -> str | None:
    """None unless it is a BPE model that changes no text, as those of language models are."""
    messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    model = messages.ModelProto.FromString(pieces.serialized_model_proto())
    if model.trainer_spec.model_type != _BPE or model.normalizer_spec.precompiled_charsmap:
        return None
    if any(vocab.get(entry.piece) != token for token, entry in enumerate(model.pieces)):
        return None
    merged = [entry for entry in model.pieces if entry.type == entry.NORMAL]
    added = [each for each in model.pieces if each.type in (each.CONTROL, each.USER_DEFINED)]
    merges = _merges(entry.piece for entry in sorted(merged, key=lambda entry: -entry.score))
    encoder = {
        "added_tokens": _added_tokens({entry.piece: vocab[entry.piece] for entry in added}),
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True},
    }
    return json.dumps(encoder)


def _merges(best_first: Iterable[str]) -> list[tuple[str, str]]:
    """Both libraries merge the adjacent pair whose result ranks best.

    So every split of a token into two tokens is a BPE merge.
    """
    known = dict.fromkeys(best_first)
    return [
        (piece[:cut], piece[cut:])
        for piece in known
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    ]


def _added_tokens(added: Mapping[str, int]) -> list[dict[str, Any]]:
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [{"id": id, "content": text, "special": True, **plain} for text, id in added.items()]

"""A model's vocabulary, with an encoder rebuilt from its GGUF file for the forced spans."""

from __future__ import annotations

import ctypes
import json
from typing import Any

import llama_cpp

from maskd_client import Vocabulary
from maskd_client.engines.llama_cpp import _gguf

_SPECIAL = (
    llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
    | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
    | llama_cpp.LLAMA_TOKEN_ATTR_UNUSED
)
_USER_DEFINED = 4

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"


def _gpt4(digits: str, marks: str = "") -> str:
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}{marks}]+"
    signs = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_CONTRACTIONS})|{word}|\p{{N}}{digits}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+"


# A GGUF file names its pre-tokenizer, but does not hold the pattern.
_CUTS = {
    **dict.fromkeys(["gpt-2", "phi-2", "mpt", "olmo"], (_GPT2,)),
    **dict.fromkeys(["smollm", "starcoder", "refact", "command-r"], (r"\p{N}", _GPT2)),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], (_gpt4("{1,3}"),)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], (_gpt4(""),)),
    "qwen35": (_gpt4("", r"\p{M}"),),
}


def vocabulary(llm: llama_cpp.Llama, tokenizer_json: str | None = None) -> Vocabulary:
    """What `connect` takes as its tokenizer.

    For a family whose encoder cannot be rebuilt there are no spans, unless `tokenizer_json` is
    the text of the original model's tokenizer.json.
    """
    vocab, ids = llama_cpp.llama_model_get_vocab(llm.model), range(llm.n_vocab())
    stops = [token for token in ids if llama_cpp.llama_vocab_is_eog(vocab, token)]
    special = [token for token in ids if llama_cpp.llama_vocab_get_attr(vocab, token) & _SPECIAL]
    encoder = tokenizer_json or _encoder(_gguf.metadata(llm.model_path))
    return Vocabulary([_piece(vocab, token) for token in ids], stops, special, encoder)


def _piece(vocab: Any, token: int, size: int = 64) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    length = llama_cpp.llama_token_to_piece(vocab, token, buffer, size, 0, True)
    return buffer.raw[:length] if length >= 0 else _piece(vocab, token, -length)


def _encoder(metadata: dict[str, Any]) -> str | None:
    given = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    ids = {piece: token for token, piece in enumerate(given.get("tokens", ()))}
    model: dict[str, Any] = {"type": "BPE", "vocab": ids}
    if given.get("model") == "gpt2" and given.get("pre") in _CUTS:
        model["merges"] = [merge.split(" ") for merge in given["merges"]]
        model["ignore_merges"] = given["pre"].startswith("llama")
        cuts: list[dict[str, Any]] = [
            {"type": "Split", "pattern": {"Regex": cut}, "behavior": "Isolated", "invert": False}
            for cut in _CUTS[given["pre"]]
        ]
        cuts.append(
            {
                "type": "ByteLevel",
                "add_prefix_space": False,
                "trim_offsets": False,
                "use_regex": False,
            }
        )
        splitter: dict[str, Any] = {"type": "Sequence", "pretokenizers": cuts}
    elif given.get("model") == "llama" and "scores" in given:
        model |= {"merges": _merges_by_score(ids, given["scores"]), "byte_fallback": True}
        splitter = {
            "type": "Metaspace",
            "replacement": "\u2581",
            "prepend_scheme": "never",
            "split": False,
        }
    else:
        return None
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    added = [
        {"id": token, "content": given["tokens"][token], **flags}
        for token, kind in enumerate(given.get("token_type", ()))
        if kind == _USER_DEFINED
    ]
    return json.dumps({"added_tokens": added, "pre_tokenizer": splitter, "model": model})


def _merges_by_score(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece with the highest score."""
    pieces = sorted(ids, key=lambda piece: -scores[ids[piece]])
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in ids and right in ids]

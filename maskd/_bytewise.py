"""A tokenizer with one token per byte, for following a grammar without a model."""

import dataclasses
from typing import Any

import tokenizers

import maskd_client as mc
from maskd_client._api.vocabulary import read_vocabulary

_END = "<|end|>"


def bytewise_vocabulary() -> mc.Vocabulary:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({char: n for n, char in enumerate(alphabet)}, [])
    tokenizer: Any = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([_END])
    return dataclasses.replace(read_vocabulary(tokenizer), stop_tokens=[len(alphabet)])


def connect_bytewise(target: str) -> mc.Client:
    return mc.connect(target, bytewise_vocabulary())

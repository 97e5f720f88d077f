"""A tokenizer that has one family's markers."""

import dataclasses

import tokenizers

from maskd_client._api.vocabulary import read_vocabulary

STOP = "<eos>"


def small_tokenizer(special, plain=()):
    """A token per byte, a stop token and these. Returns it with its Vocabulary."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([STOP, *special])
    tokenizer.add_tokens(list(plain))
    stop_tokens = [tokenizer.token_to_id(STOP)]
    return tokenizer, dataclasses.replace(read_vocabulary(tokenizer), stop_tokens=stop_tokens)

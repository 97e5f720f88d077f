"""Random models with the test tokenizer's vocabulary, which run in milliseconds."""

import torch
import transformers


def tiny_model(kind, **extra):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 49152}
    if kind != "mamba":
        sizes["num_attention_heads"] = 2
    if kind in ("llama", "mistral"):
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, **sizes | extra, bos_token_id=1, eos_token_id=2, initializer_range=0.5
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()

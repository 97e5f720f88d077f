"""Loading a Hugging Face model for a command."""

from typing import Any

from maskd.cli.errors import CommandError


def load_tokenizer(name: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load the tokenizer of {name}: {error}") from None


def load_model(name: str) -> Any:
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    try:
        # Most CPUs are slower in half precision.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="auto" if on_gpu else torch.float32
        )
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load the model {name}: {error}") from None
    return model.to("cuda") if on_gpu else model


def logits_width(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def encode_prompt(tokenizer: Any, prompt: str, chat: bool = True) -> list[int]:
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return list(tokenizer.encode(text, add_special_tokens=False))
    return list(tokenizer.encode(prompt))

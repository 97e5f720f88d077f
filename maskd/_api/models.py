"""Loading a Hugging Face model, and connecting a client that fits it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import maskd_client as mc

Say = Callable[[str], object]

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_START_TIMEOUT = 120.0


def load_tokenizer(name: str, say: Say) -> Any:
    # Said before the import, which takes seconds by itself.
    say(f"loading the tokenizer of {name}")
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise mc.UsageError(f"cannot load the tokenizer of {name}: {error}") from None


def load_model(name: str, say: Say) -> Any:
    is_here = _is_downloaded(name)
    say(f"loading {name}" if is_here else f"downloading {name}; later runs use the saved copy")
    import torch
    import transformers

    from maskd._api.kernels import prepare_for_cpu

    on_gpu, bars = torch.cuda.is_available(), transformers.utils.logging
    # Hide the progress bars of a local load. A download keeps its bar.
    if hides_bars := is_here and bars.is_progress_bar_enabled():
        bars.disable_progress_bar()
    try:
        # Most CPUs are slower in half precision.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="auto" if on_gpu else torch.float32
        )
    except (OSError, ValueError) as error:
        raise mc.UsageError(f"cannot load the model {name}: {error}") from None
    finally:
        if hides_bars:
            bars.enable_progress_bar()
    if on_gpu:
        return model.to("cuda")
    prepare_for_cpu(model)
    return model


def _is_downloaded(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    files = [weights + index for weights in _WEIGHTS for index in ("", ".index.json")]
    try:
        return Path(name).is_dir() or any(
            isinstance(try_to_load_from_cache(name, file), str) for file in files
        )
    except (OSError, ValueError):
        # The name is no valid hub id. Loading it will report that.
        return True


def set_seed(seed: int | None) -> None:
    import torch

    if seed is not None:
        torch.manual_seed(seed % 2**32)


def logits_width(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def configured_width(name: str) -> int | None:
    """As `logits_width`, without the weights. None if the name is of a tokenizer alone."""
    import transformers

    try:
        return int(transformers.AutoConfig.from_pretrained(name).get_text_config().vocab_size)
    except (OSError, ValueError, AttributeError):
        return None


def stop_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    given = tokenizer.eos_token_id, model.generation_config.eos_token_id
    return frozenset(t for ids in given for t in ([ids] if isinstance(ids, int) else ids or ()))


def patience(is_private: bool) -> dict[str, Any]:
    """Options for `connect`. A daemon that has just started is still importing its libraries."""
    return {"timeout": _START_TIMEOUT} if is_private else {}


def connect(target: str, model: Any, tokenizer: Any, is_private: bool) -> mc.Client:
    width, stops = logits_width(model), stop_tokens(model, tokenizer)
    return mc.connect(target, tokenizer, width, stops, **patience(is_private))

"""Loading a Hugging Face model, and connecting a client that fits it."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import maskd_client as mc

Say = Callable[[str], object]

_DTYPES = ("auto", "float32", "bfloat16", "float16")
# This process serves one user, so its drafts may learn values as a tenant's do.
TENANT = f"library:{secrets.token_hex(8)}"

_START_TIMEOUT = 120.0
# What a model's answers depend on. A trainer keeps more in the same folder.
_FILES = ["*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*config.json", "*.jinja"]
_FILES += ["tokenizer.*", "*.model", "tekken.json", "vocab.*", "merges.txt", "*_tokens*.json"]


class Checkpoint(NamedTuple):
    name: str
    revision: str | None = None
    dtype: Any = None
    device: Any = None

    def files(self) -> list[Path]:
        """Empty, unless it is a folder."""
        if not os.path.isdir(self.name):
            return []
        return sorted({file for pattern in _FILES for file in Path(self.name).glob(pattern)})

    def placement(self) -> tuple[Any, Any]:
        """torch's device, and the dtype to load in. Raises UsageError."""
        import torch

        try:
            device = torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))
            torch.empty(0, device=device)
        # torch asserts that it was built for the device.
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            reason = str(error).partition("\n")[0]
            raise mc.UsageError(f"cannot use the device {self.device!r}: {reason:.200}") from None
        # Most CPUs are slower in half precision.
        dtype = str(self.dtype or ("float32" if device.type == "cpu" else "auto"))
        if (dtype := dtype.removeprefix("torch.")) not in _DTYPES:
            raise mc.UsageError(f"dtype is one of {', '.join(_DTYPES)}, not {self.dtype!r}")
        return device, dtype


def is_url(model: Any) -> bool:
    return isinstance(model, str) and model.lower().startswith(("http://", "https://"))


def load_tokenizer(source: Checkpoint, say: Say) -> Any:
    # Said before the import, which takes seconds by itself.
    say(f"loading the tokenizer of {source.name}")
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(source.name, revision=source.revision)
    except (OSError, ValueError) as error:
        raise mc.UsageError(f"cannot load the tokenizer of {source.name}: {error}") from None


def load_model(source: Checkpoint, say: Say) -> Any:
    say(f"loading {source.name}")
    import transformers

    from maskd._api.kernels import prepare_for_cpu

    device, dtype = source.placement()
    # The bar of a load is hidden. That of a download is the hub's own, and stays.
    set_hook = getattr(transformers.utils.logging, "set_tqdm_hook", lambda _: None)
    hook = set_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            source.name, revision=source.revision, dtype=dtype
        )
    except (OSError, ValueError) as error:
        raise mc.UsageError(f"cannot load the model {source.name}: {error}") from None
    finally:
        set_hook(hook)
    model = model.to(device)
    prepare_for_cpu(model)
    return model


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

"""The Llama 3 tokenizer, built from the ranks that Meta publishes in its llama-models package."""

import base64
import os
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

_PACKAGE = "llama-models"
_RANKS = "llama_models/llama3/tokenizer.model"
_STOP = "<|end_of_text|>"
_SPECIAL = ["<|begin_of_text|>", _STOP, *(f"<|reserved_{n}|>" for n in range(254))]


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Reading the file here spares a dependency on tiktoken."""
        lines = (line.split() for line in Path(tiktoken_url).read_text().splitlines())
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def load() -> Any:
    """Builds it once, into the user's cache. Raises OSError without that package."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maskd"
    saved = cache / "llama3-tokenizer.json"
    if not saved.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            built = Path(folder, saved.name)
            converter = _Converter(_ranks(), extra_special_tokens=_SPECIAL)  # type: ignore[no-untyped-call]
            converter.converted().save(str(built))
            built.replace(saved)
    return PreTrainedTokenizerFast(tokenizer_file=str(saved), eos_token=_STOP)


def _ranks() -> str:
    try:
        return str(metadata.distribution(_PACKAGE).locate_file(_RANKS))
    except metadata.PackageNotFoundError:
        raise OSError("Llama 3's tokenizer comes with maskd's extra `bench`") from None

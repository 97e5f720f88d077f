"""Hugging Face transformers: a logits processor, and a `generate` that skips forced spans."""

from maskd_client.engines._local.result import Result
from maskd_client.engines.transformers._generate import generate
from maskd_client.engines.transformers._processor import LogitsProcessor
from maskd_client.engines.transformers._sample import sample

__all__ = ["LogitsProcessor", "Result", "generate", "sample"]

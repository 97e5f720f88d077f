"""llama-cpp-python: a logits processor, and a loop in which spans skip forward passes."""

from maskd_client.engines._local.result import Result
from maskd_client.engines.llama_cpp._generate import generate
from maskd_client.engines.llama_cpp._processor import LogitsProcessor
from maskd_client.engines.llama_cpp._sample import sample
from maskd_client.engines.llama_cpp._vocabulary import vocabulary

__all__ = ["LogitsProcessor", "Result", "generate", "sample", "vocabulary"]

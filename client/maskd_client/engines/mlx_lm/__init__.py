"""mlx-lm: a decoding loop in which spans and drafts skip forward passes."""

from maskd_client.engines._local.result import Result
from maskd_client.engines.mlx_lm._generate import generate

__all__ = ["Result", "generate"]

"""Try each transport against a running daemon, from where the engine runs."""

from __future__ import annotations

import argparse
import logging
import statistics
import sys
import time
from typing import Any

import numpy as np

import maskd_client as mc
from maskd_client._transport import targets
from maskd_client._wire.layout import CUDA_IPC, INLINE, SHARED_MEMORY

__all__: list[str] = []

_TRANSPORTS = (CUDA_IPC, SHARED_MEMORY, INLINE)
_STEPS = 20
_VOCABULARY = mc.Vocabulary([*(bytes([byte]) for byte in range(256)), b""], stop_tokens=[256])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_argument(parser)
    parser.add_argument("--require", choices=_TRANSPORTS, help="exit with 1 unless this one works")


def run(args: argparse.Namespace) -> int:
    """Raises DaemonUnavailable."""
    log, working = logging.getLogger("maskd_client"), []
    # Hides the warning about forced spans, which is only about this test vocabulary.
    level = log.level
    log.setLevel("ERROR")
    try:
        for transport in _TRANSPORTS:
            try:
                print(f"{transport:<14} works: {_try(args.target, transport)}")
                working.append(transport)
            except mc.DaemonUnavailable:
                raise
            except (mc.MaskdError, RuntimeError) as error:
                print(f"{transport:<14} no: {error}")
    finally:
        log.setLevel(level)
    return 0 if (args.require in working if args.require else working) else 1


def _try(target: str, transport: Any) -> str:
    with mc.connect(target, _VOCABULARY, transport=transport) as client:
        seq, times = client.open(client.compile(mc.Regex("[ab]+"))), []
        for _ in range(_STEPS):
            began = time.perf_counter()
            step = client.step([seq])
            step.wait()
            times.append(time.perf_counter() - began)
        if seq.error is not None:
            raise seq.error
        logits = _zeros(client.vocab_size)
        if isinstance(logits, np.ndarray):
            step.apply(logits)
        else:
            # Uses the mask table on the device, as a CUDA graph would.
            masks = client.device_masks(logits.device, max_rows=1)
            masks.load(step)
            masks.apply(logits)
        if [token for token, logit in enumerate(logits.tolist()) if not logit] != list(b"ab"):
            raise mc.DaemonError(f"the mask was wrong on {getattr(logits, 'device', 'cpu')}")
        return (
            f"maskd {client._session.dispatcher.daemon_version}, "
            f"a step in {1000 * statistics.median(times):.2f} ms, "
            f"applied on {getattr(logits, 'device', 'cpu')}"
        )


def _zeros(width: int) -> Any:
    try:
        import torch
    except ImportError:
        return np.zeros(width)
    return torch.zeros(width, device="cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    _parser = argparse.ArgumentParser(prog="python -m maskd_client.doctor", description=__doc__)
    add_arguments(_parser)
    try:
        sys.exit(run(_parser.parse_args()))
    except mc.MaskdError as _error:
        sys.exit(str(_error))

"""`make bench-sglang`: the forward passes of a five-field extraction on a real SGLang server."""

import pytest
from bench_vllm import measure
from cases import PROMPTS
from sglang_server import DRAFTS, MASKS, Server


@pytest.mark.parametrize(
    ("name", "flags"), [("stock", []), ("masks", [MASKS]), ("drafts", [MASKS, DRAFTS])]
)
def test_extraction(daemon, name, flags):
    # With overlap, each request would cost a pass more. On a CPU, drafts turn it off.
    with Server(*flags, "--disable-overlap-schedule", MASKD_TARGET=daemon.target) as server:
        print(f"\n{name}, each prompt once:", *(measure(server, [p])[1] for p in PROMPTS))
        print(f"{name}, then eight at once:", measure(server, (PROMPTS * 3)[:8])[1])

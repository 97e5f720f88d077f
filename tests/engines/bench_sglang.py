"""`make bench-sglang`: the time and passes of a five-field extraction on a real SGLang server."""

import pytest
from bench_vllm import measure
from cases import PROMPTS
from sglang_server import DRAFTS, MASKS, Server


@pytest.mark.parametrize(("name", "flags"), [("stock", []), ("drafts", [MASKS, DRAFTS])])
def test_extraction(daemon, name, flags):
    # With overlap, each request would cost a pass more. On a CPU, drafts turn it off.
    with Server(*flags, "--disable-overlap-schedule", MASKD_TARGET=daemon.target) as server:
        runs = [*([prompt] for prompt in PROMPTS), (PROMPTS * 3)[:8]]
        figures = ("{:.2f} s in {:.0f} passes".format(*measure(server, run)) for run in runs)
        print(f"\n{name}, each prompt once and then eight at once:", ", ".join(figures))

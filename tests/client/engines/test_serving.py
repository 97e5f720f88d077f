"""What the plug-ins for serving engines share. The engines themselves are in tests/engines."""

import pickle
from concurrent.futures import Future

import pytest
import torch
from daemons import eventually
from support import BYTES, masked

import maskd_client as mc
from maskd_client.engines._serving import masks as mask_rows
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service, _steerable_or_not


def test_every_option_has_a_variable(monkeypatch):
    with pytest.raises(mc.UsageError, match="set MASKD_TARGET"):
        Options.from_environment()
    want = Options(
        "unix:x", "inline", 0.5, 9.0, "xgrammar", "flexible", True, True, False, True, True, True
    )
    for name, value in vars(want).items():
        monkeypatch.setenv(f"MASKD_{name.upper()}", str(value))
    assert Options.from_environment() == want
    assert want.for_schemas(compact=True) == {
        "whitespace": "flexible",
        "extra_properties": True,
        "best_effort": True,
    }
    assert Options().for_schemas(compact=True)["whitespace"] == "compact"
    monkeypatch.setenv("MASKD_STEP_TIMEOUT", "2s")
    with pytest.raises(mc.UsageError, match="MASKD_STEP_TIMEOUT is '2s'"):
        Options.from_environment()


def test_an_engine_starts_before_its_daemon(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr("maskd_client.engines._serving.service._CONNECT_SECONDS", 0.1)
    service = Service(Options(f"unix:{tmp_path}/s", backend="xgrammar"), BYTES, 257)
    assert isinstance(service.compile(mc.Json()).exception(), mc.DaemonUnavailable)
    (tmp_path / "s").symlink_to(daemon.target.removeprefix("unix:"))
    eventually(lambda: service.answers)
    assert service.compile(mc.Json()).result().backend == "xgrammar"
    service.close()


def test_an_engine_steers_the_grammars_that_it_can_and_serves_the_rest(daemon):
    service = Service(Options(daemon.target, steer=True), BYTES, 257)
    assert service.compile(mc.Regex("ab+")).result().min_tokens == 3
    assert service.compile(mc.Lark("start: %json {}")).result().min_tokens is None
    assert "bad regex" in str(service.compile(mc.Regex("(")).exception())
    service.close()


def test_cancelling_a_steerable_compile_cancels_its_call():
    call = Future()
    assert _steerable_or_not(lambda **_: call).cancel()
    assert call.cancelled()


def test_a_shared_mask_travels_once_and_fits_a_wider_head(client, step):
    masks, width = step._position_masks() * 50, client.vocab_size
    message = pickle.dumps(mask_rows.pack(masks))
    assert len(message) < 3 * width // 8
    logits = torch.randn(4, width + 64)
    want = masked(step, logits[:, :width])
    mask_rows.apply(logits, range(4), mask_rows.unpack(pickle.loads(message), width)[:4], width)
    assert torch.equal(logits[:, :width], want)
    assert logits[:, width:].isinf().all()

"""What the plug-ins for serving engines share. The engines themselves are in tests/engines."""

import contextlib
import pickle
from concurrent.futures import Future

import pytest
import torch
from cases import REFUSED
from daemons import eventually
from support import BYTES, masked

import maskd_client as mc
from maskd_client.engines._serving import calls, faults, hooks
from maskd_client.engines._serving import masks as engine_masks
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service, _steerable_or_not


def test_every_option_has_a_variable(monkeypatch):
    assert Options.from_environment().describe() == "the default options"
    values = ["unix:x", "inline", 0.5, 9.0, "xgrammar", "flexible", True, False, False, True, True]
    want = Options(*values, True, 4096, "any", ("steer",), False, False, "acme")
    for name, value in (vars(want) | {"request_options": "steer"}).items():
        monkeypatch.setenv(f"MASKD_{name.upper()}", str(value))
    assert Options.from_environment() == want
    assert "MASKD_KEY_ORDER=any MASKD_REQUEST_OPTIONS=steer " in want.describe()
    assert want.for_schemas(compact=True) == {
        "whitespace": "flexible",
        "extra_properties": True,
        "best_effort": False,
        "key_order": "any",
    }
    assert Options().for_schemas(compact=True)["whitespace"] == "compact"
    orders = [Options().for_schemas(False, for_calls)["key_order"] for for_calls in (False, True)]
    assert orders == ["auto", "any"]
    monkeypatch.setenv("MASKD_STEP_TIMEOUT", "2s")
    with pytest.raises(mc.UsageError, match="MASKD_STEP_TIMEOUT is '2s'"):
        Options.from_environment()


def test_a_request_sets_only_the_options_that_the_operator_allows(monkeypatch):
    given = {"maskd_steer": 1, "maskd_best_effort": False, "other": []}
    assert Options().for_request(given) == Options(steer=True, best_effort=False)
    with pytest.raises(mc.UsageError, match=r"cannot set 'maskd_backend'.*maskd_key_order"):
        Options().for_request({"maskd_backend": "xgrammar"})
    with pytest.raises(mc.UsageError, match="maskd_key_order is 3, but must be one of"):
        Options().for_request({"maskd_key_order": 3})
    monkeypatch.setenv("MASKD_TARGET", "unix:x")
    monkeypatch.setenv("MASKD_REQUEST_OPTIONS", "none")
    with pytest.raises(mc.UsageError, match="cannot set 'maskd_steer'"):
        Options.from_environment().for_request(given)


def test_a_refusals_advice_is_what_the_caller_can_do(bytewise):
    with pytest.raises(mc.GrammarError) as refusal:
        bytewise.compile(mc.JsonSchema(REFUSED))
    assert '"maskd_best_effort": true in the request\'s x' in Options().explain(refusal.value, "x")
    assert "MASKD_BEST_EFFORT=true" in Options(request_options=()).explain(refusal.value, "x")


def compiling(service, spec):
    return service.compile(lambda _: spec)


def test_an_engine_starts_before_its_daemon(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr("maskd_client.engines._serving.service._CONNECT_SECONDS", 0.1)
    service = Service(Options(f"unix:{tmp_path}/s", backend="xgrammar"), BYTES, 257)
    assert isinstance(compiling(service, mc.Json()).exception(), mc.DaemonUnavailable)
    (tmp_path / "s").symlink_to(daemon.target.removeprefix("unix:"))
    eventually(lambda: service.is_connected)
    assert compiling(service, mc.Json()).result().backend == "xgrammar"
    service.close()


def test_an_engine_steers_the_grammars_that_it_can_and_serves_the_rest(daemon):
    service = Service(Options(daemon.target, steer=True), BYTES, 257)
    assert compiling(service, mc.Regex("ab+")).result().min_tokens == 3
    assert compiling(service, mc.Lark("start: <[5]>")).result().min_tokens is None
    assert "bad regex" in str(compiling(service, mc.Regex("(")).exception())
    service.close()


def test_only_a_gateway_or_a_salt_names_a_tenant(daemon):
    def tenant(service, salt=None, **extra):
        return service.compile(lambda _: mc.Json(), extra, "", salt).result()._tenant

    with contextlib.closing(Service(Options(daemon.target), BYTES, 257)) as service:
        with pytest.raises(mc.UsageError, match="cannot set 'maskd_tenant'"):
            tenant(service, maskd_tenant="acme")
        first, again, other = (tenant(service, salt) for salt in ("acme", "acme", "\ud800"))
        assert tenant(service) == "" != first == again != other
        assert "acme" not in first
        service.options = Options(daemon.target, request_options=("tenant",))
        assert tenant(service, "secret", maskd_tenant="acme") == "acme"
        service.options = Options(daemon.target, tenant="ours")
        assert (tenant(service), tenant(service, "acme")) == ("ours", first)


def test_a_format_is_taken_to_exist_until_a_daemon_lacks_it(daemon, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("maskd_client.engines._serving.service._CONNECT_SECONDS", 0.1)
    with contextlib.closing(Service(Options(f"unix:{tmp_path}/s"), BYTES, 257)) as service:
        known, unknown = (calls.ToolCalls(service, name, name) for name in ("hermes", "mine"))
        assert (unknown.format, unknown.applies(False, None)) == ("mine", True)
        (tmp_path / "s").symlink_to(daemon.target.removeprefix("unix:"))
        eventually(lambda: "no format for the tool parser mine" in caplog.text)
        assert (known.format, unknown.format) == ("hermes", None)
        # A request that was admitted meanwhile succeeds when it is sent again.
        error = compiling(service, mc.Tools([{"name": "f"}], format="mine")).exception()
        assert faults.status_of(error) == 503


def test_without_a_daemon_the_fallback_leaves_calls_to_the_engine(tmp_path, monkeypatch):
    monkeypatch.setattr("maskd_client.engines._serving.service._CONNECT_SECONDS", 0.1)
    options = Options(f"unix:{tmp_path}/s", fallback=True)
    with contextlib.closing(Service(options, BYTES, 257)) as service:
        assert not calls.ToolCalls(service, "hermes", "hermes").applies(True, None)


@pytest.mark.parametrize(
    "given", ["7", "[]", '[7, "auto", true, "hermes", null]', "[[[", "[1,2,3,4,5]"]
)
def test_a_callers_own_imitation_of_the_tools_tag_is_a_refusal(daemon, given):
    tag = f'{{"maskd_tools": {given}}}'
    with contextlib.closing(Service(Options(daemon.target), BYTES, 257)) as service:
        error = service.compile(lambda options: calls.spec_of_tag(tag, options)).exception()
    assert isinstance(error, mc.GrammarError)


def test_cancelling_a_steerable_compile_cancels_its_call():
    call = Future()
    assert _steerable_or_not(lambda **_: call).cancel()
    assert call.cancelled()


def test_a_shared_mask_travels_once_and_fits_a_wider_head(client, step):
    masks, width = step._position_masks() * 50, client.vocab_size
    message = pickle.dumps(engine_masks.pack(masks))
    assert len(message) < (1 + len(set(map(id, masks)))) * width // 8
    logits = torch.randn(4, width + 64)
    want = masked(step, logits[:, :width])
    engine_masks.apply(
        logits, range(4), engine_masks.unpack(pickle.loads(message), width)[:4], width
    )
    assert torch.equal(logits[:, :width], want)
    assert logits[:, width:].isinf().all()


def hooked(first, second=0, *, third=0):
    """Stands for a function of an engine."""


@pytest.mark.parametrize(
    ("hook", "problem"),
    [
        ("hooked hooked(first) hooked(first,second) hooked(...)", None),
        ("absent", "lacks .*absent"),
        ("hooked(second)", r"takes \(first, second, third\), not \(second\)"),
        ("hooked()", "takes"),
    ],
)
def test_an_untested_engine_starts_with_a_warning_if_it_has_the_hooks(hook, problem, caplog):
    with pytest.raises(mc.UsageError, match=problem) if problem else contextlib.nullcontext():
        hooks.require("Engine", "2.1.0", ["1.0"], {__name__: hook})
    assert ("not 2.1.0" in caplog.text) == (problem is None)

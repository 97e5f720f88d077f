"""Start-up, options and failures in vLLM's engine core."""

import os
import shutil
import subprocess
import sys
from importlib import resources
from unittest import mock

import pytest
import reliance
import transformers
from cases import EXACTLY, PAIR, REFUSED, closed
from daemons import eventually
from vllm_core import INTERPRETED, PROMPTS, WORD, tokens

# isort: split
import vllm
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._api import compiling
from maskd_client.engines import vllm as plugin

pytest_plugins = ["vllm_core"]

IMPATIENT = {"STEP_TIMEOUT": "0.3", "RECOVERY_TIMEOUT": "0", "STATE_CACHE_BYTES": "0"}
FORKING = """
import sys, time, vllm
from prometheus_client import REGISTRY
from vllm.sampling_params import StructuredOutputsParams

llm = vllm.LLM(
    sys.argv[1], scheduler_cls="maskd_client.engines.vllm.Scheduler", enforce_eager=True,
    dtype="float32", max_model_len=128, distributed_executor_backend="uni",
)
params = vllm.SamplingParams(structured_outputs=StructuredOutputsParams(choice=["a b c"]))
assert llm.generate("x", params)[0].outputs[0].text == "a b c"
while not REGISTRY.get_sample_value("maskd_client_steps_total"):
    time.sleep(0.1)
"""


@pytest.mark.skipif(INTERPRETED, reason="both versions wrap it alike")
def test_it_starts_with_mistrals_tekken_tokenizer(start, tiny, tmp_path):
    shutil.copy(
        resources.files("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json"
    )
    config = transformers.AutoConfig.from_pretrained(tiny, vocab_size=131_072)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    outputs, passes = start(model=str(tmp_path), tokenizer_mode="mistral").generate(PROMPTS[:1])
    assert passes < len(tokens(outputs)[0]) * 0.7


def test_a_requests_tenant_and_whitespace_reach_the_compile(start):
    engine = start(variables={"REQUEST_OPTIONS": "tenant"})
    compact = StructuredOutputsParams(json={"const": [1, 2]}, disable_any_whitespace=True)
    params = vllm.SamplingParams(structured_outputs=compact, extra_args={"maskd_tenant": "acme"})
    with mock.patch.object(compiling, "run", wraps=compiling.run) as compiles:
        [result] = engine.llm.generate(["x"], params, use_tqdm=False)
    assert result.outputs[0].text == "[1,2]"
    assert {call.args[1].tenant for call in compiles.call_args_list} == {"acme"}


def test_options_reach_the_grammar_and_a_failure_stays_with_its_request(start):
    variables = {
        "WHITESPACE": "compact",
        "BACKEND": "xgrammar",
        "EXTRA_PROPERTIES": "1",
    }
    engine = start(variables=variables | {"TRANSPORT": "inline"})
    # Best effort leaves uniqueItems to the end, and the bias makes the items the same.
    twice = PAIR | {"items": {"type": "array", "items": {"type": "string"}}, "uniqueItems": True}
    bias = {
        engine.llm.get_tokenizer().encode(text)[0]: 100 - n
        for n, text in enumerate(["]", "[", ","])
    }
    params = [
        engine.params(twice, logit_bias=bias),
        engine.params(),
        engine.params(None, max_tokens=3),
    ]
    failed, valid, free = (
        r.outputs[0] for r in engine.llm.generate(PROMPTS, params, use_tqdm=False)
    )
    assert failed.finish_reason == "error"
    assert "violates uniqueItems" in failed.stop_reason
    assert " " not in valid.text
    assert free.finish_reason == "length"
    assert engine.scheduler._maskd.client.transport == "inline"


def test_without_a_daemon_only_constrained_requests_fail(start, daemon):
    engine = start(variables=IMPATIENT)
    with pytest.raises(VLLMValidationError, match="uniqueItems"):
        engine.generate(schema=REFUSED, extra_args=EXACTLY)
    llm = engine.llm.llm_engine
    llm.add_request("constrained", "x", engine.params())
    llm.add_request("free", "x", engine.params(None, max_tokens=4))
    eventually(
        lambda: all(
            r.structured_output_request.grammar
            for r in engine.scheduler.requests.values()
            if r.use_structured_output
        )
    )
    with daemon.frozen():
        ended = {}
        while llm.has_unfinished_requests():
            ended |= {result.request_id: result.outputs[0] for result in llm.step()}
        with pytest.raises(GracefulHTTPError):
            engine.generate(schema=closed(never_compiled=WORD))
    assert (ended["constrained"].finish_reason, ended["free"].finish_reason) == ("error", "length")
    assert "did not answer" in ended["constrained"].stop_reason


def test_the_fallback_serves_new_requests_and_is_counted(start):
    engine, before = (
        start(variables={"FALLBACK": "true", "TARGET": "unix:nowhere"}),
        _metrics.counts["fallbacks"],
    )
    params = vllm.SamplingParams(structured_outputs=StructuredOutputsParams(choice=["red", "blue"]))
    assert engine.llm.generate("x", params, use_tqdm=False)[0].outputs[0].text in ("red", "blue")
    assert _metrics.counts["fallbacks"] == before + 1


def test_what_cannot_work_is_an_error_at_start_up(start, monkeypatch, caplog):
    from vllm.v1.core.sched.scheduler import Scheduler

    from maskd_client.engines.vllm import _versions

    with pytest.raises(mc.UsageError, match="not guidance"):
        start(structured_outputs_config={"backend": "guidance"})
    with pytest.raises(mc.UsageError, match="MASKD_WHITESPACE is 'wide'"):
        start(variables={"WHITESPACE": "wide"})
    monkeypatch.delenv("MASKD_WHITESPACE")
    with (
        mock.patch.object(plugin, "_registered", False),
        pytest.raises(mc.UsageError, match="VLLM_PLUGINS"),
    ):
        plugin.Scheduler(vllm_config=None)
    with mock.patch.object(vllm, "__version__", "0.99.1"):
        _versions.check()
    assert "not 0.99.1" in caplog.text
    monkeypatch.setattr(Scheduler, "get_grammar_bitmask", lambda self, scheduler_output, new: None)
    monkeypatch.delattr(Scheduler, "_free_request")
    with pytest.raises(mc.UsageError, match=r"_free_request; .*takes \(scheduler_output, new\)"):
        _versions.check()


def test_the_check_lists_all_that_the_plug_in_overrides_or_assigns(monkeypatch):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.request import Request
    from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

    from maskd_client.engines.vllm import _versions

    bases = [AsyncScheduler, StructuredOutputGrammar]
    if _versions.HAS_CUSTOM_SPECULATORS:
        from maskd_client.engines.vllm import _method

        bases += [_method.NgramSpeculatorConfig]
    # The one left is Triton's, in its interpreter.
    assert reliance.unlisted(plugin, bases) == ["create_splat"]

    code, field = Request.__init__.__code__, "next_decode_eligible_step"
    renamed = code.replace(co_names=tuple(n.replace(field, "renamed") for n in code.co_names))
    monkeypatch.setattr(Request.__init__, "__code__", renamed)
    with pytest.raises(mc.UsageError, match=f"lacks vllm.v1.request.Request.{field}"):
        _versions.check()


def test_other_processes_and_front_ends_are_provided_for(start, monkeypatch, caplog):
    from vllm.ray.ray_env import get_env_vars_to_copy

    engine = start()
    assert "MASKD_TARGET" in get_env_vars_to_copy()
    monkeypatch.setattr(vllm.envs, "VLLM_USE_RUST_FRONTEND", True, raising=False)
    plugin._versions.check_config(engine.core.vllm_config, engine.scheduler._maskd.options)
    assert "Rust front end" in caplog.text


@pytest.mark.skipif(INTERPRETED, reason="the interpreter is set up in this process only")
def test_an_engine_core_that_is_forked_works_and_is_counted(tiny, daemon):
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    environment = os.environ | variables | {"MASKD_TARGET": daemon.target}
    subprocess.run([sys.executable, "-c", FORKING, tiny], env=environment, check=True, timeout=300)

"""vLLM's own engine core, schedulers and runners, in this process, with a small random model.

Where Triton is on, its interpreter lets the runner for GPUs work on the CPU. A random model's
output depends on every token before it, so a worker that missed a span would show.
"""

import contextlib
import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import types
from importlib import resources
from unittest import mock

import jsonschema
import pytest
import tokenizers
import torch
import transformers
from cases import EXACTLY, MODEL, PAIR, PERSON, REFUSED, closed
from cases import PROMPTS as EXTRACTIONS
from daemons import eventually, learn
from vllm_server import ENVIRONMENT

os.environ |= ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_TARGET_DEVICE": "cpu"}
os.environ["MASKD_TARGET"] = "unix:until-a-test-sets-it"
if INTERPRETED := os.environ.get("TRITON_INTERPRET") == "1":
    import triton.backends

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    driver = types.SimpleNamespace(is_active=lambda: True)
    triton.backends.backends["cpu"] = types.SimpleNamespace(driver=driver, compiler=None)

import vllm
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.platforms.cpu import CpuPlatform
from vllm.sampling_params import StructuredOutputsParams

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._api import compiling
from maskd_client.engines import vllm as plugin
from maskd_client.engines.vllm import _drafts, _requests

WIDTH = 2048
WORD = {"type": "string", "pattern": "^[a-z]{3,9}$"}
SCHEMA = closed(
    first_long_name=WORD, größe_des_zweiten={"enum": ["S", "XL"]}, and_the_last_one=WORD
)
PROMPTS = ["One two three", "A rather different and longer prompt", "Yes"]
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
# Collecting an old engine would tear down the process groups of the current one.
KEPT = []


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    whole = transformers.AutoTokenizer.from_pretrained(MODEL)
    # The interpreter's time grows with the vocabulary, so only the first tokens are kept.
    described = json.loads(whole.backend_tokenizer.to_str())
    model = described["model"]
    model["vocab"] = {text: token for text, token in model["vocab"].items() if token < WIDTH - 48}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    backend = tokenizers.Tokenizer.from_str(json.dumps(described))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=whole.eos_token
    )
    tokenizer.add_tokens(
        ["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.LlamaConfig(
        vocab_size=WIDTH, initializer_range=0.2, eos_token_id=2, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


class Engine:
    def __init__(self, llm):
        self.llm, self.core = llm, llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler

    def params(self, schema=SCHEMA, **options):
        structured = StructuredOutputsParams(json=schema) if schema else None
        return vllm.SamplingParams(
            **{"temperature": 0, "max_tokens": 70} | options, structured_outputs=structured
        )

    def generate(self, prompts=PROMPTS, **options):
        """The outputs, and the forward passes that they took."""
        executor, passes = self.core.model_executor, []
        stock = executor.execute_model

        def execute(scheduled, **arguments):
            passes.append(scheduled.total_num_scheduled_tokens)
            return stock(scheduled, **arguments)

        with mock.patch.object(executor, "execute_model", execute):
            results = self.llm.generate(prompts, self.params(**options), use_tqdm=False)
        return [result.outputs[0] for result in results], sum(map(bool, passes))


@pytest.fixture
def start(tiny, daemon, monkeypatch):
    monkeypatch.setenv("MASKD_TARGET", daemon.target)
    stock = CpuPlatform.check_and_update_config

    def started(is_async=False, variables=(), model=tiny, **options):
        def configure(config):
            stock(config)
            # The CPU platform turns it off, for want of anything to overlap.
            config.scheduler_config.async_scheduling = is_async

        monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(configure))
        for name, value in dict(variables).items():
            monkeypatch.setenv(f"MASKD_{name}", value)
        defaults = {
            "dtype": "float32",
            "enforce_eager": True,
            "max_model_len": 128,
            "max_num_seqs": 4,
        }
        defaults |= {
            "distributed_executor_backend": "uni",
            "num_gpu_blocks_override": 64,
            "block_size": 32,
        }
        defaults["scheduler_cls"] = f"{plugin.__name__}.Scheduler"
        engine = Engine(vllm.LLM(model, **defaults | options))
        stack.callback(engine.core.shutdown)
        KEPT.append(engine)
        return engine

    with contextlib.ExitStack() as stack:
        yield started


def tokens(outputs):
    for output in outputs:
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), SCHEMA)
    return [list(output.token_ids) for output in outputs]


@pytest.fixture(scope="module")
def without_spans():
    return {}


@pytest.fixture
def plain(start, without_spans, monkeypatch):
    """The tokens and passes with spans turned off."""
    if not without_spans:
        outputs, passes = start(variables={"SPANS": "false"}).generate()
        without_spans.update(tokens=tokens(outputs), passes=passes)
        monkeypatch.delenv("MASKD_SPANS")
        assert len({tuple(row) for row in without_spans["tokens"]}) == len(PROMPTS)
    return without_spans


@pytest.mark.parametrize(("is_async", "share"), [(False, 0.5), (True, 0.65)])
def test_spans_skip_passes_and_change_no_token(start, plain, daemon, is_async, share):
    engine = start(is_async, {"DRAFTS": "false"})
    assert (engine.core.batch_queue is not None) == is_async
    assert getattr(engine.scheduler, "use_v2_model_runner", True) == INTERPRETED
    steps = _metrics.counts["steps"]
    outputs, passes = engine.generate()
    assert tokens(outputs) == plain["tokens"]
    assert passes <= share * plain["passes"]
    assert _metrics.counts["steps"] - steps <= passes + len(PROMPTS)
    eventually(lambda: daemon.open_sequences() == 0)


@pytest.mark.skipif(not INTERPRETED, reason="0.32 gets no drafts")
@pytest.mark.parametrize("schedule", ["waiting", "ahead"])
def test_drafts_skip_passes_with_log_probabilities_too(start, plain, schedule, monkeypatch):
    if schedule == "ahead":
        monkeypatch.setattr(_drafts, "_MAX_GUESSING_REQUESTS", 0)
    engine, counts = start(True), []
    for _ in range(2):
        outputs, passes = engine.generate(logprobs=1)
        assert tokens(outputs) == plain["tokens"]
        assert [len(output.logprobs) for output in outputs] == list(map(len, plain["tokens"]))
        counts.append(passes)
        learn(engine.scheduler._maskd.client)
    assert (counts[-1] < counts[0]) == (schedule == "waiting")
    assert counts[-1] < plain["passes"] / 2


@pytest.mark.skipif(not INTERPRETED, reason="0.32 gets no drafts")
def test_sampling_keeps_its_distribution_when_a_draft_is_likely_wrong(start):
    engine = start(True, max_num_seqs=16)
    red, blue = (engine.llm.get_tokenizer().encode(text)[0] for text in "RB")
    schema, bias = {"enum": ["R", "B"]}, {red: 100, blue: 100}
    for _ in range(3):
        engine.generate(["x"] * 8, schema=schema, logit_bias=bias | {blue: 0})
        learn(engine.scheduler._maskd.client)
    # Hot enough that the random model hardly matters, and the two come equally often.
    before = _metrics.counts["draft_tokens_proposed"]
    params = [engine.params(schema, temperature=2, seed=n, logit_bias=bias) for n in range(32)]
    drafted = engine.llm.generate(["x"] * 32, params, use_tqdm=False)
    assert _metrics.counts["draft_tokens_proposed"] > before
    engine.scheduler._drafts.on = False
    undrafted = engine.llm.generate(["x"] * 32, params, use_tqdm=False)
    reds = [sum("R" in r.outputs[0].text for r in results) for results in (drafted, undrafted)]
    assert abs(reds[0] - reds[1]) <= 8


def test_cached_states_change_no_token_and_need_no_daemon(start, plain, daemon):
    engine = start()
    for _ in range(2):
        assert tokens(engine.generate()[0]) == plain["tokens"]
        learn(engine.scheduler._maskd.client)
    steps = _metrics.counts["steps"]
    with daemon.frozen():
        assert tokens(engine.generate()[0]) == plain["tokens"]
    assert _metrics.counts["steps"] == steps


@pytest.mark.parametrize("is_async", [False, True])
def test_preemption_and_the_prefix_cache_change_no_token(start, plain, is_async):
    engine, preempted = start(is_async, num_gpu_blocks_override=5), []
    stock = engine.scheduler._preempt_request
    engine.scheduler._preempt_request = lambda *a, **k: preempted.append(1) or stock(*a, **k)
    assert tokens(engine.generate()[0]) == plain["tokens"]
    assert preempted


@pytest.mark.skipif(INTERPRETED, reason="a real model is slow beside the interpreter")
def test_an_extraction_takes_at_most_half_the_passes_of_stock_vllm(start):
    def passes(**options):
        engine = start(model=MODEL, **options)
        chat = [{"role": "user", "content": EXTRACTIONS[0]}]
        text = engine.llm.get_tokenizer().apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        )
        [output], count = engine.generate([text], schema=PERSON)
        jsonschema.validate(json.loads(output.text), PERSON)
        return count

    assert passes() <= passes(scheduler_cls=None) / 2


def test_draft_rows_have_the_layout_that_the_runner_expects(start):
    engine = start(True, {"DRAFTS": "false"})
    engine.llm.llm_engine.add_request("r", "x", engine.params(closed(a={"enum": [1, 2]})))
    [request] = engine.scheduler.requests.values()
    eventually(lambda: request.structured_output_request.grammar)
    scheduled = engine.scheduler.schedule()
    encode = engine.llm.get_tokenizer().encode
    engine.scheduler.num_spec_tokens = 4
    scheduled.scheduled_spec_decode_tokens[request.request_id] = [*encode('{"a'), -1]
    rows = pickle.loads(
        pickle.dumps(engine.scheduler.get_grammar_bitmask(scheduled))
    ).grammar_bitmask
    assert rows.shape == (4 if vllm.__version__.startswith("0.32") else 5, WIDTH // 32)
    for mask, token in zip(rows.masks, encode('{"a":'), strict=False):
        assert [t for t in range(WIDTH) if mask.allows(t)] == [token]


def test_a_reasoning_parser_decides_where_the_grammar_starts(start):
    engine = start(reasoning_parser="deepseek_r1")
    end = engine.llm.get_tokenizer().convert_tokens_to_ids("</think>")
    steps = _metrics.counts["steps"]
    [thinking], _ = engine.generate(["<think>"], max_tokens=6)
    assert "{" not in thinking.text
    assert _metrics.counts["steps"] == steps
    [answer], passes = engine.generate(["<think>"], logit_bias={end: 100})
    assert answer.token_ids[0] == end
    assert passes < len(tokens([answer])[0]) * 0.7


def test_a_token_that_ends_reasoning_is_masked_unless_the_grammar_starts_with_it(start):
    engine = start(reasoning_parser="qwen3")
    call = engine.llm.get_tokenizer().convert_tokens_to_ids("<tool_call>")
    options = {"max_tokens": 4, "logit_bias": {call: 100}}
    [thinking], _ = engine.generate(["<think>"], **options)
    assert thinking.finish_reason == "length" or not INTERPRETED
    assert call not in thinking.token_ids or not INTERPRETED
    structured = StructuredOutputsParams(choice=["<tool_call> yes"])
    params = vllm.SamplingParams(structured_outputs=structured, temperature=0, **options)
    [calling] = engine.llm.generate(["<think>"], params, use_tqdm=False)[0].outputs
    assert (calling.token_ids[0], calling.finish_reason) == (call, "stop")


@pytest.mark.skipif(INTERPRETED, reason="both versions wrap it alike")
def test_it_starts_with_mistrals_tekken_tokenizer(start, tiny, tmp_path):
    shutil.copy(
        resources.files("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json"
    )
    config = transformers.AutoConfig.from_pretrained(tiny, vocab_size=131_072)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    outputs, passes = start(model=str(tmp_path), tokenizer_mode="mistral").generate(PROMPTS[:1])
    assert passes < len(tokens(outputs)[0]) * 0.7


@pytest.mark.parametrize("is_async", [False, True])
def test_steering_completes_an_output_and_reports_length(start, is_async):
    engine = start(is_async, {"STEER": "true"}, reasoning_parser="deepseek_r1")
    story = {"schema": closed(story={"type": "string"}), "skip_special_tokens": False}
    [direct], _ = engine.generate(["</think>"], max_tokens=12, **story)
    assert json.loads(direct.text)["story"]
    assert (direct.finish_reason, len(direct.token_ids)) == ("length", 12)
    assert "steered" in direct.stop_reason

    end = engine.llm.get_tokenizer().convert_tokens_to_ids("</think>")
    [thought], _ = engine.generate(["<think>"], max_tokens=12, logit_bias={end: 100}, **story)
    assert json.loads(thought.text.removeprefix("</think>"))["story"]
    assert (thought.finish_reason, len(thought.token_ids)) == ("length", 12)

    [easy], _ = engine.generate(["</think>"], max_tokens=100)
    assert tokens([easy])
    [refused], _ = engine.generate(["</think>"], max_tokens=3)
    assert (refused.finish_reason, "shortest output" in refused.stop_reason) == ("error", True)


def test_a_requests_tenant_and_whitespace_reach_the_compile(start):
    engine = start()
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


@pytest.mark.parametrize("parser", ["hermes", "granite"])
def test_a_forced_call_is_constrained_though_its_tool_is_not_strict(start, parser):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    engine = start()
    tokenizer, client = engine.llm.get_tokenizer(), engine.scheduler._maskd.client
    schema = closed(a={"$ref": "#/$defs/bit"}, b={"const": 5})
    schema["$defs"] = {"bit": {"enum": [0, 1]}}
    named = {"type": "function", "function": {"name": "f"}}
    make = ParserManager.get_parser(tool_parser_name=parser, enable_auto_tools=True)
    call = {
        "hermes": '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>',
        "granite": '[{"name": "f", "parameters": %s}]',
    }[parser]

    def takes(text, **fields):
        tools = [named | {"function": {"name": "f", "parameters": copy.deepcopy(schema)}}]
        request = ChatCompletionRequest(model="m", messages=[], tools=tools, **fields)
        request = make(tokenizer, request.tools).adjust_request(request)
        params = vllm.SamplingParams(structured_outputs=request.extract_structured_outputs())
        service, config = engine.scheduler._maskd, engine.core.vllm_config
        with client.open(_requests.compile_for(service, config, params, "").result(), [2]) as seq:
            seq.accept([*tokenizer.encode(text), 2])
            return seq.error is None

    assert takes(call % '{"b": 5, "a": 1}', tool_choice="required")
    assert not takes(call % '{"b": 5, "a": 2}', tool_choice="required")
    if parser == "hermes":
        answer = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
        for text, is_taken in {call % '{"a": 0, "b": 5}': True, "7": True, "8": False}.items():
            assert takes(text, tool_choice="auto", response_format=answer) == is_taken
    else:
        assert takes('{"b": 5, "a": 1}', tool_choice=named)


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
    with pytest.raises(VLLMValidationError, match="not supported by xgrammar"):
        engine.generate(schema=REFUSED)


@pytest.mark.skipif(INTERPRETED, reason="vLLM's own mask kernel does not run in the interpreter")
def test_in_shadow_the_stock_backend_serves_and_maskd_counts(start, monkeypatch, daemon):
    from vllm.v1.structured_output import backend_xgrammar

    from maskd_client.engines.vllm import _front_end

    monkeypatch.setattr(backend_xgrammar, "validate_xgrammar_grammar", _front_end.stock_check)
    engine = start(variables=IMPATIENT | {"SHADOW": "true"})
    cases = {
        "agreed": {"enum": ["a", "b"]},
        # xgrammar reads oneOf as anyOf, and ignores what it does not know.
        "masked": {"oneOf": [{"const": 1}, {"enum": [1, 22222]}]},
        "refused": {"type": "boolean", "not": {}},
    }
    one = engine.llm.get_tokenizer().encode("1")[0]
    for verdict, schema in cases.items():
        [output], _ = engine.generate(["x"], schema=schema, logit_bias={one: 100})
        assert output.finish_reason == "stop"
        eventually(lambda v=verdict: _metrics.counts[f"shadowed:{v}"] == 1)
    with daemon.frozen():
        assert engine.generate(["x"], schema=cases["agreed"])[0][0].finish_reason == "stop"
        eventually(lambda: _metrics.counts["shadowed:unchecked"] == 1)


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


def test_speculative_decoding_changes_no_token(start, plain):
    """Last, since vLLM cannot start again in a process that has run numba."""
    if INTERPRETED:
        pytest.skip("the newer runner has no drafter that works on a CPU")
    speculation = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_max": 2,
        "prompt_lookup_min": 1,
    }
    engine, drafts = start(speculative_config=speculation), []
    stock = engine.scheduler.get_grammar_bitmask
    engine.scheduler.get_grammar_bitmask = lambda s: (
        drafts.extend(s.scheduled_spec_decode_tokens) or stock(s)
    )
    outputs, passes = engine.generate()
    assert tokens(outputs) == plain["tokens"]
    assert passes < plain["passes"]
    # Log-probabilities rule out appending, so spans then take the place of shorter drafts.
    outputs, passes = engine.generate(logprobs=1)
    assert tokens(outputs) == plain["tokens"]
    assert passes < 0.65 * plain["passes"]
    listed = closed(a={"type": "array", "items": {"enum": [1, 2]}, "minItems": 12, "maxItems": 12})
    jsonschema.validate(json.loads(engine.generate(PROMPTS[:1], schema=listed)[0][0].text), listed)
    assert drafts

"""Fixtures: vLLM's own engine core, schedulers and runners, here, with a small random model.

Where Triton is on, its interpreter lets the runner for GPUs work on the CPU. A random model's
output depends on every token before it, so a worker that missed a span would show.
"""

import contextlib
import json
import os
import types
from unittest import mock

import jsonschema
import pytest
import tokenizers
import torch
import transformers
from cases import MODEL, closed
from vllm_server import ENVIRONMENT

os.environ |= ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_TARGET_DEVICE": "cpu"}
os.environ["MASKD_TARGET"] = "unix:until-a-test-sets-it"
if INTERPRETED := os.environ.get("TRITON_INTERPRET") == "1":
    import quick_triton  # noqa: F401
    import triton.backends

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    driver = types.SimpleNamespace(is_active=lambda: True)
    triton.backends.backends["cpu"] = types.SimpleNamespace(driver=driver, compiler=None)

import vllm
from vllm.platforms.cpu import CpuPlatform
from vllm.sampling_params import StructuredOutputsParams

from maskd_client.engines import vllm as plugin

WIDTH = 2048
WORD = {"type": "string", "pattern": "^[a-z]{3,9}$"}
SCHEMA = closed(
    first_long_name=WORD, größe_des_zweiten={"enum": ["S", "XL"]}, and_the_last_one=WORD
)
PROMPTS = ["One two three", "A rather different and longer prompt", "Yes"]
# Collecting an old engine would tear down the process groups of the current one.
KEPT = []


@pytest.fixture(scope="session")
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

    # vLLM collects garbage at each start and end, which takes seconds and here frees nothing.
    with mock.patch("gc.collect"), contextlib.ExitStack() as stack:
        yield started


def tokens(outputs):
    for output in outputs:
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), SCHEMA)
    return [list(output.token_ids) for output in outputs]


@pytest.fixture(scope="session")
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

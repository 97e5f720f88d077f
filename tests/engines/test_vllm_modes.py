"""What each kind of deployment gets, by vLLM's own configuration, graph and warm-up functions."""

import importlib
import pickle
import re
import types
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
import triton
from vllm_core import INTERPRETED, PROMPTS, WIDTH, tokens

if not INTERPRETED:
    pytest.skip("0.32 gets no drafts", allow_module_level=True)

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_shapes
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.core.sched.output import GrammarOutput

from maskd_client._masks.mask import Only
from maskd_client.engines._serving.options import Options
from maskd_client.engines.vllm import _drafts, _modes, _scheduler, _worker

pytest_plugins = ["vllm_core"]

SIZES = {"vocab_size": WIDTH, "hidden_size": 128, "num_attention_heads": 2, "eos_token_id": 2}
SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "intermediate_size": 128}
EXPERTS = transformers.MixtralConfig(**SIZES, architectures=["MixtralForCausalLM"])
HYBRID = transformers.Lfm2Config(
    **SIZES,
    layer_types=["conv", "full_attention"],
    initializer_range=0.2,
    conv_dim=128,
    block_dim=128,
    block_ff_dim=128,
    architectures=["Lfm2ForCausalLM"],
)


@pytest.fixture
def configure(tiny, tmp_path):
    """vLLM's configuration for these arguments, with the graphs that a GPU would have."""
    load_general_plugins()
    stock = VllmConfig.__post_init__

    def configured(model=None, graphs="FULL_AND_PIECEWISE", **arguments):
        def as_on_a_gpu(config):
            stock(config)
            config.compilation_config.cudagraph_mode = CUDAGraphMode[graphs]

        if model is not None:
            model.save_pretrained(tmp_path)
        given = {"model": tiny if model is None else str(tmp_path), "tokenizer": tiny}
        given |= {"scheduler_cls": "maskd_client.engines.vllm.Scheduler", "max_model_len": 128}
        with mock.patch.object(VllmConfig, "__post_init__", as_on_a_gpu):
            return EngineArgs(**given | arguments).create_engine_config()

    return configured


def summary(config):
    scheduler = types.SimpleNamespace(
        vllm_config=config,
        use_pp=config.parallel_config.pipeline_parallel_size > 1,
        has_mamba_layers=config.model_config.is_hybrid,
        connector=None,
        return_sampling_mask=False,
        aux_output_connector=None,
    )
    no_drafts = _scheduler._why_no_drafts(config, Options.from_environment())
    return _scheduler._summary(config, no_drafts, _modes.why_no_appending(scheduler))


NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({}, "drafts of up to 8 tokens, with vLLM's look-up"),
        ({"graphs": "FULL_DECODE_ONLY"}, "drafts of up to 8"),
        ({"speculative_config": NGRAM}, "drafts of up to 4 tokens, with vLLM's ngram"),
        ({"model": HYBRID}, "appended spans, and no drafts because of a model with recurrent"),
        ({"model": HYBRID, "graphs": "FULL_DECODE_ONLY"}, "masks alone: .* decoding only"),
        (
            {"model": EXPERTS, "data_parallel_size": 2},
            "masks alone: .*over experts, .*over experts",
        ),
        ({"pipeline_parallel_size": 2}, "masks alone: .*pipeline"),
        ({"additional_config": {"decode_backend": "latency_specialized"}}, "appended .* kernels"),
    ],
)
def test_one_line_says_what_was_chosen_and_why(configure, arguments, said):
    config = configure(**arguments)
    assert re.match(f"maskd uses {said}", summary(config))
    assert (config.speculative_config is not None) == said.startswith("drafts")


@pytest.mark.parametrize("graphs", ["FULL_AND_PIECEWISE", "PIECEWISE"])
def test_a_backend_with_one_token_graphs_keeps_them(configure, graphs):
    support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    builder = CPUAttentionBackend.get_builder_cls()
    with mock.patch.object(builder, "get_cudagraph_support", return_value=support):
        config = configure(graphs=graphs)
    assert ("lose its full CUDA graphs" in summary(config)) == (graphs != "PIECEWISE")
    resolved = config.compilation_config.resolve_cudagraph_mode_and_sizes(
        support, "one token", config.uniform_decode_query_len
    )
    assert resolved.name == graphs


@pytest.mark.parametrize("has_trtllm", [False, True])
def test_flashinfer_gets_drafts_only_where_it_would_not_wait_for_the_gpu(configure, has_trtllm):
    with (
        mock.patch.object(CPUAttentionBackend, "get_name", return_value="FLASHINFER"),
        mock.patch("vllm.utils.flashinfer.supports_trtllm_attention", return_value=has_trtllm),
    ):
        assert (configure().speculative_config is not None) == has_trtllm


@pytest.mark.parametrize("max_num_seqs", [1, 4, 256])
def test_every_length_that_can_be_chosen_has_a_graph_and_so_has_none(configure, max_num_seqs):
    config = configure(max_num_seqs=max_num_seqs)
    config.compilation_config.max_cudagraph_capture_size = largest = 384
    lengths = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    shapes = decode_cudagraph_capture_shapes(range(1, 257), lengths, largest)
    for requests in range(1, max_num_seqs + 1):
        allowed = _drafts._lengths_for(config)._most_requests
        for length in [0, *(length for length, most in allowed.items() if requests <= most)]:
            assert (requests, 1 + length) in shapes


def test_the_warm_up_keeps_no_memory_for_drafts_that_no_pass_has(configure):
    from vllm.v1.worker.gpu import warmup

    _worker.install()
    config = configure(max_num_seqs=1024, max_num_batched_tokens=16384)
    runner = types.SimpleNamespace(vllm_config=config, max_num_tokens=16384)
    runner.speculative_config = config.speculative_config
    assert 1024 <= 9 * warmup._cap_num_warmup_reqs(runner, 1024, 10) < 1040
    assert warmup._cap_num_warmup_reqs(runner, 1024, 1) == 1024


def test_a_hybrid_model_that_is_given_drafts_has_one_length_as_mamba_asserts(configure):
    config = configure(HYBRID, speculative_config={"method": "maskd", "num_speculative_tokens": 3})
    assert list(config.get_decode_cudagraph_query_lens(4)) == [4]
    assert config.speculative_config.method == "ngram"


def test_batch_sharding_picks_masks_without_expanding_them():
    from vllm.v1.worker.gpu.sample import batch_shard

    masks = _worker.BatchMasks([Only(t, WIDTH) for t in range(6)], [2, 1, 3], 9, True)
    given = pickle.loads(pickle.dumps(GrammarOutput(["a", "b", "c"], masks)))
    local = batch_shard._shard_grammar_output(given, ["c", "x", "a"])
    assert local.structured_output_request_ids == ["a", "c"]
    assert [mask.token for mask in local.grammar_bitmask.masks] == [0, 1, 3, 4, 5]
    assert "array" not in vars(given.grammar_bitmask)
    assert batch_shard._shard_grammar_output(given, ["x"]) is None


def test_plain_requests_beside_a_draft_stay_decodes_and_tables_precede_the_cache(start):
    with mock.patch.object(_worker.engine_masks, "prepare") as prepare:
        engine = start(True)
        runner = engine.core.model_executor.driver_worker.model_runner
        runner._dummy_run = mock.Mock(side_effect=InterruptedError)
        with pytest.raises(InterruptedError):
            runner.profile_run()
    assert prepare.call_args.args[1:3] == (WIDTH, 4 * 9)
    assert "on_device" in vars(runner.maskd_drafter)

    stock, splits = runner.prepare_inputs, []

    def prepare_inputs(*args, **kwargs):
        batch = stock(*args, **kwargs)
        lengths = batch.num_scheduled_tokens
        metadata = types.SimpleNamespace(
            max_query_len=lengths.max(),
            num_reqs=len(lengths),
            num_actual_tokens=lengths.sum(),
            query_start_loc_cpu=torch.from_numpy(np.cumsum([0, *lengths])),
        )
        if not batch.is_prefilling_np.any():
            splits.append(split_decodes_and_prefills(metadata, 9, require_uniform=True)[1])
        return batch

    runner.prepare_inputs = prepare_inputs
    params = [engine.params(max_tokens=8), *[engine.params(None, max_tokens=5)] * 2]
    engine.llm.generate(PROMPTS, params, use_tqdm=False)
    assert set(splits) == {0}


def test_a_hybrid_model_gets_spans_that_change_no_token(start, tiny, tmp_path):
    # vLLM's linear attention asks Triton for its device when it is imported.
    driver = mock.Mock(**{"get_current_target.return_value.backend": "cpu"})
    with mock.patch.object(type(triton.runtime.driver), "active", driver):
        importlib.import_module("vllm.v1.worker.gpu.model_states.mamba_hybrid")
    torch.manual_seed(0)
    transformers.Lfm2ForCausalLM(HYBRID).save_pretrained(tmp_path)
    options = {"model": str(tmp_path), "tokenizer": tiny, "block_size": None}
    outputs, passes = start(True, {"WHITESPACE": "compact"}, **options).generate(PROMPTS[:1])
    want, plain_passes = start(True, {"SPANS": "false"}, **options).generate(PROMPTS[:1])
    assert outputs[0].token_ids == want[0].token_ids
    assert tokens(outputs)
    assert passes < 0.7 * plain_passes


def test_the_benchmarks_look_up_is_vllms(configure):
    from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

    from benchmarks.serving.drafters import Drafting

    config = configure(max_num_seqs=6)
    ours, slots = Drafting(config, "none", has_maskd=True), np.array([4, 0, 2, 5], np.int32)
    ours.history[:] = np.random.default_rng(0).integers(3, 7, ours.history.shape)
    ours.lengths[:] = [1, 2, 3, 20, 60, 128]
    batch = types.SimpleNamespace(num_reqs=4, idx_mapping_np=slots, idx_mapping=torch.tensor(slots))
    given = [None] * 4 + [torch.ones(4), None, ours.req_states.last_sampled_tokens] + [None] * 3
    theirs = NgramGPUSpeculator(config, torch.device("cpu"), ours.req_states)
    assert torch.equal(Drafting.propose(ours, batch, *given), theirs.propose(batch, *given))

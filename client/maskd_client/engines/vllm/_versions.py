"""What the plug-in needs of vLLM, and where its versions differ."""

from __future__ import annotations

import dataclasses
import re
from importlib.util import find_spec
from typing import Any

import vllm
import vllm.envs
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.structured_output import StructuredOutputManager

from maskd_client import UsageError
from maskd_client._transport.connection import logger
from maskd_client.engines._serving import hooks
from maskd_client.engines._serving.options import Options

TESTED = ("0.32", "0.35", "0.36")
_VERSION = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
# Newer versions pad each request's bitmask rows to the longest draft, and 0.32 packs them.
FIXED_STRIDE = "num_acceptable_drafts" not in {f.name for f in dataclasses.fields(GrammarOutput)}
HAS_CUSTOM_SPECULATORS = find_spec("vllm.v1.worker.gpu.spec_decode.speculator_config") is not None
HAS_OLDER_RUNNER = find_spec("vllm.v1.worker.gpu_model_runner") is not None
MASKS_REASONING_ENDS = hasattr(StructuredOutputManager, "_masked_reasoning_ends")

# Every name that the plug-in overrides or assigns, and the functions that it calls.
_HOOKS = {
    "vllm.v1.core.sched.scheduler": """
        Scheduler.schedule(...) Scheduler.shutdown() Scheduler._free_request(request,...)
        Scheduler._preempt_request(request,timestamp,drop_stale_output)
        Scheduler._handle_blocked_waiting_request(request)
        Scheduler.get_grammar_bitmask(scheduler_output)
        Scheduler.update_from_output(scheduler_output,model_runner_output)
        Scheduler._update_request_with_output(request,new_token_ids,...)
        Scheduler.update_draft_token_ids(draft_token_ids)
        Scheduler.update_draft_token_ids_in_output(draft_token_ids,scheduler_output)
        Scheduler._update_after_schedule(scheduler_output) Scheduler.add_request(request)
        Scheduler.has_requests() Scheduler.dynamic_sd_lookup Scheduler.current_step
        Scheduler.reset_preempted_req_ids Scheduler.running Scheduler.num_spec_tokens
    """,
    "vllm.v1.core.sched.async_scheduler": "AsyncScheduler",
    "vllm.v1.core.sched.output": """
        GrammarOutput(structured_output_request_ids,grammar_bitmask)
        NewRequestData.from_request(request,block_ids,prefill_token_ids)
        NewRequestData.num_computed_tokens CachedRequestData.req_ids
        CachedRequestData.new_block_ids CachedRequestData.num_computed_tokens
        CachedRequestData.num_output_tokens
    """,
    "vllm.v1.core.kv_cache_manager": "KVCacheManager.get_block_ids(request_id)",
    "vllm.v1.request": """
        Request.append_output_token_ids(token_ids) RequestStatus.RUNNING Request.stop_reason
        Request.spec_token_ids Request.next_decode_eligible_step Request.num_output_placeholders
        Request.num_stale_output_tokens Request.drop_stale_output Request.num_in_flight_tokens
        Request.client_index Request.cache_salt
    """,
    "vllm.v1.engine": """
        EngineCoreOutputs.outputs EngineCoreOutput.finish_reason EngineCoreOutput.stop_reason
        EngineCoreOutput.new_token_ids
    """,
    "vllm.sampling_params": """
        SamplingParams.bad_words_token_ids SamplingParams.allowed_token_ids
        SamplingParams.logit_bias SamplingParams.sampling_type SamplingType.RANDOM_SEED
        SamplingParams.extra_args
    """,
    "vllm.v1.structured_output.request": """
        StructuredOutputRequest(params) StructuredOutputRequest.grammar
        StructuredOutputRequest.reasoning_ended StructuredOutputRequest.reasoning_parser_kwargs
    """,
    "vllm.v1.worker.worker_base": "WorkerWrapperBase.init_device()",
    "vllm.v1.structured_output": """
        StructuredOutputManager.grammar_init(request)
        StructuredOutputManager._get_constraint_bounds(request,spec_tokens,spec_tokens_committed)
        StructuredOutputManager.grammar_bitmask(requests,structured_output_request_ids,...)
    """,
    "vllm.v1.structured_output.backend_types": """
        StructuredOutputGrammar.accept_tokens(request_id,tokens)
        StructuredOutputGrammar.validate_tokens(tokens) StructuredOutputGrammar.is_terminated()
        StructuredOutputGrammar.rollback StructuredOutputGrammar.fill_bitmask
        StructuredOutputGrammar.reset
    """,
    "vllm.v1.structured_output.backend_xgrammar": "validate_xgrammar_grammar(sampling_params)",
    "vllm.v1.structured_output.utils": "strip_speculative_padding grammar_is_likely_lark",
    "vllm.v1.engine.async_llm": "AsyncLLM.generate(prompt,sampling_params,request_id,...)",
    "vllm.v1.engine.llm_engine": "LLMEngine.add_request(request_id,prompt,params,...)",
    "vllm.v1.engine.output_processor": (
        "RequestState._new_completion_output(token_ids,finish_reason,stop_reason)"
    ),
    "vllm.v1.engine.input_processor": """
        InputProcessor.__init__(vllm_config,...) InputProcessor._validate_params(params,...)
    """,
    "vllm.parser.abstract_parser": """
        DelegatingParser Parser.adjust_request(request) Parser.tool_strict_level
        Parser.parse_delta(delta_text,delta_token_ids,request,prompt_token_ids,finished)
        Parser.tool_parser Parser.tool_parser_cls Parser.model_tokenizer
    """,
    "vllm.parser.parser_manager": "ParserManager.get_parser(tool_parser_name,...)",
    "vllm.tool_parsers.abstract_tool_parser": (
        "ToolParser.supports_required_and_named ToolParser.structural_tag_model"
    ),
    "vllm.tool_parsers.utils": "get_function_tools(tools)",
    "vllm.tool_parsers.tool_strict_level": "ToolStrictLevel.PARAMETER",
    "vllm.envs": "VLLM_ENFORCE_STRICT_TOOL_CALLING",
    "vllm.entrypoints.generate.base.protocol": """
        DeltaMessage.tool_calls DeltaMessage.content DeltaMessage.reasoning DeltaToolCall.id
        DeltaToolCall.type DeltaFunctionCall.name DeltaFunctionCall.arguments
    """,
    "vllm.entrypoints.generate.beam_search.offline": (
        "BeamSearchOfflineMixin._init_beam_search_structured_output(...)"
    ),
    "vllm.entrypoints.openai.chat_completion.protocol": """
        ChatCompletionRequest.to_beam_search_params(...) ChatCompletionRequest.structured_outputs
        ChatCompletionRequest.extract_structured_outputs() ChatCompletionRequest.response_format
        ChatCompletionRequest._grammar_from_parser ChatCompletionRequest.to_sampling_params(...)
    """,
    "vllm.entrypoints.openai.completion.protocol": """
        CompletionRequest.to_beam_search_params(...) CompletionRequest.extract_structured_outputs()
        CompletionRequest.to_sampling_params(...)
    """,
    "vllm.entrypoints.openai.responses.protocol": """
        ResponsesRequest.extract_structured_outputs() ResponsesRequest.structured_outputs
        ResponsesRequest.text ResponsesRequest.to_sampling_params(...)
    """,
    "vllm.exceptions": "GracefulHTTPError VLLMValidationError",
    "vllm.ray.ray_env": "DEFAULT_ENV_VAR_PREFIXES",
}
# These import GPU code, so only the scheduler's process checks them.
_WORKER_HOOKS = {
    "vllm.v1.worker.gpu.structured_outputs": (
        "StructuredOutputsWorker.apply_grammar_bitmask"
        "(logits,input_batch,grammar_req_ids,grammar_bitmask)"
    ),
    "vllm.v1.worker.gpu.model_runner": "GPUModelRunner.profile_run(...) ",
    "vllm.v1.worker.gpu.sample.batch_shard": "_shard_grammar_output(grammar_output,...)",
}
if MASKS_REASONING_ENDS:
    _HOOKS["vllm.v1.structured_output"] += "StructuredOutputManager._masked_reasoning_ends(request)"
if HAS_OLDER_RUNNER:
    _HOOKS["vllm.v1.core.sched.output"] += "CachedRequestData.all_token_ids "
    _WORKER_HOOKS["vllm.v1.worker.gpu_model_runner"] = (
        "apply_grammar_bitmask(scheduler_output,grammar_output,input_batch,logits) "
        "GPUModelRunner._update_states(scheduler_output) GPUModelRunner.profile_run(...)"
    )
else:
    _WORKER_HOOKS["vllm.v1.worker.cpu.structured_outputs"] = (
        "CPUStructuredOutputsWorker.apply_grammar_bitmask"
    )
if HAS_CUSTOM_SPECULATORS:
    _HOOKS["vllm.engine.arg_utils"] = """
        EngineArgs.create_engine_config(...) EngineArgs.spec_method EngineArgs.speculative_config
    """
    _HOOKS["vllm.config"] = """
        SpeculativeConfig.num_speculative_tokens_per_batch_size SpeculativeConfig.prompt_lookup_min
        SpeculativeConfig.prompt_lookup_max
        VllmConfig.get_decode_cudagraph_query_lens(decode_query_len)
    """
    _HOOKS["vllm.config.compilation"] = "decode_cudagraph_capture_max_tokens(config)"
    _HOOKS["vllm.v1.core.sched.output"] += "SchedulerOutput.num_spec_tokens_to_schedule "
    _HOOKS["vllm.sampling_params"] += "BeamSearchParams.configure_logprobs(sampling_params,config)"
    _HOOKS["vllm.v1.worker.gpu.spec_decode.ngram.config"] = """
        NgramSpeculatorConfig.configure(spec) NgramSpeculatorConfig.prefer_dense_token_history
    """
    _WORKER_HOOKS["vllm.v1.worker.gpu.model_runner"] += """
        GPUModelRunner.prepare_inputs(...) GPUModelRunner.req_states GPUModelRunner.speculator
        GPUModelRunner.sample(hidden_states,input_batch,grammar_output)
    """
    _WORKER_HOOKS["vllm.v1.worker.gpu.spec_decode.speculator"] = (
        "BaseSpeculator.add_request(req_index,new_req_data) BaseSpeculator.propose(input_batch,"
        "attn_metadata,slot_mappings,last_hidden_states,aux_hidden_states,num_sampled,num_rejected,"
        "last_sampled,...)"
    )
    _WORKER_HOOKS["vllm.v1.worker.gpu.spec_decode.ngram.speculator"] = (
        "NgramGPUSpeculator.req_states"
    )
    _WORKER_HOOKS["vllm.v1.worker.gpu.states"] = """
        RequestState.all_token_ids RequestState.total_len RequestState.last_sampled_tokens
    """
    _WORKER_HOOKS["vllm.v1.worker.gpu.warmup"] = (
        "_cap_num_warmup_reqs(model_runner,num_reqs,num_tokens_per_req)"
    )
# By version and not by presence, or a renamed one would pass for an older version's.
if _VERSION >= (0, 33):
    _HOOKS["vllm.entrypoints.openai.responses.protocol"] += (
        "ResponsesRequest._parser_structured_outputs"
    )
if _VERSION >= (0, 35):
    _HOOKS["vllm.v1.request"] += "Request.num_output_placeholder_steps"
if _VERSION >= (0, 36):
    _HOOKS["vllm.v1.engine"] += "EngineCoreOutputs.packed_logprobs"
    _HOOKS["vllm.v1.outputs"] = """
        LogprobsLists(logprob_token_ids,logprobs,sampled_token_ranks,cu_num_generated_tokens)
        LogprobsLists.slice_request(req_idx)
    """


def check(with_workers: bool = False) -> None:
    hooks.require(
        "vLLM", vllm.__version__, TESTED, _HOOKS | (_WORKER_HOOKS if with_workers else {})
    )


def check_config(config: Any, options: Options) -> None:
    backend = config.structured_outputs_config.backend
    problems = {
        f"leave the structured outputs backend at auto or xgrammar, not {backend}": (
            backend not in ("auto", "xgrammar") and not options.shadow
        ),
        "external_launcher runs a scheduler per rank, and a lost daemon would make them diverge": (
            config.parallel_config.distributed_executor_backend == "external_launcher"
        ),
        "MASKD_TRANSPORT=cuda_ipc needs the GPU in the scheduler's process": (
            options.transport == "cuda_ipc"
        ),
        "it needs a tokenizer": config.model_config.skip_tokenizer_init,
        "diffusion models have a scheduler of their own": config.model_config.is_diffusion,
    }
    for problem, found in problems.items():
        if found:
            raise UsageError(f"maskd cannot serve this vLLM: {problem}")
    if getattr(vllm.envs, "VLLM_USE_RUST_FRONTEND", False):
        logger.warning(
            "vLLM's Rust front end bypasses maskd's check of a request. Outputs are still valid, "
            "but a refused grammar ends its request with an error, not a 400, and only strict "
            "tools are constrained"
        )


def stock_scheduler(config: Any) -> type:
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    kind: type = AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler
    return kind

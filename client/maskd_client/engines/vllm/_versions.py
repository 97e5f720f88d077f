"""What the plug-in needs of vLLM, and where its versions differ."""

from __future__ import annotations

from typing import Any

import vllm

from maskd_client import UsageError
from maskd_client.engines._serving import hooks
from maskd_client.engines._serving.options import Options

TESTED = ("0.32", "0.35")
# 0.35 gives every request as many mask rows as the longest draft needs. 0.32 packs them.
FIXED_STRIDE = not vllm.__version__.startswith("0.32")

_HOOKS = {
    "vllm.v1.core.sched.scheduler": (
        "Scheduler.get_grammar_bitmask Scheduler._update_request_with_output "
        "Scheduler._free_request Scheduler.update_draft_token_ids_in_output"
    ),
    "vllm.v1.structured_output": (
        "StructuredOutputManager.grammar_init StructuredOutputManager._get_constraint_bounds"
    ),
    "vllm.v1.structured_output.backend_xgrammar": "validate_xgrammar_grammar",
    "vllm.parser.abstract_parser": "DelegatingParser.adjust_request",
    "vllm.tool_parsers.structural_tag_registry": "resolve_tool_strictness",
    "vllm.v1.engine.async_llm": "AsyncLLM.generate",
    "vllm.v1.engine.llm_engine": "LLMEngine.add_request",
    "vllm.v1.engine.output_processor": "RequestState._new_completion_output",
    "vllm.v1.engine.input_processor": "InputProcessor",
}


def check() -> None:
    hooks.require("vLLM", vllm.__version__, TESTED, _HOOKS)


def check_config(config: Any, options: Options) -> None:
    backend = config.structured_outputs_config.backend
    problems = {
        f"leave the structured outputs backend at auto or xgrammar, not {backend}": (
            backend not in ("auto", "xgrammar") and not options.shadow
        ),
        "external_launcher runs a scheduler per rank, and a lost daemon would part them": (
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


def stock_scheduler(config: Any) -> type:
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    kind: type = AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler
    return kind

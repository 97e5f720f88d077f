"""vLLM's engine core and async scheduler in this process, kept at a constant load."""

import copy
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import transformers
import vllm
from vllm.platforms.cpu import CpuPlatform
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.serving.device import PROMPT_TOKENS, Device

_IDLE_SECONDS = 0.0002
_ids = map(str, itertools.count())
_configure = CpuPlatform.check_and_update_config


class Request(NamedTuple):
    schema: str
    document: list[int]


class Figures(NamedTuple):
    tokens_per_second: float
    tokens_per_pass: float
    device_busy: float


def save_model(folder: str) -> None:
    """vLLM needs one beside the tokenizer to start. It never runs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1)
    config.eos_token_id, config.num_attention_heads = tokenizer.eos_token_id, 1
    config.hidden_size = config.intermediate_size = config.head_dim = 64
    config.num_key_value_heads = 1
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def _configure_as_for_a_gpu(config: Any) -> None:
    _configure(config)
    config.scheduler_config.async_scheduling = True


class Engine:
    def __init__(self, model: str, scheduler: str | None = None) -> None:
        CpuPlatform.check_and_update_config = staticmethod(_configure_as_for_a_gpu)
        self._llm = vllm.LLM(
            model,
            scheduler_cls=scheduler,
            distributed_executor_backend="uni",
            dtype="float32",
            enforce_eager=True,
            enable_prefix_caching=False,
            max_model_len=512,
            max_num_seqs=256,
            max_num_batched_tokens=8192,
            block_size=32,
            num_gpu_blocks_override=4200,
        )
        # By backend, the requests that did not yield their documents.
        self.failures: Counter[str | None] = Counter()
        front_end = self._llm.llm_engine
        self._core, self._device = front_end.engine_core.engine_core, Device()
        self._core.model_executor.execute_model = self._device.execute_model
        self._core.model_executor.sample_tokens = self._device.sample_tokens
        # The front end is another process in a server, so its work is done once.
        self._template = front_end.input_processor.process_inputs(
            "",
            {"type": "token", "prompt_token_ids": [100] * PROMPT_TOKENS},
            vllm.SamplingParams(temperature=0, max_tokens=450),
            ("generate",),
        )

    def serve(
        self, requests: Iterator[Request], backend: str | None, load: int, seconds: float
    ) -> Figures:
        """Keeps `load` requests in flight until the time or the requests run out."""
        device, outputs = self._device, dict[str, list[int]]()
        device.busy_seconds, device.rows, tokens = 0, 0, 0
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            for request in itertools.islice(requests, load - len(outputs)):
                outputs[self._add(request, backend)] = []
            if len(outputs) < load:
                break
            tokens += self._step(outputs, backend)
        figures = Figures(tokens / elapsed, tokens / device.rows, device.busy_seconds / elapsed)
        while outputs or self._core.batch_queue:
            self._step(outputs, backend)
        device.documents.clear()
        return figures

    def _add(self, request: Request, backend: str | None) -> str:
        added = copy.copy(self._template)
        key = added.request_id = next(_ids)
        params = added.sampling_params = copy.copy(added.sampling_params)
        if backend is not None:
            params.structured_outputs = StructuredOutputsParams(json=request.schema)
            params.structured_outputs._backend = backend
        self._device.documents[key] = request.document
        self._core.add_request(*self._core.preprocess_add_request(added))
        return key

    def _step(self, outputs: dict[str, list[int]], backend: str | None) -> int:
        """Returns how many tokens came out."""
        by_client, has_run = self._core.step_fn()
        self._core.post_step(has_run)
        if not has_run and not self._core.batch_queue:
            time.sleep(_IDLE_SECONDS)
        count = 0
        for output in by_client[0].outputs if by_client else ():
            key = output.request_id
            outputs[key] += output.new_token_ids
            count += len(output.new_token_ids)
            if output.finished and outputs.pop(key) != self._device.documents[key]:
                self.failures[backend] += 1
        return count

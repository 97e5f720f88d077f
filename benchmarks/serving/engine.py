"""vLLM's engine core and async scheduler in this process, kept at a constant load."""

import copy
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers
import vllm
from vllm.platforms.cpu import CpuPlatform
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import FinishReason

from benchmarks.serving.device import Device, Recorded
from benchmarks.serving.drafters import LOOK_UP_TOKENS, MODEL_TOKENS

_IDLE_SECONDS = 0.0002
_MAX_SETTLING_SECONDS = 40
_MAX_LENGTH = 16384
_ids = map(str, itertools.count())
_configure = CpuPlatform.check_and_update_config


class Figures(NamedTuple):
    tokens_per_second: float
    tokens_per_pass: float
    draft_positions: float
    device_busy: float


def save_model(tokenizer_folder: Path, folder: str) -> None:
    """vLLM needs one beside the tokenizer to start. It never runs."""
    transformers.utils.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1)
    config.eos_token_id, config.num_attention_heads = tokenizer.eos_token_id, 1
    config.hidden_size = config.intermediate_size = config.head_dim = 64
    config.num_key_value_heads, config.max_position_embeddings = 1, _MAX_LENGTH
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def _configure_as_for_a_gpu(config: Any) -> None:
    _configure(config)
    config.scheduler_config.async_scheduling = True


class Engine:
    def __init__(self, model: str, drafter: str, has_maskd: bool) -> None:
        CpuPlatform.check_and_update_config = staticmethod(_configure_as_for_a_gpu)
        # To the scheduler, one drafter is like another.
        length = {"lookup": LOOK_UP_TOKENS, "model": MODEL_TOKENS}.get(drafter)
        self._llm = vllm.LLM(
            model,
            scheduler_cls="maskd_client.engines.vllm.Scheduler" if has_maskd else None,
            speculative_config=length and {"method": "ngram", "num_speculative_tokens": length},
            distributed_executor_backend="uni",
            dtype="float32",
            enforce_eager=True,
            enable_prefix_caching=False,
            max_model_len=_MAX_LENGTH,
            max_num_seqs=256,
            max_num_batched_tokens=2 * _MAX_LENGTH,
            block_size=128,
            num_gpu_blocks_override=6000,
        )
        self._has_maskd, self._failed = has_maskd, 0
        front_end = self._llm.llm_engine
        self._core = front_end.engine_core.engine_core
        self.device = Device(self._core.vllm_config, drafter, has_maskd)
        for name in ("execute_model", "sample_tokens", "take_draft_token_ids"):
            setattr(self._core.model_executor, name, getattr(self.device, name))
        # By request id: what it must write, and what it has written.
        self._outputs: dict[str, tuple[list[int], list[int]]] = {}
        # The front end is another process in a server, so its work is done once.
        self._template = front_end.input_processor.process_inputs(
            "",
            {"type": "token", "prompt_token_ids": [100]},
            vllm.SamplingParams(temperature=0, max_tokens=2000),
            ("generate",),
        )

    def serve(
        self, requests: Iterator[Recorded], backend: str | None, load: int, seconds: float
    ) -> Figures:
        """Keeps `load` requests in flight for this long. Raises if an output is wrong."""
        device, tokens, began = self.device, 0, time.perf_counter()
        device.busy_seconds, device.rows, device.positions = 0, 0, 0
        while (elapsed := time.perf_counter() - began) < seconds:
            for request in itertools.islice(requests, load - len(self._outputs)):
                self._add(request, backend)
            if not self._outputs:
                if seconds < math.inf:
                    print(
                        f"At {load} requests the traffic ran out early, which lowers that figure."
                    )
                break
            tokens += self._step()
        rows, busy = max(1, device.rows), device.busy_seconds / elapsed
        figures = Figures(tokens / elapsed, tokens / rows, device.positions / rows, busy)
        while self._outputs or self._core.batch_queue:
            self._step()
        if self._failed:
            print(f"At {load} requests, vLLM's {backend} backend failed {self._failed} of them.")
        self._failed = 0
        return figures

    def settle(self) -> None:
        """Waits for the states that the warm-up asked for, as it has for xgrammar's tables."""
        if self._has_maskd:
            self._core.scheduler._maskd.client._session.fetcher.settle(_MAX_SETTLING_SECONDS)

    def _add(self, request: Recorded, backend: str | None) -> None:
        added = copy.copy(self._template)
        added.request_id, added.prompt_token_ids = next(_ids), request.prompt
        params = added.sampling_params = copy.copy(added.sampling_params)
        if backend is not None and request.constraint is not None:
            params.structured_outputs = StructuredOutputsParams(**request.constraint)
            params.structured_outputs._backend = backend
        self.device.expect(added.request_id, request)
        self._outputs[added.request_id] = request.output, []
        self._core.add_request(*self._core.preprocess_add_request(added))

    def _step(self) -> int:
        """Returns how many tokens came out."""
        by_client, has_run = self._core.step_fn()
        self._core.post_step(has_run)
        if not has_run and not self._core.batch_queue:
            time.sleep(_IDLE_SECONDS)
        count = 0
        for output in by_client[0].outputs if by_client else ():
            recorded, written = self._outputs[output.request_id]
            written += output.new_token_ids
            count += len(output.new_token_ids)
            if output.finished and self._outputs.pop(output.request_id) and written != recorded:
                # vLLM has other versions of the libraries than those that the traffic was tried on.
                if self._has_maskd or output.finish_reason is not FinishReason.ERROR:
                    raise SystemExit(f"A request did not write its recorded output: {output}")
                self._failed += 1
        return count

"""Running any number of prompts under one grammar. One prompt's failure spares the others."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pydantic

import maskd_client as mc
from maskd_client.engines._local import result as engine

MAX_TOKENS = 1024
BATCH_SIZE = 16

# Prompts are encoded this many batches at a time.
_WINDOW = 32


@dataclass
class Result(engine.Result):
    """An engine's result, with the output as a value. That is None if `error` is set."""

    value: Any = None


@dataclass
class Runner:
    client: mc.Client
    model: Any
    grammar: mc.Grammar
    encode: Callable[[Any], list[int]]
    parse: Callable[[str], Any]
    batch_size: int
    max_tokens: int
    # For the engine's `generate`.
    options: dict[str, Any]
    on_result: Callable[[int, Result], None]
    _lost: mc.MaskdError | None = None

    def run(self, prompts: Iterable[Any]) -> None:
        """Calls `on_result` once for each prompt, in the order in which they end."""
        numbered = enumerate(prompts)
        while window := list(itertools.islice(numbered, _WINDOW * self.batch_size)):
            by_limit = defaultdict[int, dict[int, list[int]]](dict)
            for index, prompt in window:
                try:
                    ids = self.encode(prompt)
                    limit = self._limit(len(ids))
                except mc.UsageError as error:
                    self._fail(index, error)
                else:
                    by_limit[limit][index] = ids
            for limit, waiting in by_limit.items():
                # Longest first: similar lengths share a batch, and a lack of memory shows at once.
                self._run_all(dict(sorted(waiting.items(), key=lambda item: -len(item[1]))), limit)

    def _limit(self, length: int) -> int:
        if not length:
            raise mc.UsageError("the prompt is empty")
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if context is None or (room := int(context) - length) >= self.max_tokens:
            return self.max_tokens
        if room <= 0:
            raise mc.UsageError(f"the prompt has {length} tokens, and the model takes {context}")
        # Rounded down by less than an eighth, so that prompts of similar length share a batch.
        return room - room % (1 << max(0, room.bit_length() - 4))

    def _run_all(self, waiting: dict[int, list[int]], limit: int) -> None:
        import torch

        size, error = self.batch_size, self._lost
        while waiting and error is None:
            try:
                self._generate(waiting, limit, size)
            except torch.cuda.OutOfMemoryError:
                if size == 1:
                    del waiting[index := next(iter(waiting))]
                    self._fail(index, mc.UsageError("the device has no memory for this prompt"))
                size = size // 2 or self.batch_size
            except mc.DaemonUnavailable as lost:
                # Every later prompt would fail in the same way, each after a long wait.
                error = self._lost = lost
            except mc.GrammarError as refusal:
                if limit == self.max_tokens:
                    raise
                # Steering cannot finish in the room that these prompts leave.
                error = refusal
        for index in waiting:
            self._fail(index, error)

    def _generate(self, waiting: dict[int, list[int]], limit: int, size: int) -> None:
        from maskd_client.engines.transformers import generate

        indexes = list(waiting)

        def finish(place: int, result: engine.Result) -> None:
            if isinstance(result.error, mc.DaemonUnavailable):
                raise result.error
            del waiting[indexes[place]]
            self.on_result(indexes[place], self._with_value(Result(**vars(result))))

        generate(
            self.client,
            self.model,
            list(waiting.values()),
            self.grammar,
            batch_size=size,
            max_new_tokens=limit,
            on_result=finish,
            **self.options,
        )

    def _with_value(self, result: Result) -> Result:
        if result.error is not None:
            return result
        if result.finish_reason != "stop" and not result.steered:
            result.error = mc.ValidationFailed(
                f"the output is incomplete after {len(result.tokens)} tokens; "
                "raise max_tokens, or pass steer=True"
            )
            return result
        try:
            result.value = self.parse(result.text)
        # A validator is the caller's own code.
        except Exception as error:
            result.finish_reason, result.error = "error", mc.ValidationFailed(_explain(error))
            result.error.__cause__ = error
        return result

    def _fail(self, index: int, error: mc.MaskdError | None) -> None:
        self.on_result(index, Result(finish_reason="error", error=error))


def _explain(error: Exception) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return f"reading the output raised {error!r}"
    faults = (f"{'.'.join(map(str, e['loc'])) or 'the value'}: {e['msg']}" for e in error.errors())
    return f"the output is no valid {error.title}: {'; '.join(faults)}"


def decoding(temperature: float | None) -> dict[str, Any]:
    """Greedy without a temperature, whatever the model's own defaults say."""
    if not temperature:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": float(temperature)}

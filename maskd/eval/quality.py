"""What a constraint does to a model's answers: the same tasks, decoded in three ways."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import maskd_client as mc
from maskd.eval.tasks import Task
from maskd.grammar.schema.validator import validator_for
from maskd_client.engines.transformers import Result, _scoring, generate

MODES = ("prompt-only", "constrained", "reason-then-constrain")

# The task comes last, since a small model repeats a schema that it has just read.
_FORMAT = "Give your final answer as JSON that fits this schema: {schema}\n\n{prompt}"
_THINK_FIRST = "\nFirst explain your reasoning step by step. Then write {marker} and the JSON."
# For a 95% interval.
_Z = 1.96


class Outcome(NamedTuple):
    text: str
    reasoning: str
    correct: bool
    valid: bool
    truncated: bool
    removed_mass: float
    forward_passes: int
    seconds: float


class Runner(NamedTuple):
    client: mc.Client
    model: Any
    encode: Callable[[str], list[int]]
    max_tokens: int
    steer: bool
    reasoning: mc.Reasoning

    def run(
        self, mode: str, tasks: Sequence[Task], grammars: list[mc.Grammar]
    ) -> Iterator[Outcome]:
        """One batch, decoded greedily."""
        reasoning = self.reasoning if mode == "reason-then-constrain" else None
        masks = [None if mode == "prompt-only" else grammar for grammar in grammars]
        prompts = [self.encode(_prompt(task, reasoning)) for task in tasks]
        began = time.perf_counter()
        results = generate(
            self.client,
            self.model,
            prompts,
            masks,
            reasoning=reasoning,
            steer=self.steer,
            max_new_tokens=self.max_tokens,
            do_sample=False,
        )
        seconds = (time.perf_counter() - began) / len(tasks)
        for task, prompt, grammar, result in zip(tasks, prompts, masks, results, strict=True):
            if isinstance(result.error, mc.DaemonError):
                raise result.error
            if grammar is not None and result.error is None:
                # Pressure is measured here and not in `generate`, so that its extra pass is not
                # timed.
                limit = self.max_tokens if self.steer else None
                seq = self.client.open(grammar, max_tokens=limit, reasoning=reasoning)
                logits = _scoring.logits_for(self.model, prompt, result.tokens)
                result.pressure = _scoring.pressure_on(self.client, seq, logits, result.tokens)
            yield judge(task, result, seconds)


def judge(task: Task, result: Result, seconds: float) -> Outcome:
    """Only a whole output is valid, but a right answer counts wherever it stands in one."""
    validator = validator_for(task.schema)
    try:
        valid = validator.is_valid(_DECODER.decode(result.text))
    except ValueError:
        valid = False
    answers = [value for value in _values_in(result.text) if validator.is_valid(value)]
    is_expected = validator_for({"const": task.expected}).is_valid
    return Outcome(
        result.text,
        result.reasoning,
        correct=bool(answers) and is_expected(answers[-1]),
        valid=valid,
        truncated=result.finish_reason == "length" and not result.steered,
        removed_mass=result.removed_mass or 0.0,
        forward_passes=result.forward_passes,
        seconds=seconds,
    )


def summarize(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Shares and means per task."""
    count = len(outcomes)
    means = {name: sum(getattr(o, name) for o in outcomes) / count for name in Outcome._fields[2:]}
    accuracy = means.pop("correct")
    return {"tasks": count, "accuracy": accuracy, "interval": interval(accuracy, count), **means}


def interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's, which holds for few tasks and for shares near 0 or 1."""
    middle = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (middle - spread) / scale), min(1.0, (middle + spread) / scale)


def _prompt(task: Task, reasoning: mc.Reasoning | None) -> str:
    text = _FORMAT.format(prompt=task.prompt, schema=json.dumps(task.schema, ensure_ascii=False))
    if reasoning is None:
        return text
    return text + _THINK_FIRST.format(marker=json.dumps(reasoning.marker))


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def _values_in(text: str) -> Iterator[Any]:
    start = 0
    while start < len(text):
        end = start + 1
        with contextlib.suppress(ValueError):
            value, end = _DECODER.raw_decode(text, start)
            yield value
        start = end

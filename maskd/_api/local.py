"""A transformers model in this process."""

import dataclasses
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import maskd_client as mc
from maskd._api import confidence
from maskd._api.confidence import END, Position, Token
from maskd._api.outputs import Output
from maskd._api.result import Result
from maskd._api.runner import Finish, Request, failure
from maskd._api.settings import Settings
from maskd_client.engines import transformers as engine
from maskd_client.engines._local.prompts import hugging_face_encoder
from maskd_client.engines.transformers._scoring import likeliest

# Prompts are encoded this many batches at a time.
_WINDOW = 32
# How many tokens of each position a confidence is worked out from.
_TOKENS_WEIGHED = 128

ONLY_IN_THE_ENGINE = {"on_result", "on_tokens", "streamer", "num_return_sequences"}
ONLY_IN_THE_ENGINE |= {"max_length", "stop_strings", "top_logprobs", "seeds"}

_Waiting = dict[int, tuple[Request, list[int]]]


def option_names() -> set[str]:
    """What the engine and `model.generate` take."""
    functions = engine.generate, transformers.GenerationMixin.generate
    names = {name for each in functions for name in inspect.signature(each).parameters}
    names |= {*vars(transformers.GenerationConfig()), "assistant_tokenizer"}
    names -= {"self", "client", "model", "prompts", "spec", "options", "inputs", "kwargs"}
    return {name for name in names if not name.startswith("_")}


@dataclasses.dataclass
class LocalModel:
    """Raises UsageError for a variable that the chat template does not have."""

    client: mc.Client
    model: Any
    tokenizer: Any
    grammar: mc.Grammar
    output: Output
    settings: Settings
    _lost: mc.MaskdError | None = None

    def __post_init__(self) -> None:
        variables = self.settings.template_variables
        template = getattr(self.tokenizer, "chat_template", True)
        for name, value in variables.items():
            # A model that cannot think does as it is told.
            if name not in str(template) and (name, value) != ("enable_thinking", False):
                raise mc.UsageError(f"the model's chat template has no option {name}")
        self.encoder = hugging_face_encoder(self.tokenizer, variables)
        self.chats = bool(template) and not self.settings.raw

    def as_text(self, text: str) -> str:
        return str(self.encoder.as_text(text))

    def run(self, requests: Iterator[Request], finish: Finish) -> None:
        while window := list(itertools.islice(requests, _WINDOW * self.settings.batch_size)):
            by_limit = defaultdict[int, list[tuple[Request, list[int]]]](list)
            for request in window:
                try:
                    ids = self.encoder.ids(request.prompt, self.settings.raw)
                    by_limit[self._limit(len(ids))].append((request, ids))
                except mc.UsageError as error:
                    finish(request, failure(error))
            for limit, waiting in by_limit.items():
                # Longest first: similar lengths share a batch, and a lack of memory shows at once.
                waiting.sort(key=lambda each: -len(each[1]))
                self._run_all(dict(enumerate(waiting)), limit, finish)

    def _limit(self, length: int) -> int:
        if not length:
            raise mc.UsageError("the prompt is empty")
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if context is None or (room := int(context) - length) >= self.settings.max_tokens:
            return self.settings.max_tokens
        if room <= 0:
            raise mc.UsageError(f"the prompt has {length} tokens, and the model takes {context}")
        # Rounded down by less than an eighth, so that prompts of similar length share a batch.
        return room - room % (1 << max(0, room.bit_length() - 4))

    def _run_all(self, waiting: _Waiting, limit: int, finish: Finish) -> None:
        size, error = self.settings.batch_size, self._lost
        while waiting and error is None:
            try:
                self._generate(waiting, limit, size, finish)
            except torch.cuda.OutOfMemoryError:
                if size == 1:
                    request, _ = waiting.pop(next(iter(waiting)))
                    lack = mc.UsageError("the device has no memory for this prompt")
                    finish(request, failure(lack))
                size = size // 2 or self.settings.batch_size
            except mc.DaemonUnavailable as lost:
                # Every later prompt would fail in the same way, each after a long wait.
                error = self._lost = lost
            except mc.GrammarError as refusal:
                if limit == self.settings.max_tokens:
                    raise
                # Steering cannot finish in the room that these prompts leave.
                error = refusal
        for request, _ in waiting.values():
            assert error is not None
            finish(request, failure(error))

    def _generate(self, waiting: _Waiting, limit: int, size: int, finish: Finish) -> None:
        keys, settings = list(waiting), self.settings

        def ended(place: int, given: engine.Result) -> None:
            if isinstance(given.error, mc.DaemonUnavailable):
                raise given.error
            (request, ids), result = waiting[keys[place]], Result(**vars(given))
            if settings.confidence and result._is_complete:
                self._rate(result, ids, limit)
            result.top_logprobs = None
            del waiting[keys[place]]
            finish(request, result)

        seeds = [request.seed for request, _ in waiting.values() if request.seed is not None]
        engine.generate(
            self.client,
            self.model,
            [ids for _, ids in waiting.values()],
            self.grammar,
            batch_size=size,
            max_new_tokens=limit,
            steer=settings.steer,
            seeds=seeds or None,
            top_logprobs=_TOKENS_WEIGHED if settings.confidence else 0,
            on_result=ended,
            **self._sampling() | settings.others,
        )

    def _sampling(self) -> dict[str, Any]:
        """Greedy without a temperature, whatever the model's own defaults say."""
        heat, others = self.settings.temperature, self.settings.others
        options = {"do_sample": True, "temperature": float(heat)} if heat else {"do_sample": False}
        configs = self.model.generation_config, others.get("generation_config")
        # transformers would keep only the 50 likeliest tokens.
        is_unset = all(getattr(config, "top_k", None) is None for config in configs)
        return options | ({"top_k": 0} if is_unset and others.get("do_sample", heat) else {})

    def _rate(self, result: Result, prompt: list[int], limit: int) -> None:
        def tokens(logprobs: dict[int, float]) -> list[Token]:
            return [Token(self._spelling(t), math.exp(each), t) for t, each in logprobs.items()]

        @torch.no_grad()
        def follow(count: int, path: list[Token], _: list[bytes]) -> list[Token]:
            written = result.tokens[:count] + [token.id for token in path]
            budget = limit if self.settings.steer else None
            reasoning = self.settings.others.get("reasoning")
            with self.client.open(self.grammar, max_tokens=budget, reasoning=reasoning) as seq:
                seq.accept(written)
                step = self.client.step([seq])
                ids = torch.tensor([prompt + written], device=self.model.device)
                takes = inspect.signature(self.model.forward).parameters
                last = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
                logits = self.model(input_ids=ids, **last).logits[:, -1].float()
                step.apply(logits)
                if seq.error is not None:
                    raise seq.error
            result.forward_passes += 1
            return tokens(likeliest(logits[0], _TOKENS_WEIGHED))

        pairs = zip(result.tokens, result.top_logprobs or (), strict=True)
        positions = [Position(self._spelling(token), tokens(top)) for token, top in pairs]
        confidence.rate(result, self.output, positions, follow)

    def _spelling(self, token: int) -> bytes:
        known = self.client.vocabulary.tokens
        return END if token in self.client.stop_tokens or token >= len(known) else known[token]

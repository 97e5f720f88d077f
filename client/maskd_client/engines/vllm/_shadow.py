"""Shadow mode: vLLM's own backend serves, and maskd says what it would have done."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.v1.structured_output.request import StructuredOutputRequest

import maskd_client as mc
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines._serving.shadow.judge import SWITCHED, Case, Judge
from maskd_client.engines.vllm import _relay, _requests, _sampling

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as _Base
else:
    _Base = object

logger = init_logger("vllm.maskd")

_FIELDS = (*_requests.KINDS, "disable_any_whitespace")
_OF_REASONING = ("reasoning_ended", "reasoning_parser_kwargs")


def switched(given: Any, from_start: bool = False) -> dict[str, Any]:
    """A constraint as plain data. With `from_start`, it holds the reasoning too."""
    found = {"constraint": given and {name: getattr(given, name) for name in _FIELDS}}
    return found | ({"reasoning_ended": True} if from_start else {})


def marked(params: Any, arguments: Mapping[str, Any]) -> Any:
    """A copy that carries the switch's constraint, since vLLM rewrites its own for its backend.

    `arguments` are those of the engine's `generate`.
    """
    extra = getattr(params, "extra_args", None) or {}
    found = extra.get(SWITCHED)
    if not isinstance(found, dict):
        found = switched(getattr(params, "structured_outputs", None))
        if not found["constraint"]:
            return params
    params, reasoning = copy.copy(params), {name: arguments.get(name) for name in _OF_REASONING}
    # The caller may use its own again.
    params.structured_outputs = copy.copy(params.structured_outputs)
    params.extra_args = {**extra, SWITCHED: reasoning | found}
    return params


class Shadow(_Base):  # type: ignore[misc]
    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(**arguments)
        _relay.send()
        width = self.vllm_config.model_config.get_vocab_size()
        self._maskd = Service(options, self.structured_output_manager.tokenizer, width)
        self._judge = Judge(self._maskd, logger)
        self._has_custom_processors = _sampling.has_custom_processors(self.vllm_config)

    def shutdown(self) -> None:
        super().shutdown()
        self._maskd.close()

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        params = request.sampling_params
        found = params and (params.extra_args or {}).get(SWITCHED)
        if isinstance(found, dict) and (found.get("constraint") or found.get("refusal")):
            self._judge.submit(self._case(request, found))
        return super()._free_request(request, *args, **kwargs)

    def _case(self, request: Any, found: dict[str, Any]) -> Case:
        params, config, options = request.sampling_params, self.vllm_config, self._maskd.options
        constraint = found.get("constraint")
        fields = constraint if isinstance(constraint, dict) else {}
        given = SimpleNamespace(**{name: fields.get(name) for name in _FIELDS})

        def spec_for(options: Options) -> mc.Spec:
            if found.get("refusal"):
                raise mc.GrammarError("the request's tool parser would refuse it")
            return _requests.spec_for(config, given)(options)

        output = list(request.output_token_ids)
        return Case(
            request.request_id,
            _requests.sender_of(options, params, request.cache_salt, given),
            spec_for,
            params.extra_args,
            request.cache_salt,
            output,
            partial(self._end_of_reasoning, found, request.prompt_token_ids or [], output),
            frozenset(params.all_stop_token_ids),
            min(request.max_tokens, self.max_model_len - request.num_prompt_tokens),
            not (self._has_custom_processors or _sampling.can_ban(params)),
        )

    def _end_of_reasoning(self, found: dict[str, Any], prompt: list[int], output: list[int]) -> int:
        """Asks vLLM as its scheduler would have. The real request may have no constraint."""
        tokens = list(prompt)
        twin = SimpleNamespace(
            structured_output_request=StructuredOutputRequest(
                None, **{name: found.get(name) for name in _OF_REASONING}
            ),
            prompt_token_ids=prompt,
            all_token_ids=tokens,
            _all_token_ids=tokens,
        )
        for index, token in enumerate(output):
            tokens.append(token)
            start, masked = self.structured_output_manager._get_constraint_bounds(
                twin, [token], True
            )
            if masked <= 1:
                return int(index + start)
        return len(output)

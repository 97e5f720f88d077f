"""`generate`: reading its options, and choosing whether it can jump."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from maskd_client import Client, Grammar, Reasoning, UsageError
from maskd_client._api.drafts import integers
from maskd_client.engines._local.prompts import Prompt, hugging_face_encoder, is_chat, token_ids
from maskd_client.engines._local.result import OnResult, OnTokens, Result, complete
from maskd_client.engines.transformers import _scoring
from maskd_client.engines.transformers._feeder import has_plain_cache
from maskd_client.engines.transformers._jump import JumpLoop, MaskGoesHere
from maskd_client.engines.transformers._masking import Grammars, OutputSettings, compile_all
from maskd_client.engines.transformers._packed import can_pack
from maskd_client.engines.transformers._stock import generate_with_masks

# transformers' own default of 20 would cut nearly every document short.
DEFAULT_MAX_NEW_TOKENS = 1024

# The jump-forward loop gives processors one output at a time, and runs no beam search or second
# model.
_NOT_WITH_JUMPS = (
    "assistant_early_exit",
    "dola_layers",
    "encoder_no_repeat_ngram_size",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "speculation_type",
    "token_healing",
    "watermarking_config",
)
_NEUTRAL_AT_ONE = ("encoder_repetition_penalty", "guidance_scale", "num_beams")
_KNOWN_TO_THE_LOOP = {
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}


def generate(
    client: Client,
    model: Any,
    prompts: Iterable[Prompt],
    spec: Grammars,
    *,
    jump: bool = True,
    reasoning: Reasoning | None = None,
    steer: bool = False,
    logprobs: bool = False,
    pressure: bool = False,
    on_tokens: OnTokens | None = None,
    batch_size: int | None = None,
    on_result: OnResult | None = None,
    seeds: list[int] | None = None,
    top_logprobs: int = 0,
    **options: Any,
) -> list[Result]:
    """Generates from a causal language model, appending forced spans without forward passes.

    `prompts` are strings or chats, which get the chat template, or lists of token ids. `spec`
    is one grammar, or a list with one per prompt (None is unconstrained). `options` are those of
    `model.generate`, `streamer` included. There is one result per prompt, or
    `num_return_sequences` in a row.

    `reasoning` leaves each output free until a marker. `steer` completes it within the limit
    on new tokens, or raises GrammarError. `logprobs`, `output_scores` or `output_logits` fills
    `Result.logprobs`. `pressure` fills `Result.pressure`, by one more pass that is not counted.
    `on_tokens(index, tokens, forced)` sees each output as it grows, and `on_result(index,
    result)` as it ends. `batch_size` bounds the prompts that run at a time. `top_logprobs=N`
    fills `Result.top_logprobs`. With `seeds`, one per output, sampling leaves
    torch's global generator as it is.

    With `jump=False`, beams, an assistant, or any option that the jumping loop does not
    know, the stock loop runs under the same masks, one pass per token.
    """
    tokenizer = client._tokenizer if options.get("tokenizer") is None else options["tokenizer"]
    prompts = [prompts] if isinstance(prompts, str) or is_chat(prompts) else prompts  # type: ignore[list-item]
    prompt_ids = token_ids(prompts, lambda: hugging_face_encoder(tokenizer))
    if not all(prompt_ids):
        raise UsageError("a prompt needs at least one token")
    if model.config.is_encoder_decoder:
        raise UsageError("generate takes a decoder-only model; use LogitsProcessor for this one")
    if batch_size is not None and (batch_size < 1 or options.get("streamer") is not None):
        raise UsageError("batch_size must be positive, and does not go with a streamer")
    grammars = compile_all(client, spec, steer)
    if not isinstance(spec, list | tuple):
        grammars *= len(prompt_ids)
    if len(grammars) != len(prompt_ids):
        raise UsageError(f"there are {len(grammars)} grammars for {len(prompt_ids)} prompts")
    if not prompt_ids:
        return []

    config = _effective_config(model, options)
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name):
            raise UsageError(f"generate does not support {name}; use LogitsProcessor instead")
    logprobs = bool(logprobs or config.output_scores or config.output_logits)
    can_jump = jump and _can_jump(model, config, options)
    packs = can_jump and batch_size is not None and len(prompt_ids) > 1 and can_pack(model)
    results: dict[int, Result] = {}
    count = len(prompt_ids) * (config.num_return_sequences or 1)
    if seeds is not None and len(seeds) != count:
        raise UsageError(f"there are {len(seeds)} seeds for {count} outputs")

    def run(prompts: list[list[int]], grammars: list[Grammar | None]) -> None:
        first, given = len(results), _complete_options(client, model, prompts, config, options)
        limit = given.get("max_new_tokens") or config.max_new_tokens
        limit = limit or config.max_length - given["input_ids"].shape[1]
        settings = OutputSettings(given["eos_token_id"], limit if steer else None, reasoning)
        top, own_seeds = _scoring.TopLogprobs(top_logprobs), seeds and seeds[first:]
        after_mask = [top] if top_logprobs else []

        def grow(index: int, tokens: list[int], forced: bool) -> None:
            if on_tokens is not None:
                on_tokens(first + index, tokens, forced)

        def finish(index: int, result: Result) -> None:
            prompt = index // (config.num_return_sequences or 1)
            grammar, lacks_logprobs = grammars[prompt], logprobs and not can_jump
            complete(result, client, settings.stop_tokens, reasoning if grammar else None)
            if top_logprobs:
                result.top_logprobs = top.take(given["input_ids"][prompt].tolist(), result.tokens)
            if lacks_logprobs or pressure:
                logits = _scoring.logits_for(model, prompts[prompt], result.tokens)
            if lacks_logprobs:
                result.logprobs = _scoring.logprobs_of(logits, result.tokens)
                result.forward_passes += 1
            if pressure and result.error is None:
                seq = settings.open(client, grammar) if grammar else None
                result.pressure = _scoring.pressure_on(client, seq, logits, result.tokens)
            results[first + index] = result
            if on_result is not None:
                on_result(first + index, result)

        if can_jump:
            streamer, slots = given.pop("streamer", None), batch_size if packs else None
            loop = JumpLoop(
                client,
                prompts,
                grammars,
                settings,
                logprobs,
                streamer,
                grow,
                finish,
                slots,
                own_seeds,
            )
            given["logits_processor"].extend([MaskGoesHere(), *after_mask])
            _run_loop(model, loop, config, given)
        else:
            ended = generate_with_masks(
                client, model, grammars, settings, grow, given, after_mask, own_seeds
            )
            for index, result in enumerate(ended):
                finish(index, result)

    size = len(prompt_ids) if packs or batch_size is None else batch_size
    for start in range(0, len(prompt_ids), size):
        run(prompt_ids[start : start + size], grammars[start : start + size])
    return [results[index] for index in range(len(results))]


def _run_loop(model: Any, loop: JumpLoop, config: Any, options: dict[str, Any]) -> None:
    _move_stop_strings(config, options)
    try:
        model.generate(**options, custom_generate=loop.run)
    finally:
        if loop.streamer is not None:
            loop.streamer.end()


def default_limit(model: Any, prompt_length: int) -> int:
    context = getattr(model.config, "max_position_embeddings", None)
    room = DEFAULT_MAX_NEW_TOKENS if context is None else max(1, context - prompt_length)
    return min(DEFAULT_MAX_NEW_TOKENS, room)


def _effective_config(model: Any, options: dict[str, Any]) -> Any:
    config = copy.deepcopy(model.generation_config)
    if given := options.get("generation_config"):
        config.update(**{k: v for k, v in given.to_dict().items() if v is not None})
    for name, value in options.items():
        if hasattr(config, name):
            setattr(config, name, value)
    return config


def _can_jump(model: Any, config: Any, options: dict[str, Any]) -> bool:
    given = {name for name, value in options.items() if value is not None}
    return (
        all(hasattr(config, name) for name in given - _KNOWN_TO_THE_LOOP)
        and not any(getattr(config, name, None) for name in _NOT_WITH_JUMPS)
        and all(getattr(config, name, None) in (None, 1) for name in _NEUTRAL_AT_ONE)
        and config.use_cache is not False
        and config.cache_implementation in (None, "dynamic", "hybrid")
        and has_plain_cache(model)
    )


def _complete_options(
    client: Client, model: Any, prompts: list[list[int]], config: Any, options: dict[str, Any]
) -> dict[str, Any]:
    eos = config.eos_token_id
    stop_tokens = set(integers([eos] if isinstance(eos, int) else () if eos is None else eos))
    if options.get("eos_token_id") is None:
        stop_tokens.update(client.stop_tokens)
    pad = config.pad_token_id if config.pad_token_id is not None else min(stop_tokens)
    width = max(map(len, prompts))
    padded = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
    attention = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

    processors = transformers.LogitsProcessorList(options.get("logits_processor") or ())
    options = options | {
        "input_ids": torch.tensor(padded, device=model.device),
        "attention_mask": torch.tensor(attention, device=model.device),
        "eos_token_id": sorted(stop_tokens),
        "pad_token_id": pad,
        "logits_processor": processors,
        "return_dict_in_generate": False,
        "output_scores": False,
        "output_logits": False,
    }
    if config.max_new_tokens is None and config.max_length is None:
        options["max_new_tokens"] = default_limit(model, width)
    return options


def _move_stop_strings(config: Any, options: dict[str, Any]) -> None:
    """With a custom loop, transformers drops the tokenizer that its stop strings need."""
    tokenizer = options.pop("tokenizer", None)
    if config.stop_strings and tokenizer is not None:
        criteria = transformers.StoppingCriteriaList(options.get("stopping_criteria") or ())
        criteria.append(transformers.StopStringCriteria(tokenizer, config.stop_strings))
        options.update(stopping_criteria=criteria, stop_strings=None)

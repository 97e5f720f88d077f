"""`maskd.generate`: types in, values out."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, overload

import maskd_client as mc
from maskd._api.models import set_seed
from maskd._api.outputs import SCHEMA_OPTIONS, as_spec, read_output
from maskd._api.progress import counting
from maskd._api.reuse import kept
from maskd._api.runner import BATCH_SIZE, MAX_TOKENS, Result, Runner, decoding
from maskd_client.engines._local.prompts import hugging_face_encoder, is_chat

Chat = Sequence[Mapping[str, Any]]

_ONLY_IN_THE_ENGINE = {"on_result", "on_tokens", "streamer", "num_return_sequences"}
_ONLY_IN_THE_ENGINE |= {"max_length", "stop_strings"}


@overload
def generate(model: Any, prompts: str | Chat, output: Any, **options: Any) -> Result: ...
@overload
def generate(
    model: Any, prompts: Iterable[str | Chat], output: Any, **options: Any
) -> list[Result]: ...
def generate(
    model: Any,
    prompts: Any,
    output: Any,
    *,
    batch_size: int = BATCH_SIZE,
    max_tokens: int = MAX_TOKENS,
    temperature: float | None = None,
    seed: int | None = None,
    raw: bool = False,
    tokenizer: Any = None,
    target: str | None = None,
    backend: str = "auto",
    progress: bool | None = None,
    **options: Any,
) -> Result | list[Result]:
    """One `Result` for a string or a chat, or a list of them for a list of those.

    `model` is a hub name, a folder or a loaded transformers model. `output` is a type that
    pydantic takes, a JSON Schema or a `Spec`, and each result's `value` is an instance of it. An
    item that fails has its `error` set, and the others go on.

    Decoding is greedy without a `temperature`, and a `seed` makes sampling repeatable. `raw` leaves
    out the chat template. `target` is a running daemon; otherwise a private one is started, and
    used again by later calls. `progress` defaults to whether stderr is a terminal. Other options
    are those of `JsonSchema`, and of the transformers engine's `generate`.

    Raises GrammarError if the output cannot be enforced, and UsageError for a bad argument.
    """
    max_tokens = options.pop("max_new_tokens", max_tokens)
    _check(batch_size, max_tokens, temperature, seed, options)
    given = {name: options.pop(name) for name in SCHEMA_OPTIONS if name in options}
    wanted = read_output(as_spec(output, **given))
    is_one = isinstance(prompts, str) or is_chat(prompts)
    if not is_one and (isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable)):
        raise mc.UsageError(f"prompts is a string, a chat or a list of them, not {prompts!r:.60}")
    if not (prompts := [prompts] if is_one else list(prompts)):
        return []

    shows = sys.stderr is not None and sys.stderr.isatty() if progress is None else progress
    # The daemon starts first, so that it warms up while the model loads.
    address = target or kept().target()
    model, tokenizer = _load(model, tokenizer, shows)
    connection = kept().connection(address, model, tokenizer, is_private=not target)
    client = connection.client
    grammar = client.compile(wanted.spec, backend, steerable=bool(options.get("steer")))

    results: dict[int, Result] = {}
    with counting(len(prompts)) if shows and not is_one else contextlib.nullcontext() as count:

        def keep(index: int, result: Result) -> None:
            results[index] = result
            if count is not None:
                count(result.error is not None)

        encode = functools.partial(hugging_face_encoder(tokenizer).ids, raw=raw)
        options = decoding(temperature) | options
        set_seed(seed)
        Runner(
            client, model, grammar, encode, wanted.parse, batch_size, max_tokens, options, keep
        ).run(prompts)
    return results[0] if is_one else [results[index] for index in range(len(prompts))]


def _check(
    batch_size: Any, max_tokens: Any, temperature: Any, seed: Any, options: dict[str, Any]
) -> None:
    for name, value in (("batch_size", batch_size), ("max_tokens", max_tokens)):
        if not isinstance(value, int) or value < 1:
            raise mc.UsageError(f"{name} must be a positive whole number, not {value!r}")
    if temperature is not None and not (isinstance(temperature, Real) and float(temperature) >= 0):
        raise mc.UsageError(f"temperature must be 0 or more, not {temperature!r}")
    if not isinstance(seed, Integral | None):
        raise mc.UsageError(f"seed must be a whole number, not {seed!r}")
    for name in options.keys() & _ONLY_IN_THE_ENGINE:
        raise mc.UsageError(f"{name} is an option of maskd_client.engines.transformers.generate")


def _load(model: Any, tokenizer: Any, shows: bool) -> tuple[Any, Any]:
    def say(message: str) -> None:
        if shows:
            print(message, file=sys.stderr, flush=True)

    is_name = isinstance(model, str | os.PathLike)
    if not is_name and not hasattr(model, "generation_config"):
        raise mc.UsageError(f"model is a name or a transformers model, not {type(model).__name__}")
    name = os.fspath(model) if is_name else model.name_or_path
    if tokenizer is None:
        if not name:
            raise mc.UsageError("the model has no name to load a tokenizer by; pass tokenizer")
        tokenizer = kept().tokenizer(name, say)
    return kept().model(name, say) if is_name else model, tokenizer

"""`maskd.generate`: types in, values out."""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import maskd_client as mc
from maskd._api import runner
from maskd._api.models import TENANT, Checkpoint, Say, is_url
from maskd._api.outputs import SCHEMA_OPTIONS, Output, as_spec, read_output
from maskd._api.progress import counting
from maskd._api.result import Interrupted, Result
from maskd._api.reuse import kept
from maskd._api.settings import BATCH_SIZE, MAX_TOKENS, NAMES, Settings, refuse_unknown
from maskd_client.engines._local.prompts import is_chat

Chat = Sequence[Mapping[str, Any]]

_FOR_LOADING = ("revision", "dtype", "device")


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

    `model` is a hub name, a folder, a loaded transformers model, or a vLLM or SGLang server, by
    its URL or as an `openai.OpenAI` client. `output` is a type that pydantic takes, a JSON Schema
    or a `Spec`, and each result's `value` is an instance of it. An item that fails has its `error`
    set, and the others go on.

    Decoding is greedy without a `temperature`, and a `seed` makes sampling repeatable. `raw` leaves
    out the chat template. `target` is a running daemon; otherwise a private one is started, and
    used again by later calls. `progress` defaults to whether stderr is a terminal.

    `retries=N` asks again with a validator's message, and `confidence=True` rates each field.
    `enable_thinking` and `chat_template_kwargs` go to the chat template. `revision`, `dtype` and
    `device` say how to load a model, and `served_model` names one of a server's. Other options are
    those of `JsonSchema`, and of the transformers engine's `generate`.

    Raises GrammarError if the output cannot be enforced, and UsageError for a bad argument. Ctrl-C
    raises Interrupted, which has the results so far.
    """
    max_tokens = options.pop("max_new_tokens", max_tokens)
    wanted = read_output(as_spec(output, **_take(options, SCHEMA_OPTIONS)))
    loading, served = _take(options, _FOR_LOADING), options.pop("served_model", None)
    own = _take(options, NAMES)
    settings = Settings(
        batch_size, max_tokens, temperature, seed, raw, backend=backend, others=options, **own
    )
    is_one = isinstance(prompts, str) or is_chat(prompts)
    if not (prompts := [prompts] if is_one else _as_list(prompts)):
        return []

    shows = sys.stderr is not None and sys.stderr.isatty() if progress is None else progress

    def say(message: str) -> None:
        if shows:
            print(message, file=sys.stderr, flush=True)

    if is_url(model) or hasattr(model, "base_url"):
        _refuse(loading | {"tokenizer": tokenizer}, "is set where the server starts")
        opening = _on_a_server(model, served, target, wanted, settings)
    else:
        _refuse({"served_model": served}, "goes with a server")
        opening = _in_this_process(model, tokenizer, loading, target, wanted, settings, say)
    with opening as ready:
        results = _collect(ready, wanted, settings, prompts, shows and not is_one)
    return results[0] if is_one else results


def _take(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _refuse(options: dict[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise mc.UsageError(f"{name} {reason}")


def _as_list(prompts: Any) -> list[Any]:
    # Iterating over a table gives its columns, or their names.
    if hasattr(prompts, "columns") or hasattr(prompts, "column_names"):
        raise mc.UsageError(
            'prompts is a whole table; give one column of it, such as table["text"]'
        )
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise mc.UsageError(f"prompts is a string, a chat or a list of them, not {prompts!r:.60}")
    return list(prompts)


def _check_names(options: dict[str, Any], known: Iterable[str], where: str) -> None:
    own = [*inspect.signature(generate).parameters, *NAMES, *SCHEMA_OPTIONS, *_FOR_LOADING]
    refuse_unknown(options, {*own, "served_model", *known}, where)


def _collect(
    model: runner.Model, output: Output, settings: Settings, prompts: list[Any], shows: bool
) -> list[Result]:
    results: dict[int, Result] = {}
    try:
        with counting(len(prompts)) if shows else contextlib.nullcontext() as count:

            def keep(index: int, result: Result) -> None:
                results[index] = result
                if count is not None:
                    count(result.error is not None)

            runner.run(model, output, settings, enumerate(prompts), keep)
    except KeyboardInterrupt:
        stop = Interrupted(
            f"{len(results)} of {len(prompts)} prompts had ended. This exception has them as "
            "`results`; in a notebook, that is sys.last_value.results"
        )
        error = mc.MaskdError("the call was interrupted")
        stop.results = [results.get(n) or runner.failure(error) for n in range(len(prompts))]
        raise stop from None
    return [results[index] for index in range(len(prompts))]


@contextlib.contextmanager
def _on_a_server(
    given: Any, served: str | None, target: str | None, output: Output, settings: Settings
) -> Iterator[runner.Model]:
    from maskd._api import server

    _check_names(settings.others, server.OPTIONS, "with a server")
    with server.reach(given, served) as endpoint:
        address = (lambda: target) if target else kept().target
        with server.serving(endpoint, output, settings, address) as model:
            yield model


@contextlib.contextmanager
def _in_this_process(
    model: Any,
    tokenizer: Any,
    loading: dict[str, Any],
    target: str | None,
    output: Output,
    settings: Settings,
    say: Say,
) -> Iterator[runner.Model]:
    # The daemon starts first, so that it warms up while the libraries and the model load.
    address = target or kept().target()
    from maskd._api import local

    for name in settings.others.keys() & local.ONLY_IN_THE_ENGINE:
        raise mc.UsageError(f"{name} is an option of maskd_client.engines.transformers.generate")
    _check_names(settings.others, local.option_names(), "of maskd.generate")
    model, tokenizer = _load(model, tokenizer, loading, say)
    connection = kept().connection(address, model, tokenizer, is_private=not target)
    grammar = connection.client.compile(
        output.spec, settings.backend, steerable=bool(settings.steer), tenant=TENANT
    )
    try:
        yield local.LocalModel(connection.client, model, tokenizer, grammar, output, settings)
    except KeyboardInterrupt:
        # It may have been stopped in the middle of a step.
        kept().forget(connection)
        raise


def _load(model: Any, tokenizer: Any, loading: dict[str, Any], say: Say) -> tuple[Any, Any]:
    if isinstance(model, str | os.PathLike):
        source = Checkpoint(os.fspath(model), **loading)
        tokenizer = kept().tokenizer(source, say) if tokenizer is None else tokenizer
        return kept().model(source, say), tokenizer
    if not hasattr(model, "generation_config"):
        raise mc.UsageError(
            f"model is a name, a server or a transformers model, not {type(model).__name__}"
        )
    _refuse(loading, "goes with a model's name, not with one that is loaded already")
    if tokenizer is None and not model.name_or_path:
        raise mc.UsageError("the model has no name to load a tokenizer by; pass tokenizer")
    if tokenizer is None:
        tokenizer = kept().tokenizer(Checkpoint(model.name_or_path), say)
    return model, tokenizer

"""Hooks in SGLang's API server. In shadow mode they work on a copy of each request."""

from __future__ import annotations

import contextvars
import copy
from typing import Any

from maskd_client.engines._serving import senders
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.shadow.judge import SWITCHED
from maskd_client.engines.sglang import _requests, _tool_calls

connect = _tool_calls.connect

# The twin's result, or its error, until this task turns its request into sampling parameters.
_switched = contextvars.ContextVar[Any]("maskd_switched", default=None)


def constrain(stock: Any, chat: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_shadow():
        return _tool_calls.constrain(stock, chat, request, *args, **kwargs)
    _switched.set(None)
    if not chat._effective_tools(request):
        return stock(chat, request, *args, **kwargs)
    twin = request.model_copy(update={"tools": copy.deepcopy(request.tools)})
    twin.chat_template_kwargs = copy.deepcopy(request.chat_template_kwargs)
    result = stock(chat, request, *args, **kwargs)
    # With these, the chat template is not rendered again.
    twin.input_ids = result.prompt_ids if isinstance(result.prompt_ids, list) else None
    token = _requests.is_twin.set(True)
    try:
        _switched.set(_tool_calls.constrain(stock, chat, twin, *args, **kwargs))
    except Exception as error:
        _switched.set(error)
    finally:
        _requests.is_twin.reset(token)
    return result


def tighten(stock: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_shadow() and not _requests.is_twin.get():
        return stock(*args, **kwargs)
    return _tool_calls.tighten(stock, *args, **kwargs)


def add_names(stock: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    """Of a request, only its sampling parameters reach the scheduler."""
    params, switched = stock(owner, *args, **kwargs), _switched.get()
    _switched.set(None)
    found = _requests.constraint_in(params.get)
    more: dict[str, Any] = {}
    if switched is not None and "tool_call_constraint" in kwargs:
        try:
            if isinstance(switched, Exception):
                raise switched
            kwargs["tool_call_constraint"] = switched.tool_call_constraint
            more[SWITCHED] = _requests.constraint_in(stock(owner, *args, **kwargs).get)
        except Exception:
            more[SWITCHED] = {"refusal": True}
    if found or more.get(SWITCHED):
        # Completions are converted by their API's object, and the others by themselves.
        request = owner if hasattr(owner, "to_sampling_params") else args[0]
        params["custom_params"] = senders.with_name(params.get("custom_params"), request) | more
    return params


def _is_shadow() -> bool:
    return Options.from_environment().shadow

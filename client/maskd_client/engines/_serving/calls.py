"""Tool calls: which requests get a grammar built from their tools, and how it travels.

An engine's API server knows a request's tools, but its scheduler gets only a constraint. So the
tools travel in the place of a structural tag.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Mapping
from typing import Any

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._transport.connection import logger
from maskd_client.engines._serving.faults import lacks_format
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service

# What the engines read under `required`, for a parser that has no forced calls of its own.
PLAIN_JSON = "plain_json"

_KEY = "maskd_tools"
# These formats frame a whole turn, so their grammar does not wait for the end of reasoning.
_WITH_REASONING = ("openai", "gpt-oss", "muse", "muse_glimmer", "musespark", "inkling", "inkling2")
_START_UP_SECONDS = 10.0
_RETRY_SECONDS = 0.5


class ToolCalls:
    """The calls of one tool parser. Only the daemon knows which formats there are."""

    def __init__(self, service: Service, parser: str, format: str | None) -> None:
        """`format` is None where maskd's grammar cannot take the place of the engine's."""
        self._service, self._parser = service, parser
        # It is taken to exist until a daemon says otherwise, so that no call slips through.
        self.format = format
        if format is None:
            self._have_no_format()
            return
        asking = threading.Thread(target=self._ask, args=[format], name="maskd-format", daemon=True)
        asking.start()
        if service.is_connected:
            asking.join(_START_UP_SECONDS)

    def applies(self, is_asked_for: bool, extra: Mapping[str, Any] | None) -> bool:
        """Whether maskd has a say in a request's calls, which are else left to the engine.

        A request asks for valid calls by forcing one, or with a strict tool.
        """
        options = self._service.options
        # The compile reports a bad option.
        with contextlib.suppress(mc.UsageError):
            if not (is_asked_for or options.for_request(extra).auto_tools):
                return False
        if options.fallback and not self._service.is_connected:
            # The scheduler counts those that have a constraint of the engine's.
            _metrics.count("fallbacks", not is_asked_for)
            return False
        return True

    def format_for(self, template_options: Mapping[str, Any] | None) -> str | None:
        """K2 Horizon's chat template lets a request choose among three formats."""
        if self.format is None or self._parser != "k2_horizon":
            return self.format
        chosen = str((template_options or {}).get("tool_call_format", "xml"))
        return {"xml": self.format, "json": f"{self.format}_json"}.get(chosen)

    def _ask(self, format: str) -> None:
        probe = mc.Tools([{"name": "probe"}], format=format)
        while not self._service.is_closed:
            error = self._service.compile(lambda _: probe, may_steer=False).exception()
            if lacks_format(error):
                self._have_no_format()
            if not isinstance(error, mc.DaemonError):
                return
            time.sleep(_RETRY_SECONDS)

    def _have_no_format(self) -> None:
        self.format = None
        if self._parser:
            logger.warning(
                "maskd has no format for the tool parser %s, and enforces the constraint that the "
                "engine builds for it. Requests that get none have unconstrained calls, and are "
                "counted in maskd_client_unconstrained_total",
                self._parser,
            )


def count_unconstrained() -> None:
    _metrics.count("unconstrained:tool_parser")


def as_tag(
    tools: str, choice: Any, parallel: bool, format: str, answer: Any = None
) -> dict[str, Any]:
    """`answer` is the schema of a response format, or its text.

    Schemas stay text, so that the engines' checks of a tag do not walk through them.
    """
    text = answer if answer is None or isinstance(answer, str) else json.dumps(answer)
    with_reasoning = format.removeprefix("sglang:") in _WITH_REASONING
    return {_KEY: [tools, choice, parallel, format, text], "with_reasoning": with_reasoning}


def includes_reasoning(tag: str | None) -> bool:
    return tag is not None and is_ours(tag) and tag.endswith('"with_reasoning": true}')


def is_ours(tag: str | None) -> bool:
    return tag is not None and tag.startswith(f'{{"{_KEY}"')


def spec_of_tag(tag: str, options: Options, compact: bool = False) -> mc.Spec:
    """For a real structural tag, or one from `as_tag`. Raises GrammarError."""
    if not is_ours(tag):
        return mc.StructuralTag(tag, **options.for_schemas(compact, for_calls=True))
    try:
        tools, choice, parallel, format, answer = json.loads(tag)[_KEY]
    except (TypeError, ValueError, RecursionError) as error:
        raise mc.GrammarError(f"bad structural tag: {error}") from None
    return mc.Tools(
        tools,
        choice,
        parallel_tool_calls=parallel,
        format=format,
        response_format=answer and {"type": "json_schema", "schema": answer},
        # An answer's keys keep their order, so that reasoning comes before a conclusion.
        **options.for_schemas(compact, for_calls=not answer),
    )

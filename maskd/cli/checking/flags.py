"""Which options a text needs."""

import dataclasses
import itertools
from typing import Any

import maskd_client as mc
from maskd.cli.checking.trace import trace

_WIDEST = {
    "--whitespace flexible": ("whitespace", "flexible"),
    "--key-order any": ("key_order", "any"),
    "--extra-properties": ("extra_properties", True),
}


def flags_that_accept(client: mc.Client, spec: mc.Spec, backend: str, text: str) -> list[str]:
    """The fewest flags under which the grammar takes the text, or none if no flags help."""
    if not isinstance(spec, mc.JsonSchema | mc.Tools | mc.StructuralTag):
        return []

    def accepts(flags: tuple[str, ...]) -> bool:
        options: dict[str, Any] = dict(_WIDEST[flag] for flag in flags)
        try:
            grammar = client.compile(dataclasses.replace(spec, **options), backend)
            return bool(trace(client, grammar, text)["accepted"])
        except mc.GrammarError:
            return False

    if not accepts(tuple(_WIDEST)):
        return []
    fewer = (flags for count in (1, 2) for flags in itertools.combinations(_WIDEST, count))
    return list(next(filter(accepts, fewer), _WIDEST))

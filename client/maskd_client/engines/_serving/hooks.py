"""Checking, before anything is served, that an engine is one that a plug-in was made for."""

import importlib
import operator
from collections.abc import Collection, Mapping

from maskd_client import UsageError


def require(engine: str, version: str, tested: Collection[str], hooks: Mapping[str, str]) -> None:
    """`hooks` holds, by module, the dotted names in it, with spaces between."""
    if ".".join(version.split(".")[:2]) not in tested:
        raise UsageError(
            f"maskd's plug-in has been tested with {engine} {' and '.join(tested)}, not {version}"
        )
    for module, names in hooks.items():
        try:
            operator.attrgetter(*names.split())(importlib.import_module(module))
        except (ImportError, AttributeError) as error:
            raise UsageError(f"this {engine} lacks a hook that maskd needs: {error}") from error

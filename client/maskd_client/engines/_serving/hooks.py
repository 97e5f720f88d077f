"""Checking, before anything is served, that an engine has all that a plug-in relies on."""

import functools
import importlib
import inspect
from collections.abc import Collection, Mapping

from maskd_client import UsageError
from maskd_client._transport.connection import logger


def require(engine: str, version: str, tested: Collection[str], hooks: Mapping[str, str]) -> None:
    """`hooks` maps each module to the dotted names that it must have, separated by spaces.

    `name(a,b)` is a callable whose parameters begin with a and b. Any further ones need defaults,
    unless the list ends in `...`. `Class.name` may also be a field of the class's instances.
    """
    lacking = [
        problem
        for module, names in hooks.items()
        for name in names.split()
        if (problem := _problem(module, name))
    ]
    known = f"maskd's plug-in has been tested with {engine} {', '.join(tested)}"
    if lacking:
        raise UsageError(f"{known}, and cannot serve {version}: {'; '.join(lacking)}")
    if ".".join(version.split(".")[:2]) not in tested:
        logger.warning(
            "%s, not %s. Continuing, since it has every hook that is needed", known, version
        )


def _problem(module: str, hook: str) -> str | None:
    name, has_parameters, listed = hook.removesuffix(")").partition("(")
    *path, last = name.split(".")
    try:
        owner = functools.reduce(getattr, path, importlib.import_module(module))
        if not has_parameters and isinstance(owner, type) and _has_field(owner, last):
            return None
        found = getattr(owner, last)
    except (ImportError, AttributeError):
        return f"it lacks {module}.{name}"
    if not has_parameters:
        return None
    wanted = [each for each in listed.split(",") if each not in ("", "...")]
    given = [
        p for p in inspect.signature(found).parameters.values() if p.name not in ("self", "cls")
    ]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    more = [p for p in given[len(wanted) :] if p.default is p.empty and p.kind not in variadic]
    if [p.name for p in given[: len(wanted)]] == wanted and (not more or listed.endswith("...")):
        return None
    return f"{module}.{name} takes ({', '.join(p.name for p in given)}), not ({listed})"


def _has_field(kind: type, name: str) -> bool:
    """Whether the class declares it, or one of its methods uses it."""
    for base in kind.__mro__:
        methods = (inspect.unwrap(m) for m in vars(base).values() if inspect.isfunction(m))
        if name in inspect.get_annotations(base) or any(
            name in method.__code__.co_names for method in methods if inspect.isfunction(method)
        ):
            return True
    return False

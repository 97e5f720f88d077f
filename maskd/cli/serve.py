"""Run the daemon."""

import argparse
import asyncio
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from maskd.cli.errors import CommandError, positive_int
from maskd.server.settings import LOG_LEVELS, Settings


def _log_level(text: str) -> str:
    if text.lower() not in LOG_LEVELS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(LOG_LEVELS)}")
    return text.lower()


def _addresses(text: str) -> list[str]:
    return [address.strip() for address in text.split(",")]


def _reader(metavar: str) -> Callable[[str], Any]:
    """Values that an engine's variables have too are read as they are there."""
    # Imported late: child processes import this module too, and gRPC must stay out of them.
    from maskd_client.engines._serving import options

    def seconds(text: str) -> float:
        if not (value := options.read_seconds(text)):
            raise ValueError("must be above 0")
        return value

    readers: dict[str, Callable[[str], Any]] = {
        "": options.read_boolean,
        "ADDRESS": _addresses,
        "LEVEL": _log_level,
        "N": positive_int,
        "SECONDS": seconds,
        "SIZE": options.read_size,
    }

    def read(text: str) -> Any:
        try:
            return readers.get(metavar, str)(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} {error}") from None

    return read


# The flag at which each section of the help starts, and that section's title.
_SECTIONS = {"group": "access", "compile_timeout": "limits"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag can also be set by an environment variable, such as MASKD_CACHE_BYTES. "
        "The flag takes precedence."
    )
    defaults = Settings()
    add = parser.add_argument
    for setting in fields(Settings):
        name, metavar, text = setting.name, setting.metadata["metavar"], setting.metadata["help"]
        if name in _SECTIONS:
            add = parser.add_argument_group(_SECTIONS[name]).add_argument
        option, default = "--" + name.replace("_", "-"), getattr(defaults, name)
        if not metavar:
            add(option, action="store_true", default=None, help=text)
            continue
        add(
            option,
            type=_reader(metavar),
            action="extend" if name == "listen" else "store",
            metavar=metavar,
            help=text + ("" if default is None else f" (default: {_shown(metavar, default)})"),
        )


def _shown(metavar: str, value: Any) -> str:
    if metavar == "SIZE":
        return f"{value >> 30}G" if value >= 1 << 30 else f"{value >> 20}M"
    return ",".join(value) if isinstance(value, tuple) else str(value).removesuffix(".0")


def read_settings(args: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    values = {}
    for setting in fields(Settings):
        name, read = setting.name, _reader(setting.metadata["metavar"])
        value, variable = getattr(args, name), f"MASKD_{name.upper()}"
        if value is None and environment.get(variable):
            try:
                value = read(environment[variable])
            except argparse.ArgumentTypeError as error:
                raise CommandError(f"{variable}: {error}") from None
        if value is not None:
            values[name] = tuple(value) if name == "listen" else value
    return Settings(**values)  # type: ignore[arg-type]


def run(args: argparse.Namespace) -> None:
    from maskd.server.processes import fork_server

    settings = read_settings(args, os.environ)
    fork_server.start()

    from maskd.server import logs
    from maskd.server.access import BadAccess
    from maskd.server.masks import cuda
    from maskd.server.serve import serve
    from maskd.server.tracing import BadTracing
    from maskd.server.transport.listen import CannotListen

    logs.set_up(settings.log_level, settings.log_json)
    if settings.cuda:
        try:
            cuda.check()
        except OSError as error:
            raise CommandError(f"--cuda: {error}") from None
    try:
        asyncio.run(serve(settings))
    except (BadAccess, BadTracing, CannotListen) as error:
        raise CommandError(str(error)) from None

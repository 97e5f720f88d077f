"""Run the daemon."""

import argparse
import asyncio
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from maskd.cli.errors import CommandError, positive_float, positive_int
from maskd.server.settings import Settings

_LOG_LEVELS = ("debug", "info", "warning", "error")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])(?:iB?|B)?)?", text.strip(), re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 65536, 64M or 1G")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _log_level(text: str) -> str:
    if text.lower() not in _LOG_LEVELS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_LOG_LEVELS)}")
    return text.lower()


def _boolean(text: str) -> bool:
    if text.lower() not in ("1", "true", "0", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is not one of true, false, 1, 0")
    return text.lower() in ("1", "true")


def _addresses(text: str) -> list[str]:
    return [address.strip() for address in text.split(",")]


class _Flag(NamedTuple):
    read: Callable[[str], Any]
    metavar: str
    help: str


_FLAGS = {
    "listen": _Flag(_addresses, "ADDRESS", "unix:PATH or a loopback HOST:PORT; repeatable"),
    "workers": _Flag(positive_int, "N", "processes that hold matchers, per tokenizer"),
    "compilers": _Flag(positive_int, "N", "compiles that may run at once, per tokenizer"),
    "compile_timeout": _Flag(positive_float, "SECONDS", "refuse a grammar that takes longer"),
    "stall_timeout": _Flag(positive_float, "SECONDS", "fail a sequence that blocks its worker"),
    "cache_bytes": _Flag(_size, "SIZE", "bound on compiled grammars, for all clients"),
    "table_bytes": _Flag(_size, "SIZE", "bound on each connection's mask table"),
    "table_dir": _Flag(str, "DIR", "memory-backed folder for shared mask tables"),
    "cuda": _Flag(_boolean, "", "write masks into the GPU of engines that ask, by CUDA IPC"),
    "log_level": _Flag(_log_level, "LEVEL", ", ".join(_LOG_LEVELS)),
    "exit_with_stdin": _Flag(_boolean, "", "stop when standard input closes"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag is also a variable, such as MASKD_CACHE_BYTES. A flag wins."
    defaults = Settings()
    for name, flag in _FLAGS.items():
        option, default = "--" + name.replace("_", "-"), getattr(defaults, name)
        if flag.read is _boolean:
            parser.add_argument(option, action="store_true", default=None, help=flag.help)
            continue
        parser.add_argument(
            option,
            type=flag.read,
            action="extend" if name == "listen" else "store",
            metavar=flag.metavar,
            help=f"{flag.help} (default: {default[0] if name == 'listen' else default})",
        )


def read_settings(args: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    values = {}
    for name, flag in _FLAGS.items():
        value, variable = getattr(args, name), f"MASKD_{name.upper()}"
        if value is None and environment.get(variable):
            try:
                value = flag.read(environment[variable])
            except argparse.ArgumentTypeError as error:
                raise CommandError(f"{variable}: {error}") from None
        if value is not None:
            values[name] = tuple(value) if name == "listen" else value
    return Settings(**values)  # type: ignore[arg-type]


def run(args: argparse.Namespace) -> None:
    from maskd.server import cuda_table
    from maskd.server.listen import CannotListen
    from maskd.server.serve import serve

    settings = read_settings(args, os.environ)
    logging.basicConfig(format="%(asctime)s maskd %(levelname)s %(message)s")
    logging.getLogger("maskd").setLevel(settings.log_level.upper())
    if settings.cuda:
        try:
            cuda_table.check()
        except OSError as error:
            raise CommandError(f"--cuda: {error}") from None
    try:
        asyncio.run(serve(settings))
    except CannotListen as error:
        raise CommandError(str(error)) from None

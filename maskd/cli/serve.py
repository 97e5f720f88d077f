"""Run the daemon."""

import argparse
import asyncio
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from maskd.cli.errors import CommandError, positive_float, positive_int
from maskd.server.settings import Settings

_LOG_LEVELS = ("debug", "info", "warning", "error")


def _size(text: str) -> int:
    # Imported late: child processes import this module too, and gRPC must stay out of them.
    from maskd_client.engines._serving.options import read_size

    try:
        return read_size(text)
    except ValueError:
        message = f"{text!r} is not a size such as 65536, 64M or 1G"
        raise argparse.ArgumentTypeError(message) from None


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
    "listen": _Flag(_addresses, "ADDRESS", "unix:PATH or HOST:PORT; repeatable"),
    "workers": _Flag(positive_int, "N", "processes that hold matchers, per tokenizer"),
    "compilers": _Flag(positive_int, "N", "compiles that may run at once, per tokenizer"),
    "table_dir": _Flag(str, "DIR", "memory-backed folder for shared mask tables"),
    "cuda": _Flag(_boolean, "", "write masks into the GPU of engines that ask, by CUDA IPC"),
    "grace_period": _Flag(positive_float, "SECONDS", "how long SIGTERM may take to drain"),
    "log_level": _Flag(_log_level, "LEVEL", ", ".join(_LOG_LEVELS) + "; debug may show grammars"),
    "log_json": _Flag(_boolean, "", "log one JSON object to a line"),
    "metrics_listen": _Flag(str, "HOST:PORT", "serve Prometheus metrics over HTTP, to anyone"),
    "exit_with_stdin": _Flag(_boolean, "", "stop when standard input closes"),
    "group": _Flag(str, "NAME", "let this group, or id, use the sockets and tables"),
    "tls_cert": _Flag(str, "FILE", "serve TCP with TLS; read again for each connection"),
    "tls_key": _Flag(str, "FILE", "the certificate's private key"),
    "tls_client_ca": _Flag(str, "FILE", "admit only clients that this authority has signed"),
    "token_file": _Flag(str, "FILE", "admit over TCP only bearers of a token listed here"),
    "insecure": _Flag(_boolean, "", "serve anyone who can reach the address"),
    "compile_timeout": _Flag(positive_float, "SECONDS", "refuse a grammar that takes longer"),
    "compile_memory": _Flag(_size, "SIZE", "refuse a grammar that takes more to compile"),
    "stall_timeout": _Flag(positive_float, "SECONDS", "fail a sequence that blocks its worker"),
    "quarantine": _Flag(positive_float, "SECONDS", "refuse a grammar that took a worker down"),
    "client_timeout": _Flag(positive_float, "SECONDS", "drop a client that is frozen or gone"),
    "cache_bytes": _Flag(_size, "SIZE", "compiled grammars, for all clients"),
    "table_bytes": _Flag(_size, "SIZE", "each connection's mask table"),
    "max_grammar_bytes": _Flag(_size, "SIZE", "a grammar's source"),
    "max_nesting": _Flag(positive_int, "N", "levels of brackets in a grammar"),
    "max_tokenizer_bytes": _Flag(_size, "SIZE", "a tokenizer"),
    "max_tokenizers": _Flag(positive_int, "N", "tokenizers, each with its own processes"),
    "max_connections": _Flag(positive_int, "N", "connected clients"),
    "max_sequences": _Flag(positive_int, "N", "open sequences per client"),
    "max_tokens": _Flag(positive_int, "N", "tokens per sequence"),
    "max_draft_tokens": _Flag(positive_int, "N", "draft tokens per sequence and step"),
    "max_queued_compiles": _Flag(positive_int, "N", "compiles that wait, per tokenizer"),
}
# Each section of the help starts at this flag.
_SECTIONS = {"group": "access", "compile_timeout": "limits"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag is also a variable, such as MASKD_CACHE_BYTES. A flag wins."
    defaults = Settings()
    add = parser.add_argument
    for name, flag in _FLAGS.items():
        if name in _SECTIONS:
            add = parser.add_argument_group(_SECTIONS[name]).add_argument
        option, default = "--" + name.replace("_", "-"), getattr(defaults, name)
        if flag.read is _boolean:
            add(option, action="store_true", default=None, help=flag.help)
            continue
        add(
            option,
            type=flag.read,
            action="extend" if name == "listen" else "store",
            metavar=flag.metavar,
            help=flag.help + ("" if default is None else f" (default: {_shown(flag, default)})"),
        )


def _shown(flag: _Flag, value: Any) -> str:
    if flag.read is _size:
        return f"{value >> 30}G" if value >= 1 << 30 else f"{value >> 20}M"
    return ",".join(value) if isinstance(value, tuple) else str(value).removesuffix(".0")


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
    from maskd.server import logs
    from maskd.server.access import BadAccess
    from maskd.server.masks import cuda
    from maskd.server.serve import serve
    from maskd.server.transport.listen import CannotListen

    settings = read_settings(args, os.environ)
    logs.set_up(settings.log_level, settings.log_json)
    if settings.cuda:
        try:
            cuda.check()
        except OSError as error:
            raise CommandError(f"--cuda: {error}") from None
    try:
        asyncio.run(serve(settings))
    except (BadAccess, CannotListen) as error:
        raise CommandError(str(error)) from None

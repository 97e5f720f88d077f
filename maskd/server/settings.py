"""The daemon's settings. Each is a flag of `maskd serve` and a MASKD_* variable."""

import os
import tempfile
from dataclasses import dataclass, field
from typing import Any

from maskd.server import cpus

LOG_LEVELS = ("debug", "info", "warning", "error")


def _default_workers() -> int:
    # Half of the cores are left to the server and the engine. Of two, both are free during a step.
    cores = cpus.available()
    return min(4, cores, max(2, cores // 2))


def _default_table_dir() -> str:
    return "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()


def _flag(default: Any, metavar: str, text: str) -> Any:
    """`metavar` also selects the parser, and is empty for a switch. `default` may be a function."""
    metadata = {"metavar": metavar, "help": text}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, ...] = _flag(
        ("unix:maskd.sock",), "ADDRESS", "unix:PATH or HOST:PORT; repeatable"
    )
    workers: int = _flag(
        _default_workers, "N", "worker processes that compute masks, per tokenizer"
    )
    compilers: int = _flag(2, "N", "compiles that may run at once, per tokenizer")
    table_dir: str = _flag(_default_table_dir, "DIR", "memory-backed folder for shared mask tables")
    cuda: bool = _flag(False, "", "write masks into the GPU of engines that ask, by CUDA IPC")
    grace_period: float = _flag(25.0, "SECONDS", "how long to let clients finish after SIGTERM")
    exit_with_stdin: bool = _flag(False, "", "stop when standard input closes")
    log_level: str = _flag(
        "info", "LEVEL", ", ".join(LOG_LEVELS) + "; debug may log the text of grammars"
    )
    log_json: bool = _flag(False, "", "log one JSON object per line")
    metrics_listen: str | None = _flag(
        None, "HOST:PORT", "serve Prometheus metrics over HTTP, without authentication"
    )

    group: str | None = _flag(
        None, "NAME", "let this group (a name or an id) use the sockets and mask tables"
    )
    tls_cert: str | None = _flag(
        None, "FILE", "serve TCP with this TLS certificate, reread for each connection"
    )
    tls_key: str | None = _flag(None, "FILE", "the certificate's private key")
    tls_client_ca: str | None = _flag(
        None, "FILE", "require client certificates signed by this authority"
    )
    token_file: str | None = _flag(
        None, "FILE", "require of TCP clients a bearer token listed in this file"
    )
    insecure: bool = _flag(False, "", "allow non-loopback addresses without authentication")

    compile_timeout: float = _flag(
        120.0, "SECONDS", "refuse a grammar that takes longer to compile"
    )
    compile_memory: int = _flag(
        2 << 30, "SIZE", "refuse a grammar that takes more memory to compile"
    )
    worker_memory: int = _flag(
        1 << 30, "SIZE", "what a worker's sequences may take; past it, the largest one fails"
    )
    stall_timeout: float = _flag(
        5.0, "SECONDS", "fail a sequence that blocks its worker for this much CPU time"
    )
    quarantine: float = _flag(
        300.0, "SECONDS", "how long to refuse a grammar that crashed or stalled a worker"
    )
    client_timeout: float = _flag(
        60.0, "SECONDS", "disconnect a client that is unresponsive for this long"
    )
    cache_bytes: int = _flag(
        1 << 30, "SIZE", "size of the cache of compiled grammars, which all clients share"
    )
    table_bytes: int = _flag(32 << 20, "SIZE", "size of each connection's mask table")
    max_grammar_bytes: int = _flag(8 << 20, "SIZE", "size of a grammar's source")
    max_nesting: int = _flag(256, "N", "levels of brackets in a grammar")
    max_tokenizer_bytes: int = _flag(128 << 20, "SIZE", "size of a tokenizer")
    max_tokenizers: int = _flag(5, "N", "tokenizers, each with its own processes")
    max_connections: int = _flag(128, "N", "connected clients")
    max_sequences: int = _flag(16_384, "N", "open sequences per client")
    max_tokens: int = _flag(262_144, "N", "tokens per sequence")
    max_draft_tokens: int = _flag(4096, "N", "draft tokens per sequence and step")
    max_queued_compiles: int = _flag(1024, "N", "compiles waiting in the queue, per tokenizer")

"""The daemon's settings. Each is a flag of `maskd serve` and a MASKD_* variable."""

import os
import tempfile
from dataclasses import dataclass, field

from maskd.server import cpus


def _default_workers() -> int:
    # Half of the cores are left to the server and the engine.
    return min(4, max(1, cpus.available() // 2))


def _default_table_dir() -> str:
    return "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, ...] = ("unix:maskd.sock",)
    workers: int = field(default_factory=_default_workers)
    compilers: int = 2
    table_dir: str = field(default_factory=_default_table_dir)
    cuda: bool = False
    grace_period: float = 25.0
    exit_with_stdin: bool = False
    log_level: str = "info"
    log_json: bool = False
    metrics_listen: str | None = None

    group: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    token_file: str | None = None
    insecure: bool = False

    compile_timeout: float = 120.0
    compile_memory: int = 2 << 30
    stall_timeout: float = 5.0
    quarantine: float = 300.0
    client_timeout: float = 60.0
    cache_bytes: int = 1 << 30
    table_bytes: int = 32 << 20
    max_grammar_bytes: int = 8 << 20
    max_nesting: int = 256
    max_tokenizer_bytes: int = 128 << 20
    max_tokenizers: int = 5
    max_connections: int = 128
    max_sequences: int = 16_384
    max_tokens: int = 262_144
    max_draft_tokens: int = 4096
    max_queued_compiles: int = 1024

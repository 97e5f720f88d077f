"""The daemon's settings. Each is a flag of `maskd serve` and a MASKD_* variable."""

import os
import tempfile
from dataclasses import dataclass, field


def _default_workers() -> int:
    # Half of the cores are left to the server and the engine.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(4, max(1, (cores or 1) // 2))


def _default_table_dir() -> str:
    return "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, ...] = ("unix:maskd.sock",)
    workers: int = field(default_factory=_default_workers)
    compilers: int = 2
    compile_timeout: float = 120.0
    stall_timeout: float = 5.0
    cache_bytes: int = 1 << 30
    table_bytes: int = 32 << 20
    table_dir: str = field(default_factory=_default_table_dir)
    cuda: bool = False
    exit_with_stdin: bool = False
    log_level: str = "info"

"""How many cores this process may use. A container's CPU quota can be less than it sees."""

import contextlib
import math
import os
from pathlib import Path


def available(root: Path = Path("/")) -> int:
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([seen or 1, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> list[float]:
    """The CPU quotas, in cores, of this process's cgroups and of all their ancestors."""
    mount, quotas = root / "sys/fs/cgroup", []
    own = [Path()]
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        own += [Path(line.split(":", 2)[-1].lstrip("/")) for line in lines]
    for group in {folder for path in own for folder in (path, *path.parents)}:
        version_2 = [mount / group / "cpu.max"]
        version_1 = [mount / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    quotas.append(quota / period)
    return quotas

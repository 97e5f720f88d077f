"""What a client's state cache takes once it has seen the warm-up documents."""

import gc
import tracemalloc
from typing import Any

from maskd.bench import replay
from maskd_client._masks.mask import Mask


def of_warming(workload: replay.Workload) -> dict[str, Any]:
    """Warms the workload's client, which must be new."""
    masks = _mask_bytes()
    tracemalloc.start()
    replay.warm_client(workload)
    masks = _mask_bytes() - masks
    total, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {
        "schemas": len(workload.warm_up[0]),
        "states_mb": (total - masks) / 1e6,
        "masks_mb": masks / 1e6,
        "counted_mb": workload.client._session.cache.size / 1e6,
    }


def _mask_bytes() -> int:
    gc.collect()
    return sum(len(each.bits) for each in gc.get_objects() if type(each) is Mask)

"""The maskd daemon, and `generate`. Engines talk to the daemon through `maskd_client`."""

from typing import TYPE_CHECKING

from maskd._api.daemon import private_daemon

__all__ = ["Interrupted", "Result", "generate", "private_daemon"]

if TYPE_CHECKING:
    from maskd._api.generate import generate
    from maskd._api.result import Interrupted, Result
else:

    def __getattr__(name: str) -> object:
        # Imported on first use: the daemon's own processes import this package too.
        if name in ("Interrupted", "Result", "generate"):
            from maskd._api import generate

            return getattr(generate, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

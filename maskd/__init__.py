"""The maskd daemon. Engines talk to it through `maskd_client`."""

from maskd._private import private_daemon

__all__ = ["private_daemon"]

"""The maskd daemon. Engines talk to it through `maskd_client`."""

from maskd._api.daemon import private_daemon

__all__ = ["private_daemon"]

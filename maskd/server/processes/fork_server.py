"""Starting the fork server. This imports little, so that both processes can import at once."""

from multiprocessing import forkserver


def start() -> None:
    forkserver.set_forkserver_preload(["maskd.worker.preload"])
    forkserver.ensure_running()

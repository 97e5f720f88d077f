"""Starts the fork server, which imports the grammar libraries once for all child processes.

This module imports little, so that the fork server's imports run in parallel with the server's.
"""

import os
from multiprocessing import forkserver


def start() -> None:
    # It starts by `python -c`, which would otherwise import from the working folder first.
    os.environ["PYTHONSAFEPATH"] = "1"
    forkserver.set_forkserver_preload(["maskd.worker.preload"])
    forkserver.ensure_running()

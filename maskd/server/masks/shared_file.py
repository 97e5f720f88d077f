"""The shared-memory file from which a client on the same machine reads new table rows."""

import contextlib
import fcntl
import itertools
import mmap
import os
import secrets
import tempfile
from pathlib import Path

from maskd_client._wire.layout import WORD, row_offset, version_offset

_PREFIX, _SUFFIX = "maskd-", ".table"
SOCKET_SUFFIX = ".sock"


class TableFile:
    """Private to the user, and locked while it lives so that `sweep` can tell it is in use."""

    def __init__(self, folder: str, rows: int, row_bytes: int) -> None:
        """Raises OSError."""
        self._linked = True
        self.epoch = secrets.randbits(64)
        self._rows, self._row_bytes = rows, row_bytes
        self._versions = itertools.count(1)
        size = row_offset(rows, rows, row_bytes)
        self._fd, self.path = tempfile.mkstemp(_SUFFIX, _PREFIX, folder)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            os.ftruncate(self._fd, size)
            # Reserve the pages now: touching one on a full file system would crash the server.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._fd, 0, size)
            self._map = mmap.mmap(self._fd, size)
        except OSError:
            self._remove()
            raise
        WORD.pack_into(self._map, 0, self.epoch)

    def write(self, table_row: int, mask: bytes) -> int:
        """Returns the row's new version."""
        version, start = next(self._versions), row_offset(table_row, self._rows, self._row_bytes)
        WORD.pack_into(self._map, version_offset(table_row), 0)
        self._map[start : start + self._row_bytes] = mask
        WORD.pack_into(self._map, version_offset(table_row), version)
        return version

    def unlink(self) -> None:
        if self._linked:
            self._linked = False
            Path(self.path).unlink(missing_ok=True)

    def close(self) -> None:
        self._map.close()
        self._remove()

    def _remove(self) -> None:
        self.unlink()
        os.close(self._fd)


def sweep(folder: str) -> None:
    """Removes the table files that killed daemons left behind."""
    for path in Path(folder).glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            # Skip empty files: a live daemon may have created one and not locked it yet.
            if path.is_file() and path.stat().st_size:
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    Path(f"{path}{SOCKET_SUFFIX}").unlink(missing_ok=True)
                    path.unlink()

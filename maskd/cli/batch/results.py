"""The output file. A result is in it as soon as it is known, and until another takes its place."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from maskd.cli.batch import exact
from maskd.cli.batch.formats import EXTRAS, Foreign, Format, Found, Record
from maskd.cli.batch.items import Item
from maskd.cli.errors import CommandError


class Results:
    """Opening it changes nothing that is in it. Raises CommandError."""

    def __init__(self, path: str, form: Format, items: list[Item]) -> None:
        self.name, self._path, self._format = path, Path(path).resolve(), form
        self._items = items
        # Each item's result. What is not here is dropped when the file is tidied.
        self.placed: list[Found | None] = [None] * len(items)
        self._is_new = not self._path.exists()
        with self._writing():
            self._file: BinaryIO = self._path.open("a+b")
            try:
                self._lock(self._file, self._path)
            except BaseException:
                self._file.close()
                raise

    def read(self) -> list[Found]:
        self._file.seek(0)
        try:
            return list(self._format.read(self._file))
        except Foreign as line:
            raise CommandError(
                f"{self.name}, line {line}: not what this command writes; it is left as it is, "
                "so choose another --output"
            ) from None

    def value_of(self, found: Found) -> Any:
        return self._format.value_in(self._data(found))

    def add(self, index: int, record: Record) -> None:
        """Tidy the file first. Raises ValidationFailed if the value does not fit the format."""
        data, name = self._format.write(record), exact.as_text(record["id"])
        with self._writing():
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        extras = tuple(key for key in EXTRAS if key in record)
        self.placed[index] = Found(0, start, start + len(data), name, "", extras)

    def tidy(self, extras: Collection[str] = ()) -> None:
        """Leaves one result for each row, in the input's order, and room for these extras."""
        needed = {name for found in self.placed if found for name in found.extras}
        self._format.lay_out({*extras, *needed})
        with self._writing():
            if not self._is_tidy():
                self._rewrite()

    def close(self) -> None:
        if self._is_new and not any(self.placed):
            self._path.unlink(missing_ok=True)
        # After a full disk, closing tries the failed write again.
        with contextlib.suppress(OSError):
            self._file.close()

    def _data(self, found: Found) -> bytes:
        self._file.seek(found.start)
        return self._file.read(found.end - found.start)

    def _is_tidy(self) -> bool:
        end = len(self._format.header)
        for item, found in zip(self._items, self.placed, strict=True):
            if found and (found.start != end or found.id != exact.as_text(item.id)):
                return False
            end = found.end if found else end
        if end != self._file.seek(0, os.SEEK_END) or not self._format.is_as_read:
            return False
        self._file.seek(max(0, end - 1))
        return self._file.read() in (b"", b"\n")

    def _rewrite(self) -> None:
        """The old file stays whole until the new one is, and the lock passes to the new one."""
        handle, name = tempfile.mkstemp(prefix=f".{self._path.name}.", dir=self._path.parent)
        file, placed = os.fdopen(handle, "r+b"), list[Found | None]()
        try:
            self._lock(file, Path(name))
            end = file.write(self._format.header)
            for item, found in zip(self._items, self.placed, strict=True):
                if found:
                    start, end = (
                        end,
                        end + file.write(self._format.carry(self._data(found), item.id)),
                    )
                    found = found._replace(start=start, end=end, id=exact.as_text(item.id))
                placed.append(found)
            file.flush()
            os.fsync(handle)
            shutil.copymode(self._path, name)
            os.replace(name, self._path)
        except BaseException:
            Path(name).unlink(missing_ok=True)
            file.close()
            raise
        self._file.close()
        self._file, self.placed = file, placed
        self._format.settle()

    def _lock(self, file: BinaryIO, path: Path) -> None:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The other run may have put a new file in its place meanwhile.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return
        raise CommandError(f"another run is writing {self.name}")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CommandError(f"cannot write {self.name}: {error.strerror}") from None

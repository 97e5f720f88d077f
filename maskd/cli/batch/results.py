"""The output file. A result is in it as soon as it is known, and a good one is never lost."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from maskd.cli.batch.formats import Foreign, Format
from maskd.cli.batch.items import Item
from maskd.cli.errors import CommandError


class Results:
    """The output file. Opening it changes nothing that is in it. Raises CommandError."""

    def __init__(self, path: str, form: Format, items: list[Item]) -> None:
        self._name, self._path, self._format = path, Path(path).resolve(), form
        self._order = [item.fingerprint for item in items]
        # Where each result is in the file, by fingerprint.
        self._places: dict[str, tuple[int, int]] = {}
        self._is_new = not self._path.exists()
        with self._writing():
            self._file: BinaryIO = self._path.open("a+b")
            try:
                self._lock(self._file, self._path)
                self._read()
            except BaseException:
                self._file.close()
                raise

    def has(self, item: Item) -> bool:
        return item.fingerprint in self._places

    def add(self, item: Item, value: Any, error: str | None) -> None:
        data = self._format.write(item.id, value, error, item.fingerprint)
        with self._writing():
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        self._places[item.fingerprint] = start, start + len(data)

    def tidy(self) -> None:
        """Puts the results in the input's order, and drops earlier runs' failures and cut lines."""
        wanted = [key for key in self._order if key in self._places]
        with self._writing():
            if not self._is_tidy(wanted):
                self._rewrite(wanted)

    def close(self) -> None:
        if self._is_new and not self._places:
            self._path.unlink(missing_ok=True)
        # After a full disk, closing tries the failed write again.
        with contextlib.suppress(OSError):
            self._file.close()

    def _read(self) -> None:
        known, advice = set(self._order), "it is left as it is, so choose another --output"
        self._file.seek(0)
        try:
            for found in self._format.read(self._file):
                if found.failed:
                    continue
                if found.fingerprint not in known:
                    raise CommandError(
                        f"{self._name}, line {found.line}: this result is for another row, prompt, "
                        f"grammar or model; {advice}"
                    )
                if found.fingerprint in self._places:
                    raise CommandError(
                        f"{self._name}, line {found.line}: a second result for one row; remove one"
                    )
                self._places[found.fingerprint] = found.start, found.end
        except Foreign as line:
            raise CommandError(
                f"{self._name}, line {line}: not what this command writes; {advice}"
            ) from None

    def _is_tidy(self, wanted: list[str]) -> bool:
        end = len(self._format.header)
        for key in wanted:
            if self._places[key][0] != end:
                return False
            end = self._places[key][1]
        if end != self._file.seek(0, os.SEEK_END):
            return False
        self._file.seek(max(0, end - 1))
        return self._file.read() in (b"", b"\n")

    def _rewrite(self, wanted: list[str]) -> None:
        """The old file stays whole until the new one is, and the lock passes to the new one."""
        handle, name = tempfile.mkstemp(prefix=f".{self._path.name}.", dir=self._path.parent)
        file, places = os.fdopen(handle, "r+b"), {}
        try:
            self._lock(file, Path(name))
            file.write(self._format.header)
            for key in wanted:
                (start, end), at = self._places[key], file.tell()
                self._file.seek(start)
                file.write(self._file.read(end - start).removesuffix(b"\n") + b"\n")
                places[key] = at, file.tell()
            file.flush()
            os.fsync(handle)
            shutil.copymode(self._path, name)
            os.replace(name, self._path)
        except BaseException:
            Path(name).unlink(missing_ok=True)
            file.close()
            raise
        self._file.close()
        self._file, self._places = file, places

    def _lock(self, file: BinaryIO, path: Path) -> None:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The other run may have put a new file in its place meanwhile.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return
        raise CommandError(f"another run is writing {self._name}")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CommandError(f"cannot write {self._name}: {error.strerror}") from None

"""The TLS files and bearer token that a client uses over TCP."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields
from pathlib import Path

import grpc

from maskd_client._errors import UsageError


@dataclass(frozen=True)
class Credentials:
    """Turns TLS on for TCP. The files are read at each use, so they may be replaced.

    Without `ca_file` the system's authorities are trusted.
    """

    ca_file: str | os.PathLike[str] | None = None
    cert_file: str | os.PathLike[str] | None = None
    key_file: str | os.PathLike[str] | None = None
    token_file: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (self.cert_file is None) != (self.key_file is None):
            raise UsageError("a client certificate needs both cert_file and key_file")


def from_environment() -> Credentials | None:
    files = {f.name: os.environ.get(f"MASKD_{f.name.upper()}") or None for f in fields(Credentials)}
    return Credentials(**files) if any(files.values()) else None


def for_channel(credentials: Credentials) -> grpc.ChannelCredentials:
    files = credentials.ca_file, credentials.key_file, credentials.cert_file
    return grpc.ssl_channel_credentials(*(None if f is None else _read(f) for f in files))


def for_call(credentials: Credentials | None) -> tuple[tuple[str, str], ...]:
    if credentials is None or credentials.token_file is None:
        return ()
    words = _read(credentials.token_file).decode("utf-8-sig", "replace").split()
    if not words or not (words[0].isascii() and words[0].isprintable()):
        raise UsageError(f"{credentials.token_file} does not start with a token in ASCII")
    return (("authorization", f"Bearer {words[0]}"),)


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None

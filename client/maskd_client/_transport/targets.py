"""From a target to the addresses of its daemons, in the order in which one client tries them."""

import argparse
import hashlib
import os
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

from maskd_client._errors import UsageError

# How the folder of an engine's own daemon begins.
OF_AN_ENGINE = "maskd-engine-"


class Address(NamedTuple):
    dial: str
    # The host name that the daemon's certificate must match. Empty for a Unix socket.
    host: str


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        default="",
        # argparse applies this to the default too, and only for the command that is run.
        type=lambda given: given or _default(),
        metavar="ADDRESS",
        help="default: MASKD_TARGET, the first of MASKD_LISTEN, unix:maskd.sock, or the daemons "
        "that this user's engines have started",
    )


def private_folder(prefix: str) -> str:
    """A new folder for a socket, which only this user can enter."""
    return tempfile.mkdtemp(prefix=prefix, dir=_socket_parent())


def _socket_parent() -> str:
    # A socket's whole path must fit in about 100 bytes.
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) < 50 else "/tmp"


def _default() -> str:
    own = os.environ.get("MASKD_LISTEN", "").partition(",")[0].strip()
    if named := os.environ.get("MASKD_TARGET") or own:
        return named
    found = Path(_socket_parent()).glob(f"{OF_AN_ENGINE}*/maskd.sock")
    live = [] if os.path.exists("maskd.sock") else sorted(filter(_is_ours_and_live, found))
    return ",".join(f"unix:{path}" for path in live) or "unix:maskd.sock"


def _is_ours_and_live(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.settimeout(1)
            return path.parent.lstat().st_uid == os.getuid() and not probe.connect_ex(str(path))
        except OSError:
            return False


def split(target: str) -> list[str]:
    if not isinstance(target, str):
        raise UsageError(f"target must be a string, not {type(target).__name__}")
    names = [name.strip().removeprefix("dns:///") for name in target.split(",")]
    for name in names:
        host, _, port = name.rpartition(":")
        if not (name.startswith("unix:") or (host and port.isdecimal() and int(port) < 1 << 16)):
            raise UsageError(f"{name!r} is neither unix:PATH nor HOST:PORT")
    return names


def resolve(names: list[str], salt: bytes) -> list[Address]:
    """The addresses in this client's order of preference, by rendezvous hashing.

    Clients thus spread over a pool, and a new daemon attracts only its share of them.
    """
    found = set()
    for name in names:
        if name.startswith("unix:"):
            found.add(Address(name, ""))
            continue
        host, _, port = name.rpartition(":")
        for ip in _lookup(host := host.strip("[]")):
            found.add(Address(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}", host))
    return sorted(found, key=lambda address: hashlib.sha256(salt + address.dial.encode()).digest())


def _lookup(host: str) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        # A headless Kubernetes Service has no DNS record while none of its pods is ready.
        return []

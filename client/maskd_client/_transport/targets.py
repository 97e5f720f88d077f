"""From a target to the addresses of its daemons, in the order in which one client tries them."""

import argparse
import hashlib
import os
import socket
from typing import NamedTuple

from maskd_client._errors import UsageError


class Address(NamedTuple):
    dial: str
    # The host name that the daemon's certificate must match. Empty for a Unix socket.
    host: str


def add_argument(parser: argparse.ArgumentParser) -> None:
    own = os.environ.get("MASKD_LISTEN", "").partition(",")[0].strip()
    parser.add_argument(
        "--target",
        default=os.environ.get("MASKD_TARGET") or own or "unix:maskd.sock",
        metavar="ADDRESS",
        help="default: MASKD_TARGET, the first of MASKD_LISTEN, or unix:maskd.sock",
    )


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

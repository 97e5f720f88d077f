"""Checking and binding the addresses that the daemon listens on."""

import ipaddress
import os
import secrets
import socket
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

import grpc

from maskd.server import metrics
from maskd.server.access import Access
from maskd_client._wire.proto import maskd_pb2 as pb

_MAX_SOCKET_PATH = 103


class CannotListen(Exception):
    pass


def bind(server: grpc.aio.Server, address: str, access: Access, at_exit: ExitStack) -> str:
    """Returns the address as bound: a port of 0 is replaced by the one chosen."""
    path = address.removeprefix("unix:").removeprefix("//") if address.startswith("unix:") else None
    if path is not None:
        _check_socket(path)
    elif not _is_loopback(address) and not access.may_leave_loopback:
        raise CannotListen(
            f"{address} is not a loopback address, so it needs --tls-cert and --tls-key with "
            "--token-file or --tls-client-ca; or --insecure"
        )
    # Anyone who can connect can use the daemon, so the socket must be private from its creation.
    umask = os.umask(0o177)
    try:
        if path is not None:
            _bind_socket(server, path, access, at_exit)
            return address
        if access.has_tls:
            port = server.add_secure_port(address, access.credentials())
        else:
            port = server.add_insecure_port(address)
    except (RuntimeError, OSError):
        raise CannotListen(f"cannot listen on {address}: in use, or not permitted") from None
    finally:
        os.umask(umask)
    return f"{address.rpartition(':')[0]}:{port}"


def bind_metrics(address: str, status: Callable[[], pb.StatusResponse]) -> str:
    host, port = _split(address)
    try:
        return f"http://{host}:{metrics.serve(host.strip('[]'), port, status)}/metrics"
    except OSError as error:
        raise CannotListen(f"cannot serve metrics on {address}: {error.strerror}") from None


def _bind_socket(server: grpc.aio.Server, path: str, access: Access, at_exit: ExitStack) -> None:
    """Under another name, since gRPC removes its path at exit even if a new daemon has it."""
    passing = os.path.join(os.path.dirname(path), "." + secrets.token_urlsafe(2))
    server.add_insecure_port(f"unix:{passing}")
    access.share(passing, 0o060)
    own = os.stat(passing)
    os.replace(passing, path)

    def remove() -> None:
        with suppress(OSError):
            if os.path.samestat(own, os.stat(path)):
                os.unlink(path)

    at_exit.callback(remove)


def _check_socket(path: str) -> None:
    if not 0 < len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
        raise CannotListen(f"a socket's path must have 1 to {_MAX_SOCKET_PATH} bytes: {path!r}")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise CannotListen(f"cannot listen on {path}: its folder does not exist")
    if not os.path.exists(path):
        return
    if not stat.S_ISSOCK(os.stat(path).st_mode):
        raise CannotListen(f"{path} exists and is not a socket")
    # Binding replaces any socket that is there, even a live one.
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            return
        except OSError as error:
            raise CannotListen(f"cannot tell whether {path} is in use: {error}") from None
    raise CannotListen(f"another process is listening on {path}")


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise CannotListen(f"{address!r} is neither unix:PATH nor HOST:PORT")
    return host, int(port)


def _is_loopback(address: str) -> bool:
    host, _ = _split(address)
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False

"""Checking and binding the addresses that the daemon listens on."""

import ipaddress
import os
import socket
import stat

import grpc

_MAX_SOCKET_PATH = 103


class CannotListen(Exception):
    pass


def bind(server: grpc.aio.Server, address: str) -> str:
    """Returns the address as bound: a port of 0 is replaced by the one chosen."""
    is_unix = address.startswith("unix:")
    if is_unix:
        _check_socket(address.removeprefix("unix:").removeprefix("//"))
    else:
        _check_tcp(address)
    # Whoever can connect can use the daemon, so the socket is private from its first moment.
    umask = os.umask(0o177)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise CannotListen(f"cannot listen on {address}: in use, or not permitted") from None
    finally:
        os.umask(umask)
    return address if is_unix else f"{address.rpartition(':')[0]}:{port}"


def _check_socket(path: str) -> None:
    if not 0 < len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
        raise CannotListen(f"a socket's path takes 1 to {_MAX_SOCKET_PATH} bytes: {path!r}")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise CannotListen(f"cannot listen on {path}: its folder does not exist")
    if not os.path.exists(path):
        return
    if not stat.S_ISSOCK(os.stat(path).st_mode):
        raise CannotListen(f"{path} exists and is not a socket")
    # gRPC replaces any socket that it finds, even a live one.
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            return
        except OSError as error:
            raise CannotListen(f"cannot tell whether {path} is in use: {error}") from None
    raise CannotListen(f"another process is listening on {path}")


def _check_tcp(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise CannotListen(f"{address!r} is neither unix:PATH nor HOST:PORT")
    try:
        loopback = host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        loopback = False
    if not loopback:
        raise CannotListen(f"{host} is not a loopback address, and the daemon has no TLS")

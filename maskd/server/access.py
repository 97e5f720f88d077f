"""Who may use the daemon: TLS, bearer tokens, and the group that owns its files."""

import contextlib
import grp
import hmac
import logging
import os
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import grpc

from maskd.server.settings import Settings

logger = logging.getLogger(__name__)


class BadAccess(Exception):
    pass


class Access:
    def __init__(self, settings: Settings) -> None:
        """Raises BadAccess if the settings cannot work, so that the daemon does not start."""
        self._settings = settings
        self._gid = _group_id(settings.group)
        self.has_tls = settings.tls_cert is not None
        if self.has_tls != (settings.tls_key is not None):
            raise BadAccess("--tls-cert and --tls-key go together")
        if settings.tls_client_ca and not self.has_tls:
            raise BadAccess("--tls-client-ca needs --tls-cert and --tls-key")
        if settings.token_file and not self.has_tls:
            raise BadAccess(
                "--token-file needs --tls-cert and --tls-key, or tokens travel in clear text"
            )
        self.may_leave_loopback = bool(
            settings.insecure or settings.token_file or settings.tls_client_ca
        )
        try:
            self._pems = self._read_pems() if self.has_tls else ()
            if settings.token_file and not self._tokens():
                raise BadAccess(f"{settings.token_file} holds no token")
        except OSError as error:
            raise BadAccess(f"cannot use the TLS or token files: {error}") from None

    def credentials(self) -> grpc.ServerCredentials:
        """Credentials for one address. The certificate files are reread for each new connection."""
        in_use = self._pems

        def reload() -> Any:
            nonlocal in_use
            try:
                pems = self._read_pems()
            except OSError as error:
                logger.warning(
                    "keeping the old certificates, since the new ones do not load: %s", error
                )
                return None
            if pems == in_use:
                return None
            in_use = pems
            logger.info("certificates reloaded")
            return _configuration(*pems)

        mutual = self._settings.tls_client_ca is not None
        return grpc.dynamic_ssl_server_credentials(_configuration(*in_use), reload, mutual)

    def admits(self, peer: str, metadata: Iterable[tuple[str, str | bytes]]) -> bool:
        """Checks the bearer token against the token file, which is reread at each call.

        Callers on a Unix socket need no token, because its file permissions control access.
        """
        if not self._settings.token_file or peer.startswith("unix:"):
            return True
        shown = str(dict(metadata).get("authorization", "")).encode()
        with contextlib.suppress(OSError):
            return any(hmac.compare_digest(shown, b"Bearer " + token) for token in self._tokens())
        return False

    def share(self, path: str, mode: int) -> None:
        """Grants `mode` on a private file to the --group, if there is one. Raises OSError."""
        if self._gid is not None:
            os.chown(path, -1, self._gid)
            os.chmod(path, 0o600 | mode)

    def _tokens(self) -> list[bytes]:
        return (
            Path(self._settings.token_file or "").read_bytes().removeprefix(b"\xef\xbb\xbf").split()
        )

    def _read_pems(self) -> tuple[bytes, ...]:
        key, cert, ca = (
            self._settings.tls_key,
            self._settings.tls_cert,
            self._settings.tls_client_ca,
        )
        pems = tuple(Path(path).read_bytes() for path in (key, cert, ca) if path)
        # Check that the key matches the certificate, which it does not halfway through a renewal.
        # gRPC would only log the mismatch.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert or "", key, password="")
        if ca:
            context.load_verify_locations(ca)
        return pems


def _configuration(key: bytes, cert: bytes, *ca: bytes) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(key, cert)], *ca)


def _group_id(group: str | None) -> int | None:
    if group is None:
        return None
    try:
        gid = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise BadAccess(f"there is no group {group!r}") from None
    if os.geteuid() and gid not in (os.getegid(), *os.getgroups()):
        raise BadAccess(f"the daemon's user is not in the group {group}")
    return gid

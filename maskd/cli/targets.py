"""Reaching a running daemon from a command that needs no tokenizer."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from maskd.cli.errors import CommandError

if TYPE_CHECKING:
    import grpc

TIMEOUT = 3.0


def add_argument(parser: argparse.ArgumentParser) -> None:
    from maskd_client._transport import targets

    targets.add_argument(parser)


def daemons(target: str) -> Iterator[tuple[str, grpc.Channel, tuple[tuple[str, str], ...]]]:
    """Each address, with a channel and the metadata for its calls."""
    from maskd_client._transport import connection, targets
    from maskd_client._transport.credentials import for_call, from_environment

    addresses = sorted(targets.resolve(targets.split(target), b""))
    if not addresses:
        raise CommandError(f"{target} has no address")
    for address in addresses:
        credentials = from_environment() if address.host else None
        with contextlib.closing(connection.open_channel(address, credentials)) as channel:
            yield address.dial, channel, for_call(credentials)

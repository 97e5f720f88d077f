"""Sending a grammar to a daemon that may be older than its options."""

from collections.abc import Container

from maskd_client._errors import GrammarError
from maskd_client._wire.layout import KEY_ORDER
from maskd_client._wire.proto import maskd_pb2 as pb


def for_daemon(source: pb.Grammar, capabilities: Container[str]) -> pb.Grammar:
    """Without the defaults that this daemon lacks. Raises GrammarError for an explicit option."""
    order = source.schema_options.key_order
    if not order or KEY_ORDER in capabilities:
        return source
    if order == pb.KEY_ORDER_ANY:
        raise GrammarError('this daemon does not know key_order="any"; upgrade the daemon')
    older = pb.Grammar()
    older.CopyFrom(source)
    older.schema_options.ClearField("key_order")
    return older

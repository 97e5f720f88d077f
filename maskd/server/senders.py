"""Whose request it is: the tenant and the schema's name, for logs, metrics and `maskd status`."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from cachetools import FIFOCache

from maskd.grammar.spec import Problem
from maskd.server import logs, metrics
from maskd_client._wire.labels import MAX_SCHEMAS, MAX_TENANTS, Labels
from maskd_client._wire.layout import MAX_NAME_CHARS
from maskd_client._wire.proto import maskd_pb2 as pb

logger = logging.getLogger(__name__)

_MAX_USES = 4096

_tenants, _schemas = Labels(MAX_TENANTS), Labels(MAX_SCHEMAS)
# By the tenant's label and the event.
_events: Counter[tuple[str, str]] = Counter()
# The latest name, by grammar id and tenant. Least recently used first.
_names = FIFOCache[tuple[str, str], str](_MAX_USES)


class Sender(NamedTuple):
    tenant: str
    name: str
    request_id: str
    # It only asks what would happen, so nothing that befalls it is a failure.
    is_shadow: bool

    def about(self, grammar_id: str, cause: str = "") -> dict[str, str]:
        """The fields of a log line, or of a trace span."""
        return logs.about(grammar_id, self.request_id, cause, self.tenant, self.name)


def of(request: pb.CompileRequest | pb.Open) -> Sender:
    tenant, name = request.tenant[:MAX_NAME_CHARS], request.name[:MAX_NAME_CHARS]
    return Sender(tenant, name, request.request_id, request.shadow)


def compiled(sender: Sender, grammar_id: str) -> None:
    _count(sender, "compiles")
    uses(sender, grammar_id)


def uses(sender: Sender, grammar_id: str) -> None:
    known = _names.pop((grammar_id, sender.tenant), None)
    _names[grammar_id, sender.tenant] = sender.name
    if known is None and (sender.tenant or sender.name):
        logger.info("in use", extra=sender.about(grammar_id))


def refused(sender: Sender, grammar_id: str, problem: Problem) -> str:
    """Returns the cause."""
    cause = metrics.refusal_cause(problem)
    if not sender.is_shadow:
        metrics.refusals[cause].inc()
        _count(sender, "refusals")
    message = "would have refused" if sender.is_shadow else "refused"
    logger.info(message, extra=sender.about(grammar_id, cause))
    return cause


def failed(sender: Sender, grammar_id: str, cause: str, message: str) -> None:
    if not sender.is_shadow:
        _count(sender, "failures")
        logger.info(message, extra=sender.about(grammar_id, cause))


def about(grammar_id: str, tenant: str) -> dict[str, str]:
    """The fields of a log line about a tenant's grammar, and no one request."""
    return logs.about(grammar_id, tenant=tenant, schema=_names.get((grammar_id, tenant), ""))


def describe(status: pb.StatusResponse, sequences: Iterable[Sender]) -> None:
    """Adds the names and the tenants. `sequences` has the sender of each open one."""
    latest = {grammar_id: (tenant, name) for (grammar_id, tenant), name in _names.items()}
    for cost in status.costliest:
        cost.tenant, cost.name = latest.get(cost.id, ("", ""))
    for each in status.quarantined:
        each.name = _names.get((each.id, each.tenant), "")
    held = Counter[str]()
    for tenant, count in Counter(sender.tenant for sender in sequences).items():
        held[_tenants.of(tenant)] += count
    for tenant in sorted({*held, *(tenant for tenant, _ in _events)}):
        status.tenants.add(
            tenant=tenant,
            open_sequences=held[tenant],
            compiles=_events[tenant, "compiles"],
            refusals=_events[tenant, "refusals"],
            failures=_events[tenant, "failures"],
        )


def _count(sender: Sender, event: str) -> None:
    tenant = _tenants.of(sender.tenant)
    _events[tenant, event] += 1
    metrics.by_sender.labels(tenant, _schemas.of(sender.name), event).inc()

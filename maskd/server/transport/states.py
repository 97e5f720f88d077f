"""The Derive call: states for a client's cache."""

import logging
import time

from maskd.server import logs, wire
from maskd.server.processes.child import ChildLost
from maskd.server.processes.tokenizer_processes import TokenizerProcesses
from maskd.server.registry.grammars import GrammarCache
from maskd.server.settings import Settings
from maskd.worker.messages import Derive, Derived, Failure
from maskd_client._wire.proto import maskd_pb2 as pb

logger = logging.getLogger(__name__)

_MAX_LOGS = 64


async def derive(
    request: pb.DeriveRequest,
    processes: TokenizerProcesses,
    cache: GrammarCache,
    settings: Settings,
) -> pb.DeriveResponse:
    """Raises Malformed."""
    opened = wire.read_open(request.open, processes.vocab.width)
    if isinstance(opened, Failure):
        raise wire.Malformed(opened.message)
    if (entry := cache.find(processes, request.open.grammar_id)) is None:
        return pb.DeriveResponse(unknown_grammar=True)
    if time.monotonic() < entry.underivable_until:
        return pb.DeriveResponse()
    asked = Derive(
        opened._replace(grammar=entry.serial, max_tokens=None, reasoning_budget=None),
        None,
        request.graph,
        request.known_states,
        [each.tokens[: settings.max_tokens] for each in request.logs[:_MAX_LOGS]],
        request.explore,
        request.watches_keys,
    )
    try:
        response = _write(await processes.deriver.derive(asked, entry.spec, entry.compiled))
    except ChildLost:
        logger.warning(
            "the deriver crashed or timed out on a grammar; workers will answer its steps",
            extra=logs.about(entry.id),
        )
        entry.underivable_until = time.monotonic() + settings.quarantine
        return pb.DeriveResponse()
    response.max_tokens = min(settings.max_tokens, 2**32 - 1)
    response.max_draft_tokens = min(settings.max_draft_tokens, 2**32 - 1)
    return response


def _write(derived: Derived) -> pb.DeriveResponse:
    response = pb.DeriveResponse(
        graph=derived.graph,
        logs_followed=len(derived.states_at),
        more_states=derived.more_states,
        more_to_explore=derived.more_to_explore,
        key_names=derived.key_names,
    )
    for state in derived.states:
        fields = state._asdict()
        fields["blind"] = fields.pop("uncacheable")
        response.blobs.extend(fields.pop("blobs"))
        fields["conditions"] = [condition._asdict() for condition in state.conditions]
        response.states.add(**fields)
    for index, states in enumerate(derived.states_at):
        for state_at in states:
            response.detours.add(log=index, **state_at._asdict())
    return response

"""The state cache changes no result on generated grammars, whichever backend reads them."""

import contextlib
import random

import generators
import pytest
from twins import Twins

import maskd_client as mc

pytestmark = pytest.mark.slow

SEEDS = 8


def tags(rng):
    return mc.StructuralTag({"format": generators.tag_format(rng)})


def best_effort(rng):
    return mc.JsonSchema(generators.document(rng, 2), best_effort=True)


@pytest.mark.parametrize("make", [tags, best_effort])
@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
def test_every_mask_span_and_verdict_is_the_daemons(daemon, make, backend):
    # Tokens of up to three bytes cross every boundary, and give each text many tokenizations.
    vocabulary, rng, hits, compared = generators.vocabulary(), random.Random(backend), 0, 0
    while compared < SEEDS:
        with (
            mc.connect(daemon.target, vocabulary) as cached,
            mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as plain,
            contextlib.suppress(mc.GrammarError),
        ):
            plain.compile(spec := make(rng), backend)
            twins = Twins(cached, plain, [(spec, backend, {"tenant": "a" * (compared % 2)})])
            twins.run_rounds(3, 24)
            hits, compared = hits + twins.hits, compared + 1
    # xgrammar reads a tag by itself, unless it has a schema whose keys come in any order.
    assert hits > 300 or (make, backend) == (tags, "xgrammar")

"""Drafts in SGLang's own n-gram worker, without a model. test_sglang_server.py has one."""

import itertools
import json

import numpy as np
import pytest
import sglang_rig as rig
import torch
from cases import closed
from daemons import learn
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative import ngram_worker
from sglang_rig import EOS, TOKENIZER, admit, commit, generate

import maskd_client as mc
from maskd_client import _metrics
from maskd_client.engines.sglang._trees import full_mask, graft

SAID = "one two three four five"
SAID_TOKENS = TOKENIZER.encode(SAID)
# It names a token, so it has no cached states.
EBNF = f'root ::= "{SAID}" "!"+ <[100]>?'


@pytest.fixture(autouse=True)
def target(daemon, monkeypatch):
    monkeypatch.setenv("MASKD_TARGET", daemon.target)


def test_a_span_is_drafted_from_a_step_and_only_where_the_grammar_is_in_force():
    with rig.manager(reasoning_parser="deepseek-r1", **rig.DRAFTS) as grammars:
        requests = [admit(grammars, thinks, ebnf=EBNF) for thinks in (False, True)]
        requests += [admit(grammars), admit(grammars, ebnf=EBNF, max_new_tokens=4)]
        for request in requests:
            commit(request, SAID_TOKENS[0])
        steps = _metrics.counts["steps"]
        answering, thinking, free, short = rig.drafted(grammars, requests)
        assert _metrics.counts["steps"] == steps + 1
    assert answering == [*SAID_TOKENS, EOS, EOS, EOS]
    assert thinking == free == [SAID_TOKENS[0], *[0] * 7]
    assert short == [*SAID_TOKENS[:3], *[EOS] * 5]


def test_learned_structure_is_drafted_without_the_daemon(daemon, monkeypatch):
    monkeypatch.setenv("MASKD_TENANT", "acme")
    schema = json.dumps(closed(a={"enum": ["left", "right"]}, b={"type": "null"}))
    usual = TOKENIZER.encode('{"a": "right", "b": null}')
    with rig.manager(**rig.DRAFTS) as grammars:
        for _ in range(4):
            request = admit(grammars, json_schema=schema)
            for token in [*usual, EOS]:
                rig.masked([request])
                commit(request, token)
            learn(grammars.grammar_backend.service.client)
        with daemon.frozen():
            request = admit(grammars, json_schema=schema)
            commit(request, usual[0])
            assert rig.drafted(grammars, [request]) == [usual[:8]]
        # Its random numbers are drawn by pass, so it gets what it would have got before: the span.
        seeded = admit(grammars, json_schema=schema, sampling_seed=1)
        for token in usual[:3]:
            commit(seeded, token)
        [draft] = rig.drafted(grammars, [seeded])
    with rig.manager(**rig.DRAFTS) as grammars:
        seeded = admit(grammars, json_schema=schema, sampling_seed=1)
        for token in usual[:3]:
            commit(seeded, token)
        assert rig.drafted(grammars, [seeded]) == [draft]
    assert usual[4] not in draft


def test_a_request_repeats_its_own_context_and_no_other():
    schema = json.dumps(closed(said={"type": "string"}, b={"type": "null"}))
    written = TOKENIZER.encode('{"said": "one two')
    with rig.manager(**rig.DRAFTS) as grammars:
        quoting, other = (admit(grammars, json_schema=schema) for _ in range(2))
        free = admit(grammars)
        quoting.origin_input_ids_unpadded = free.origin_input_ids_unpadded = [*SAID_TOKENS, 0]
        for request, token in itertools.product([quoting, other, free], written):
            commit(request, token)
        drafts = rig.drafted(grammars, [quoting, other, free])
    assert drafts[0][:3] == drafts[2][:3] == SAID_TOKENS[1:4]
    assert SAID_TOKENS[2] not in drafts[1]


def test_the_attention_mask_is_the_one_that_sglang_builds_request_by_request():
    trees, lengths = torch.rand(3, 4, 4) < 0.5, torch.tensor([5, 1, 9])
    rows = [torch.cat([torch.ones(4, n), t], 1) for n, t in zip(lengths, trees, strict=True)]
    want = torch.cat([each.bool().flatten() for each in rows])
    assert torch.equal(full_mask(trees.flatten(), lengths, 4), want)


def test_drafting_leaves_a_steered_call_the_budget_that_reasoning_left_it(monkeypatch):
    monkeypatch.setenv("MASKD_STEER", "true")
    monkeypatch.setenv("MASKD_STATE_CACHE_BYTES", "0")
    with rig.manager(reasoning_parser="qwen3", **rig.DRAFTS) as grammars:
        request = admit(grammars, True, regex="<tool_call>[a-z ]+!", max_new_tokens=16)
        for token in [1000] * 5 + TOKENIZER.encode("<tool_call>"):
            commit(request, token)
        rig.drafted(grammars, [request])
        assert generate([request])[0].endswith("!")


def test_with_spans_off_the_worker_is_the_stock_one(monkeypatch):
    monkeypatch.setenv("MASKD_SPANS", "false")
    with rig.manager(speculative_algorithm="NGRAM"):
        assert rig.worker_class() is ngram_worker.NGRAMWorker


@pytest.mark.parametrize(("spans", "algorithm"), [("true", "NGRAM"), ("false", None)])
def test_the_flag_is_the_ngram_worker_unless_spans_are_off(monkeypatch, spans, algorithm):
    monkeypatch.setenv("MASKD_SPANS", spans)
    given = ServerArgs(model_path="dummy", grammar_backend="maskd", speculative_algorithm="MASKD")
    given.resolve_once()
    assert resolving_view(given).speculative_algorithm == algorithm


def test_the_flag_needs_the_backend():
    with pytest.raises(mc.UsageError, match="needs --grammar-backend maskd"):
        ServerArgs(model_path="dummy", speculative_algorithm="MASKD").resolve_once()


def paths(tokens, ancestors):
    return ["".join(chr(token) for token in tokens[row == 1][1:]) for row in ancestors]


@pytest.mark.parametrize(
    ("draft", "may_branch", "expected"),
    [
        ("ab", True, "a ab x abc xy xy. xy.."),
        ("ab", False, "a ab abc abc. abc.. abc... abc...."),
        ("qrstu", True, "q qr qrs qrst qrstu a x"),
        ("", True, "a x ab abc xy xy. xy.."),
    ],
)
def test_the_n_grams_keep_the_room_that_a_draft_leaves(draft, may_branch, expected):
    tokens, ancestors = np.array([*b"^axbcy", 0, 0]), np.eye(8, dtype=np.int64)
    for node, parent in enumerate([0, 0, 1, 3, 2, 0, 0], 1):
        ancestors[node] |= ancestors[parent]
    graft(list(draft.encode()), tokens, ancestors, ord("."), may_branch)
    assert paths(tokens, ancestors) == ["", *expected.split()]

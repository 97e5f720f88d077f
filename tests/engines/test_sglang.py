import argparse
import json
import multiprocessing
import re
import types

import jsonschema
import numpy as np
import pytest
import reliance
import sglang_rig as rig
import torch
from cases import BEYOND_STOCK, EXACTLY, PERSON, REFUSED, closed
from daemons import eventually, learn
from sglang.srt.sampling.grammar_mask import build_verify_grammar_mask
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang_rig import EOS, TOKENIZER, WIDTH, admit, commit, generate, masked

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._api.vocabulary import read_vocabulary

THINK_END = 49_153
BEAM_MARKERS = ["channel", "message", "constrain", "start", "end", "call", "return"]


@pytest.fixture(autouse=True)
def target(daemon, monkeypatch):
    monkeypatch.setenv("MASKD_TARGET", daemon.target)


@pytest.fixture
def uncached(monkeypatch):
    """For a test that counts steps, or that needs each to reach the daemon."""
    monkeypatch.setenv("MASKD_STATE_CACHE_BYTES", "0")


def allowed(row):
    return set((row == 0).nonzero()[:, 0].tolist())


def tool(schema, strict):
    from sglang.srt.entrypoints.openai.protocol import Tool

    return Tool(type="function", function={"name": "f", "parameters": schema, "strict": strict})


def test_the_flag_takes_maskd():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert (
        parser.parse_args(["--model-path=x", "--grammar-backend=maskd"]).grammar_backend == "maskd"
    )


@pytest.mark.usefixtures("uncached")
def test_a_mixed_batch_takes_one_step_per_pass_and_leaves_nothing(daemon):
    schemas = [PERSON, PERSON, *BEYOND_STOCK]
    legacy = {
        "structures": [{"begin": "<f>", "schema": {"const": 1}, "end": "</f>"}],
        "triggers": ["<f>"],
    }
    with rig.manager() as grammars:
        requests = [admit(grammars, json_schema=json.dumps(schema)) for schema in schemas]
        requests += [admit(grammars, regex=r"\d{3}"), admit(grammars, ebnf='root ::= "x" [01]')]
        requests += [admit(grammars, ebnf='start: "x" /[01]/'), admit(grammars)]
        tagged = admit(grammars, structural_tag=json.dumps(legacy | {"at_least_one": True}))
        assert [TOKENIZER.decode(t) for t in allowed(masked([tagged])[0])] == ["<"]
        tagged.grammar.finished = True
        steps = _metrics.counts["steps"]
        texts = generate(requests)
        assert _metrics.counts["steps"] - steps == max(len(r.output_ids) for r in requests)
        for schema, text in zip(schemas, texts, strict=False):
            jsonschema.validate(json.loads(text), schema)
        assert texts[0] != texts[1]
        assert re.fullmatch(r"\d{3} x[01] x[01] ", " ".join(texts[-4:]))
        eventually(lambda: daemon.open_sequences() == 0)


def test_a_refusal_is_a_400_with_its_reason_and_advice():
    with rig.manager() as grammars:
        reason = admit(grammars, json_schema=json.dumps(REFUSED), custom_params=EXACTLY).to_finish
        assert admit(grammars, json_schema=json.dumps(REFUSED)).to_finish is None
    assert reason.status_code == 400
    assert re.search("uniqueItems at #/properties/tags.*custom_params", reason.message)


@pytest.mark.parametrize("parser", [None, "deepseek-r1"])
def test_a_request_sets_its_own_options(parser, monkeypatch):
    monkeypatch.setenv("MASKD_WHITESPACE", "spaced")

    def ask(**options):
        return admit(grammars, json_schema='{"const": [1, 2]}', custom_params=options)

    with rig.manager(reasoning_parser=parser) as grammars:
        assert generate([ask(maskd_whitespace="compact"), ask()]) == ["[1,2]", "[1, 2]"]
        refusal = ask(maskd_whitespace="wide").to_finish
    assert (refusal.status_code, "maskd_whitespace is 'wide'" in refusal.message) == (400, True)


def test_a_known_grammar_needs_no_queue_and_no_daemon(daemon):
    with rig.manager() as grammars:
        for _ in range(3):
            texts = generate([admit(grammars, regex="[ab]+ and [cd]")])
            learn(grammars.grammar_backend.service.client)
        grammars.grammar_backend.executor.shutdown()
        with daemon.frozen():
            assert generate([admit(grammars, regex="[ab]+ and [cd]")]) == texts


@pytest.mark.usefixtures("uncached")
def test_reasoning_is_free_and_the_answer_is_not():
    with rig.manager(reasoning_parser="deepseek-r1") as grammars:
        thinking, direct = (
            admit(grammars, reasoning, regex="[ab]{2}") for reasoning in (True, False)
        )
        steps = _metrics.counts["steps"]
        assert not masked([thinking]).any()
        assert _metrics.counts["steps"] == steps
        commit(thinking, 1000)
        commit(thinking, THINK_END)
        rows = masked([thinking, direct])
        assert _metrics.counts["steps"] == steps + 1
        assert allowed(rows[0]) == allowed(rows[1]) < set(range(WIDTH))
        assert re.search("[ab]{2}$", generate([thinking, direct])[0])


def test_a_thinking_budget_forces_the_end_of_reasoning(monkeypatch):
    monkeypatch.setenv("SGLANG_MAX_THINK_TOKENS", "1")
    with rig.manager(reasoning_parser="deepseek-r1", enable_strict_thinking=True) as grammars:
        requests = [admit(grammars, True, regex="a"), admit(grammars, True)]
        for request in requests:
            commit(request, 1000)
        assert list(map(allowed, masked(requests))) == [{THINK_END}] * 2


@pytest.mark.parametrize("parser", [None, "deepseek-r1"])
def test_steering_completes_an_output_and_reports_length(monkeypatch, parser):
    request = {"json_schema": json.dumps(closed(story={"type": "string"})), "max_new_tokens": 12}
    with rig.manager() as grammars:
        assert not generate([admit(grammars, **request)])[0].endswith("}")
    monkeypatch.setenv("MASKD_STEER", "true")
    with rig.manager(reasoning_parser=parser) as grammars:
        tight, easy = admit(grammars, bool(parser), **request), admit(grammars, regex="[ab]{2}")
        for token in [1000, 1000, THINK_END] if parser else []:
            commit(tight, token)
        text, _ = generate([tight, easy])
        assert json.loads(text[text.index("{") :])["story"]
        assert (len(tight.output_ids), tight.output_ids[-1]) == (12, EOS)
        assert tight.finished_reason.to_json() == {"type": "length", "length": 12, "matched": EOS}
        assert easy.finished_reason.to_json()["type"] == "stop"
        refusal = admit(grammars, **request | {"max_new_tokens": 2}).to_finish
        assert (refusal.status_code, "shortest output" in refusal.message) == (400, True)


def test_a_request_that_can_ban_a_token_gets_the_masks_of_stock():
    [name], said = TOKENIZER.encode(" name"), {"regex": "the name is [ab]"}
    banning = [{"logit_bias": {str(name): -100}}, {"min_new_tokens": 9, "stop_token_ids": [name]}]

    def after_the(**options):
        request = admit(grammars, **said, **options)
        commit(request, TOKENIZER.encode("the")[0])
        return allowed(masked([request])[0])

    with rig.manager(grammar_backend="xgrammar") as grammars:
        request = admit(grammars, **said)
        commit(request, TOKENIZER.encode("the")[0])
        words = request.grammar.allocate_vocab_mask(WIDTH, 1, "cpu")
        request.grammar.fill_vocab_mask(words, 0)
        stock = {
            t
            for t, bit in enumerate(np.unpackbits(words.numpy().view("u1"), bitorder="little"))
            if bit
        }
    with rig.manager() as grammars:
        assert [after_the(**options) for options in banning] == [stock] * 2
        assert after_the(logit_bias={str(name): 5, str(EOS): -100}) == {name} < stock


def test_a_special_stop_token_of_the_request_ends_its_output():
    special, ordinary = TOKENIZER.encode("<|im_start|>a")
    with rig.manager() as grammars:
        request = admit(grammars, regex="b+a", stop_token_ids=[special, ordinary])
        assert not {special, EOS} & allowed(masked([request])[0])
        request = admit(grammars, regex="b+a?", stop_token_ids=[special, ordinary])
        commit(request, TOKENIZER.encode("b")[0])
        assert {special, ordinary, EOS} < allowed(masked([request])[0])
        commit(request, special)
    assert request.finished_reason.to_json() == {"type": "stop", "matched": special}


@pytest.mark.parametrize("parser", [None, "qwen3"])
def test_a_schema_recurs_only_with_its_second_request(parser):
    with rig.manager(reasoning_parser=parser) as grammars:
        for count in (1, 2):
            request = admit(grammars, bool(parser), regex="only [ab]{2}")
            if parser:
                # The reasoning parser tries its tool-call marker on a copy.
                masked([request])
                commit(request, THINK_END)
            generate([request])
            graph = getattr(request.grammar, "grammar", request.grammar).seq._log.visited.graph
            assert graph.sequences == count


def test_the_clients_counts_reach_the_engines_registry():
    from prometheus_client import REGISTRY

    with rig.manager() as grammars:
        before = REGISTRY.get_sample_value("maskd_client_steps_total") or 0
        generate([admit(grammars, regex="[ab]{2}")])
        eventually(lambda: (REGISTRY.get_sample_value("maskd_client_steps_total") or 0) > before)


@pytest.mark.usefixtures("uncached")
def test_a_whole_draft_tree_takes_one_step():
    a, b, c, z = (TOKENIZER.encode(letter)[0] for letter in "abcz")
    # The root has the children a and z; a has b, which has c; z has a.
    children, siblings, tokens = [1, 3, 4, 5, -1, -1], [-1, 2, -1, -1, -1, -1], [0, a, z, b, a, c]
    with rig.manager(reasoning_parser="deepseek-r1") as grammars:
        plain, free, thinking = (
            admit(grammars, regex="[ab][bc][cd]"),
            admit(grammars),
            admit(grammars, True, regex="[bc]+"),
        )
        drafts = [tokens, tokens, [0, THINK_END, z, b, a, c]]
        tree = HostVerifyTree.from_host(
            *map(torch.tensor, ([children] * 3, [siblings] * 3, drafts))
        )
        steps, logits = _metrics.counts["steps"], torch.zeros(18, WIDTH)
        batch = [plain.grammar, free.grammar, thinking.grammar]
        build_verify_grammar_mask(grammars=batch, tree=tree, vocab_size=WIDTH, device="cpu").apply(
            logits
        )
        assert _metrics.counts["steps"] == steps + 1
        assert not logits[6:13].any()
        assert not logits[[14, 16]].any()
        assert allowed(logits[2]) == allowed(logits[4]) == {EOS}
        for request, path in (
            (plain, [(0, a), (1, b), (3, c), (5, EOS)]),
            (thinking, [(12, THINK_END), (13, b), (15, c)]),
        ):
            for row, token in path:
                assert torch.equal(masked([request])[0], logits[row])
                commit(request, token)
        assert plain.finished_reason.to_json()["type"] == "stop"


@pytest.mark.usefixtures("uncached")
def test_without_a_daemon_constrained_requests_get_a_server_error(daemon, monkeypatch):
    monkeypatch.setenv("MASKD_STEP_TIMEOUT", "0.3")
    monkeypatch.setenv("MASKD_RECOVERY_TIMEOUT", "0")
    with rig.manager() as grammars:
        running, free = admit(grammars, regex="[ab]+"), admit(grammars)
        with daemon.frozen():
            assert not masked([running, free])[1].any()
            late = admit(grammars, regex="[ab]+")
            generate([running, late])
        for request in (running, late):
            assert request.finished_reason.status_code == 503
            assert "did not answer" in request.finished_reason.message
        eventually(lambda: grammars.grammar_backend.service.is_connected)
        assert re.fullmatch("[ab]{3}", generate([admit(grammars, regex="[ab]{3}")])[0])


def test_the_fallback_shares_a_batch_with_maskd(daemon, monkeypatch):
    for name, value in {"FALLBACK": "1", "STEP_TIMEOUT": "0.3"}.items():
        monkeypatch.setenv(f"MASKD_{name}", value)
    with rig.manager() as grammars:
        service = grammars.grammar_backend.service
        with daemon.frozen():
            eventually(lambda: not service.is_connected)
            stock = admit(grammars, regex="[ab]{3}")
        eventually(lambda: service.is_connected)
        assert re.fullmatch(
            r"[ab]{3}\d{3}", "".join(generate([stock, admit(grammars, regex=r"\d{3}")]))
        )
    assert _metrics.counts["fallbacks"] == 1


def test_a_model_whose_every_turn_has_a_grammar_gets_it():
    from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    def has_turn_grammar(backend):
        chat = object.__new__(OpenAIServingChat)
        chat.tool_call_parser = "beam"
        chat.tokenizer_manager = types.SimpleNamespace(config_value=lambda name: backend)
        return chat._template_turn_grammar()

    assert (has_turn_grammar("maskd"), has_turn_grammar("llguidance")) == (True, False)
    tokenizer = rig.tokenizer_with(*(f"<|{name}|>" for name in BEAM_MARKERS))
    with rig.manager(tokenizer=tokenizer) as grammars:
        tools = [tool(closed(n={"type": "integer", "multipleOf": 7}), strict=False)]
        parser = FunctionCallParser(tools, "beam", tokenizer=tokenizer)
        tag = parser.detector.get_structural_tag(parser.structural_tag_tools(), "auto")
        call = " to=f<|channel|>analysis <|constrain|>xml<|message|>"
        for text, is_valid in [
            ("<|channel|>final<|message|>Hello", True),
            ("Hello", False),
            (f'{call}<rfl:parameter name="n">\n14\n</rfl:parameter>', True),
            (f'{call}<rfl:parameter name="n">\nx', False),
        ]:
            request = admit(grammars, structural_tag=tag.model_dump_json(by_alias=True))
            assert request.to_finish is None, request.to_finish.message
            assert request.grammar.try_accept_tokens(tokenizer.encode(text)) == is_valid, text


def test_a_tiktoken_tokenizer_gets_masks_and_its_own_spans(tmp_path, monkeypatch):
    from sglang.srt.hf_transformers.tokenizer import get_tokenizer

    monkeypatch.setenv("MASKD_WHITESPACE", "spaced")
    pieces = read_vocabulary(TOKENIZER).tokens[17:49_152]
    pieces += [bytes([byte]) for byte in range(256) if bytes([byte]) not in pieces]
    listed = [b"<|pad|>", b"<|separator|>", b"<|eos|>", *pieces]
    entries = [{"bytes": list(piece), "token": token} for token, piece in enumerate(listed)]
    file = {"special_tokens": entries[:3], "regular_tokens": entries[3:], "word_split": "V1"}
    (path := tmp_path / "tokenizer.tok.json").write_text(json.dumps(file))
    tokenizer, forced = get_tokenizer(str(path)), '{"größe_in_cm": "It\'s 1024 日本語 sizes"}'
    with rig.manager(tokenizer=tokenizer) as grammars:
        const, free = {"const": json.loads(forced)}, closed(a={"type": "string"})
        requests = [admit(grammars, json_schema=json.dumps(each)) for each in (const, free)]
        for token in tokenizer.encode('{"a": "x'):
            commit(requests[1], token)
        assert not allowed(masked(requests)[1]) & {0, 1, 2}
        [span] = grammars.grammar_backend.service.client.step([requests[0].grammar.seq]).forced()
        generate(requests[:1])
    assert span == list(requests[0].output_ids[:-1]) == tokenizer.encode(forced)


def test_a_reasoning_parser_with_no_marker_for_this_tokenizer_is_left_out():
    with rig.manager(reasoning_parser="ergo") as grammars:
        assert generate([admit(grammars, True, regex="ab")]) == ["ab"]


def test_a_schema_too_deep_for_python_fails_only_its_request():
    with rig.manager() as grammars:
        deep = admit(grammars, json_schema="[" * 100_000, custom_params={"maskd_steer": "?"})
        assert deep.to_finish.status_code == 400


@pytest.mark.usefixtures("uncached")
def test_a_call_that_ends_reasoning_is_not_left_free_when_the_daemon_is_lost(daemon, monkeypatch):
    monkeypatch.setenv("MASKD_STEP_TIMEOUT", "0.3")
    monkeypatch.setenv("MASKD_RECOVERY_TIMEOUT", "0")
    with rig.manager(reasoning_parser="qwen3") as grammars:
        request = admit(grammars, True, regex="<tool_call>[ab]{3}")
        with daemon.frozen():
            for token in TOKENIZER.encode("<tool_call>"):
                commit(request, token)
            assert allowed(masked([request])[0]) == {EOS}
            generate([request])
    assert request.finished_reason.status_code == 503


def test_another_version_starts_only_if_it_has_every_hook(monkeypatch, caplog):
    monkeypatch.setattr("sglang.__version__", "9.9")
    with rig.manager():
        assert "not 9.9" in caplog.text
    method = "sglang.srt.constrained.base_grammar_backend.BaseGrammarBackend.set_cache"
    monkeypatch.setattr(method, lambda self, key, value, size: None)
    with pytest.raises(mc.UsageError, match="set_cache takes"), rig.manager():
        pass


def test_the_check_lists_all_that_the_plug_in_overrides_or_assigns():
    from sglang.srt.constrained.base_grammar_backend import BaseGrammarBackend, BaseGrammarObject
    from sglang.srt.managers.req import FINISH_MATCHED_TOKEN
    from sglang.srt.speculative.ngram_worker import NGRAMWorker

    from maskd_client.engines import sglang as plugin

    bases = [BaseGrammarBackend, BaseGrammarObject(), FINISH_MATCHED_TOKEN, NGRAMWorker]
    assert reliance.unlisted(plugin, bases) == []


def rank(number, store, results):
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=number)
    with rig.manager(torch.distributed.group.WORLD, **rig.DRAFTS) as grammars:
        requests = [admit(grammars, regex="[ab]{9}"), admit(grammars, regex="[cd]{9}")]
        if number:
            requests[0].grammar.seq._log.fail(mc.DaemonError("only here"))
        generate(requests)
        # A rank that cannot draft, as when its cache knows less, still gets the draft.
        forced = admit(grammars, regex="one two three four[.!]")
        commit(forced, TOKENIZER.encode("one")[0])
        if number:
            forced.grammar.seq._log.fail(mc.DaemonError("only here"))
        [draft] = rig.drafted(grammars, [forced])
    endings = [(list(r.output_ids), r.finished_reason.to_json()["type"]) for r in requests]
    results.put((endings, draft))


def test_tensor_parallel_ranks_fail_a_request_together_and_draft_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    ranks = [
        context.Process(target=rank, args=(n, tmp_path / "store", results), daemon=True)
        for n in range(2)
    ]
    for process in ranks:
        process.start()
    first, second = results.get(timeout=200), results.get(timeout=30)
    assert first == second
    assert [reason for _, reason in first[0]] == ["abort", "stop"]
    assert first[1][:3] == TOKENIZER.encode("one two three")

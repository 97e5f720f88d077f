"""Sampling parameters beside spans and drafts, against stock vLLM, and a slow validation."""

import json
from unittest import mock

import pytest
from cases import closed
from daemons import learn
from vllm_core import INTERPRETED

# isort: split
import vllm
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from maskd_client import _metrics
from maskd_client.engines._serving.ending import Ending
from maskd_client.engines.vllm import _lengths

pytest_plugins = ["vllm_core"]

# Each digit is a token, so a span of digits is what stock vLLM has to write too.
DIGITS = "[0-9]01201[0-9]{2}7897[0-9]{1,3}"
WORDS = "the name is [0-9]"


def request(regex, **options):
    structured = regex and StructuredOutputsParams(regex=regex)
    defaults = {"temperature": 0, "max_tokens": 24, "structured_outputs": structured}
    return vllm.SamplingParams(**defaults | options)


def requests(encode):
    [name], letters = encode(" name"), [token for c in "the namis7" for token in encode(c)]
    return {
        "bad_words": request(WORDS, bad_words=["name", "the"]),
        "allowed_token_ids": request(WORDS, allowed_token_ids=[*letters, 2]),
        "a ban by logit_bias": request(WORDS, logit_bias={name: -100}),
        "logit_bias": request(DIGITS, logit_bias={encode("5")[0]: 100, 2: -100}),
        "min_tokens": request(DIGITS, min_tokens=15, logit_bias={2: 100}),
        "frequency_penalty": request(DIGITS, frequency_penalty=-2),
        "presence_penalty": request(DIGITS, presence_penalty=2),
        "repetition_penalty": request(DIGITS, repetition_penalty=5),
        "stop": request(DIGITS, stop="120", logprobs=0),
        "max_tokens": request(DIGITS, max_tokens=3),
        "logprobs": request(DIGITS, logprobs=1),
        "n": request(DIGITS, n=2, temperature=2, seed=1, min_p=0.01),
        "no grammar": request(None, max_tokens=4, temperature=1, seed=2),
    }


def results(engine):
    given = requests(engine.llm.get_tokenizer().encode)
    answers = engine.llm.generate(["x"] * len(given), list(given.values()), use_tqdm=False)
    return {name: list(map(summary, a.outputs)) for name, a in zip(given, answers, strict=True)}


def summary(output):
    chosen = zip(output.token_ids, output.logprobs or (), strict=False)
    logprobs = [step[token].logprob for token, step in chosen]
    return output.text, list(output.token_ids), output.finish_reason, logprobs


def approximately(summaries):
    return [(*rest, pytest.approx(logprobs, abs=1e-3)) for *rest, logprobs in summaries]


def stock(start):
    engine = start(scheduler_cls=None, max_num_seqs=16)
    if INTERPRETED:
        # vLLM's mask kernel does not run in the interpreter, but it has the same for CPUs.
        from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker

        runner = engine.core.model_executor.driver_worker.model_runner
        runner.structured_outputs_worker = CPUStructuredOutputsWorker(0, 0, runner.device, 1)
    return engine


@pytest.fixture(scope="session")
def from_stock():
    return {}


@pytest.mark.parametrize("way", ["drafts", "appended", "appended ahead"])
def test_every_sampling_parameter_gives_what_it_does_on_stock(start, from_stock, way):
    if way.startswith("drafts") and not INTERPRETED:
        pytest.skip("0.32 gets no drafts")
    if not from_stock:
        from_stock.update(results(stock(start)))
        assert from_stock["bad_words"][0][0].startswith("the name is")
    variables = {"DRAFTS": str(way.startswith("drafts"))}
    engine = start(way != "appended", variables, max_num_seqs=16)
    spans = _metrics.counts["span_tokens"]
    for _ in range(2 if way.startswith("drafts") else 1):
        assert results(engine) == {name: approximately(s) for name, s in from_stock.items()}
        learn(engine.scheduler._maskd.client)
    assert _metrics.counts["span_tokens"] > spans + 50

    # Stock goes on with free text, after which the output is no longer valid.
    [padded] = engine.llm.generate(
        "x", request("01", max_tokens=5, ignore_eos=True), use_tqdm=False
    )
    assert list(padded.outputs[0].token_ids[2:]) == [2] * 3

    [impossible] = engine.llm.generate("x", request("7", bad_words=["7"]), use_tqdm=False)
    assert "maskd 400" in impossible.outputs[0].stop_reason
    assert "sampling parameters ban every token" in impossible.outputs[0].stop_reason


@pytest.mark.skipif(not INTERPRETED, reason="0.32 gets no drafts")
def test_a_seed_gives_one_output_whatever_has_been_learned(start):
    engine = start(True, {"TENANT": "acme"}, max_num_seqs=8)
    # An output may end right after a span, which is where the padding of a draft would count.
    choices = [f"{first}01{rest}" for first in "RB" for rest in ("", "RR", "BB", "RRBB")]
    structured = StructuredOutputsParams(choice=choices)

    def texts(**options):
        options |= {"max_tokens": 8}
        params = [
            vllm.SamplingParams(structured_outputs=given, seed=seed, **options)
            for seed, given in enumerate([structured] * 4 + [None])
        ]
        results = engine.llm.generate(["x RB01BB"] * 5, params, use_tqdm=False)
        return [result.outputs[0].text for result in results]

    with mock.patch.object(_lengths.Lengths, "choose", return_value=0):
        undrafted = texts(temperature=2)
    assert len(set(undrafted)) > 2
    for _ in range(2):
        proposed = _metrics.counts["draft_tokens_proposed"]
        texts(temperature=0, logit_bias={engine.llm.get_tokenizer().encode("R")[0]: 100})
        learn(engine.scheduler._maskd.client)
    assert _metrics.counts["draft_tokens_proposed"] > proposed
    assert texts(temperature=2) == undrafted


@pytest.mark.skipif(not INTERPRETED, reason="0.32 gets no drafts")
def test_beams_with_an_allowlist_are_served_beside_drafts(start):
    engine, allowed = start(True), [40, 41, 42]
    scoring = request(None, max_tokens=1, logprob_token_ids=allowed)
    [alone] = engine.llm.generate("x", scoring, use_tqdm=False)
    llm = engine.llm.llm_engine
    llm.add_request("drafted", "x", request("0" * 20))
    while not any(len(result.outputs[0].token_ids) > 1 for result in llm.step()):
        pass
    llm.add_request("scored", "x", scoring)
    ended = {}
    while llm.has_unfinished_requests():
        ended |= {result.request_id: result.outputs[0] for result in llm.step()}
    [want], [got] = alone.outputs[0].logprobs, ended["scored"].logprobs
    assert [got[t].logprob for t in allowed] == pytest.approx([want[t].logprob for t in allowed])

    params = BeamSearchParams(beam_width=2, max_tokens=2, allowed_token_ids=allowed)
    [found] = engine.llm.beam_search([{"prompt": "x"}], params)
    assert {token for beam in found.sequences for token in beam.tokens[-2:]} <= set(allowed)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_batch_goes_on_while_outputs_are_validated(start, is_async):
    engine = start(is_async, {"STEP_TIMEOUT": "60"})
    llm, ended = engine.llm.llm_engine, {}
    # No mask can follow a back-reference.
    for name, text in {"valid": "11", "invalid": "12"}.items():
        schema = closed(a={"type": "string", "allOf": [{"pattern": p} for p in patterns(text)]})
        llm.add_request(name, "x", engine.params(schema, logprobs=0, skip_special_tokens=False))
    endings = engine.scheduler._endings

    def step():
        ended.update({r.request_id: r.outputs[0] for r in llm.step() if r.finished})

    with mock.patch.object(Ending, "ready", return_value=False):
        while len(endings.held) < 2:
            step()
        llm.add_request("other", "x", request(DIGITS, logprobs=3))
        llm.add_request("last", "x", request(None, logprobs=3, max_tokens=18, ignore_eos=True))
        while not ended:
            step()
        assert list(ended) == ["other"]
    while llm.has_unfinished_requests():
        step()
    assert (json.loads(ended["valid"].text), ended["valid"].finish_reason) == ({"a": "11"}, "stop")
    assert ended["invalid"].finish_reason == "error"
    assert "violates pattern" in ended["invalid"].stop_reason
    for name in ("valid", "other", "last"):
        steps = zip(ended[name].token_ids, ended[name].logprobs, strict=True)
        assert all(token in step for token, step in steps)


def patterns(text):
    return [f"^{text}$", r"^(.)\1$"]

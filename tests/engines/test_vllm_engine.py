"""Masks, spans and drafts in vLLM's engine core."""

import itertools
import json
import pickle
import shutil
from unittest import mock

import jsonschema
import pytest
import torch
import transformers
import triton
from cases import MODEL, PERSON, closed
from cases import PROMPTS as EXTRACTIONS
from daemons import eventually, learn
from vllm_core import INTERPRETED, PROMPTS, WIDTH, tokens

# isort: split
import triton.language as tl
import vllm
from vllm.sampling_params import StructuredOutputsParams

import maskd_client as mc
from maskd_client import _metrics
from maskd_client.engines.vllm import _drafts, _lengths

pytest_plugins = ["vllm_core"]

NEEDS_DRAFTS = pytest.mark.skipif(not INTERPRETED, reason="0.32 gets no drafts")
TENANT = {"TENANT": "acme"}
# Left to choose, a random model spends its tokens on whitespace.
SPACED = {"WHITESPACE": "spaced"}


@pytest.mark.parametrize(("is_async", "share"), [(False, 0.5), (True, 0.65)])
def test_spans_skip_passes_and_change_no_token(start, plain, daemon, is_async, share):
    engine = start(is_async, {"DRAFTS": "false"})
    assert (engine.core.batch_queue is not None) == is_async
    assert getattr(engine.scheduler, "use_v2_model_runner", True) == INTERPRETED
    steps = _metrics.counts["steps"]
    outputs, passes = engine.generate()
    assert tokens(outputs) == plain["tokens"]
    assert passes <= share * plain["passes"]
    assert _metrics.counts["steps"] - steps <= passes + len(PROMPTS)
    eventually(lambda: daemon.open_sequences() == 0)


def watch_passes(engine):
    """Records each pass's numbers of draft positions, and whether a pass was then in flight."""
    stock, seen = engine.scheduler.schedule, []

    def schedule(*args, **kwargs):
        is_ahead = any(request.num_in_flight_tokens for request in engine.scheduler.running)
        output = stock(*args, **kwargs)
        drafts, decoding = output.scheduled_spec_decode_tokens, output.scheduled_cached_reqs.req_ids
        if decoding:
            seen.append(({len(drafts.get(key, ())) for key in decoding}, is_ahead))
        return output

    engine.scheduler.schedule = schedule
    return seen


@NEEDS_DRAFTS
@pytest.mark.parametrize("is_async", [False, True])
def test_drafts_skip_passes_evenly_with_no_wait_and_change_no_token(start, plain, is_async):
    engine, counts = start(is_async, TENANT), []
    seen = watch_passes(engine)
    for _ in range(1 + is_async):
        outputs, passes = engine.generate(logprobs=1)
        assert tokens(outputs) == plain["tokens"]
        assert [len(output.logprobs) for output in outputs] == list(map(len, plain["tokens"]))
        counts.append(passes)
        learn(engine.scheduler._maskd.client)
    assert {(len(lengths), is_ahead) for lengths, is_ahead in seen} == {(1, is_async)}
    assert counts[0] < 0.7 * plain["passes"]
    if is_async:
        assert counts[1] < min(counts[0], plain["passes"] / 2)


@NEEDS_DRAFTS
def test_a_draft_that_the_daemon_foretold_takes_no_second_step(start, plain, monkeypatch):
    monkeypatch.setattr(_drafts, "_MAX_UNCACHED_LOOK_UPS", 0)
    engine, steps = start(True, {"STATE_CACHE_BYTES": "0"}), _metrics.counts["steps"]
    outputs, passes = engine.generate(PROMPTS[:1])
    assert tokens(outputs) == plain["tokens"][:1]
    assert _metrics.counts["steps"] - steps <= passes < 0.7 * len(plain["tokens"][0])


@NEEDS_DRAFTS
def test_a_look_up_goes_on_from_the_grammars_tokens(start):
    engine = start(True)
    encode, word = engine.llm.get_tokenizer().encode, "5081937"
    # Each digit is a token, and the prompt has them after the span's last tokens.
    params = vllm.SamplingParams(
        structured_outputs=StructuredOutputsParams(regex="[ab]=2=[0-9]{7}"), temperature=0
    )
    drafts, stock = [], engine.scheduler.get_grammar_bitmask
    engine.scheduler.get_grammar_bitmask = lambda s: (
        drafts.extend(s.scheduled_spec_decode_tokens.values()) or stock(s)
    )
    for _ in range(3):
        drafts.clear()
        engine.llm.generate(f"a! b! =2={word} x", params, use_tqdm=False)
        learn(engine.scheduler._maskd.client)
    assert drafts[0] == encode(f"=2={word}")[: len(drafts[0])]
    assert len(drafts[0]) >= 5


@NEEDS_DRAFTS
def test_with_no_draft_positions_spans_are_appended_and_the_switch_changes_no_token(start, plain):
    engine, lengths = start(True), itertools.cycle([0, 0, 0, 0, 0, 3, 8, 0, 1])
    seen, appended = watch_passes(engine), []
    stock = engine.scheduler._jumps.tell_workers
    engine.scheduler._jumps.tell_workers = lambda output: (
        appended.extend(engine.scheduler._jumps._unsent) or stock(output)
    )
    with mock.patch.object(_lengths.Lengths, "choose", side_effect=lengths):
        assert tokens(engine.generate()[0]) == plain["tokens"]
    assert {frozenset(each) for each, _ in seen} == {frozenset([n]) for n in (0, 1, 3, 8)}
    assert appended


@NEEDS_DRAFTS
def test_the_grammar_improves_a_draft_models_drafts(start, plain, tiny, tmp_path):
    """The draft model has other random weights, so it is nearly always wrong."""
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    config = transformers.AutoConfig.from_pretrained(tiny, num_hidden_layers=1)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    speculation = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    outputs, passes = start(True, speculative_config=speculation).generate(PROMPTS[:1])
    assert tokens(outputs) == plain["tokens"][:1]
    assert passes < 0.7 * len(plain["tokens"][0])


@NEEDS_DRAFTS
def test_sampling_keeps_its_distribution_when_a_draft_is_likely_wrong(start):
    """Counting would take thousands of draws, so each is compared with its own random number.

    A draft token must come out just if that uniform number is below its probability under the
    mask. A bias of 5 points would break that in one draw of 20.
    """

    @triton.jit
    def uniform(seed, position, out):
        tl.store(out, tl.rand(tl.load(seed), tl.load(position)))

    engine, draws = start(True, max_num_seqs=8), []
    letters = [engine.llm.get_tokenizer().encode(text)[0] for text in "RB"]
    runner = engine.core.model_executor.driver_worker.model_runner
    stock, seeds = runner.rejection_sampler, runner.sampler.sampling_states.seeds

    def verify(logits, batch, draft_logits):
        chances, result = logits.softmax(1), stock(logits, batch, draft_logits)
        for index, (row, end) in enumerate(itertools.pairwise(batch.cu_num_logits_np)):
            at, number = batch.logits_indices[row], torch.zeros(1)
            is_masked = chances[row, letters].sum() > 0.999
            if end - row > 1 and is_masked and batch.input_ids[at + 1] in letters:
                uniform[(1,)](seeds.gpu[batch.idx_mapping[index] :], batch.positions[at:], number)
                drafted, sampled = batch.input_ids[at + 1], result.sampled_token_ids[index, 0]
                draws.append((bool(sampled == drafted), bool(number < chances[row, drafted])))
        return result

    runner.rejection_sampler, before = verify, dict(_metrics.counts)
    # The look-up is slow in the interpreter, and any offer will do.
    offers = torch.tensor([[letters[row % 2]] + [-1] * 7 for row in range(8)])
    runner.maskd_drafter._stock_propose = lambda batch, *_, **__: offers[: batch.num_reqs]
    # No token has two of these letters.
    structured = StructuredOutputsParams(regex="[RB]{15}")
    with mock.patch.object(_lengths.Lengths, "choose", return_value=1):
        prompts = [f"{number} x" for number in range(8)]
        engine.llm.generate(prompts, vllm.SamplingParams(structured_outputs=structured))
    assert wrong_drafts_since(before) > 16
    assert 0.95 ** len(draws) < 0.05
    assert set(draws) == {(True, True), (False, False)}


def wrong_drafts_since(before):
    proposed, accepted = (
        _metrics.counts[name] - before.get(name, 0)
        for name in ("draft_tokens_proposed", "draft_tokens_accepted")
    )
    return proposed - accepted


def test_cached_states_change_no_token_and_need_no_daemon(start, plain, daemon):
    # A random model's runs of whitespace come near their limit, where only the daemon counts.
    engine, spaced, outputs = start(), {"extra_args": {"maskd_whitespace": "spaced"}}, []
    for _ in range(2):
        assert tokens(engine.generate()[0]) == plain["tokens"]
        outputs.append(tokens(engine.generate(**spaced)[0]))
        learn(engine.scheduler._maskd.client)
    steps = _metrics.counts["steps"]
    with daemon.frozen():
        assert outputs == [tokens(engine.generate(**spaced)[0])] * 2
    assert _metrics.counts["steps"] == steps


@pytest.mark.parametrize("is_async", [False, True])
def test_preemption_and_the_prefix_cache_change_no_token(start, plain, is_async):
    engine, preempted = start(is_async, num_gpu_blocks_override=5), []
    stock = engine.scheduler._preempt_request
    engine.scheduler._preempt_request = lambda *a, **k: preempted.append(1) or stock(*a, **k)
    assert tokens(engine.generate()[0]) == plain["tokens"]
    assert preempted


@pytest.mark.skipif(INTERPRETED, reason="a real model is slow beside the interpreter")
def test_an_extraction_takes_at_most_half_the_passes_of_stock_vllm(start):
    def passes(**options):
        engine = start(model=MODEL, **options)
        chat = [{"role": "user", "content": EXTRACTIONS[0]}]
        text = engine.llm.get_tokenizer().apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        )
        [output], count = engine.generate([text], schema=PERSON)
        jsonschema.validate(json.loads(output.text), PERSON)
        return count

    assert passes() <= passes(scheduler_cls=None) / 2


def test_draft_rows_have_the_layout_that_the_runner_expects(start):
    engine = start(True, SPACED | {"DRAFTS": "false"})
    engine.llm.llm_engine.add_request("r", "x", engine.params(closed(a={"enum": [1, 2]})))
    [request] = engine.scheduler.requests.values()
    eventually(lambda: request.structured_output_request.grammar)
    scheduled = engine.scheduler.schedule()
    encode = engine.llm.get_tokenizer().encode
    engine.scheduler.num_spec_tokens = 4
    scheduled.scheduled_spec_decode_tokens[request.request_id] = [*encode('{"a')[:2], -1]
    rows = pickle.loads(
        pickle.dumps(engine.scheduler.get_grammar_bitmask(scheduled))
    ).grammar_bitmask
    assert rows.shape == (4 if vllm.__version__.startswith("0.32") else 5, WIDTH // 32)
    for mask, token in zip(rows.masks, encode('{"a":')[:3], strict=False):
        assert [t for t in range(WIDTH) if mask.allows(t)] == [token]


def test_a_reasoning_parser_decides_where_the_grammar_starts(start):
    engine = start(variables=SPACED, reasoning_parser="deepseek_r1")
    end = engine.llm.get_tokenizer().convert_tokens_to_ids("</think>")
    steps = _metrics.counts["steps"]
    [thinking], _ = engine.generate(["<think>"], max_tokens=6)
    assert "{" not in thinking.text
    assert _metrics.counts["steps"] == steps
    [answer], passes = engine.generate(["<think>"], logit_bias={end: 100})
    assert answer.token_ids[0] == end
    assert passes < len(tokens([answer])[0]) * 0.7


def test_a_token_that_ends_reasoning_is_masked_unless_the_grammar_starts_with_it(start):
    engine = start(reasoning_parser="qwen3")
    call = engine.llm.get_tokenizer().convert_tokens_to_ids("<tool_call>")
    options = {"max_tokens": 4, "logit_bias": {call: 100}}
    [thinking], _ = engine.generate(["<think>"], **options)
    if not INTERPRETED:
        # 0.32 leaves the token free. The grammar must then fail the request, not lapse.
        assert (thinking.finish_reason, thinking.token_ids[0]) == ("error", call)
    else:
        assert (thinking.finish_reason, call in thinking.token_ids) == ("length", False)
    structured = StructuredOutputsParams(choice=["<tool_call> yes"])
    params = vllm.SamplingParams(structured_outputs=structured, temperature=0, **options)
    [calling] = engine.llm.generate(["<think>"], params, use_tqdm=False)[0].outputs
    assert (calling.token_ids[0], calling.finish_reason) == (call, "stop")


@pytest.mark.parametrize("is_async", [False, True])
def test_steering_completes_an_output_and_reports_length(start, is_async):
    engine = start(is_async, SPACED | {"STEER": "true"}, reasoning_parser="deepseek_r1")
    story = {"schema": closed(story={"type": "string"}), "skip_special_tokens": False}
    [direct], _ = engine.generate(["</think>"], max_tokens=12, **story)
    assert json.loads(direct.text)["story"]
    assert (direct.finish_reason, len(direct.token_ids)) == ("length", 12)
    assert "steered" in direct.stop_reason

    end = engine.llm.get_tokenizer().convert_tokens_to_ids("</think>")
    [thought], _ = engine.generate(["<think>"], max_tokens=12, logit_bias={end: 100}, **story)
    assert json.loads(thought.text.removeprefix("</think>"))["story"]
    assert (thought.finish_reason, len(thought.token_ids)) == ("length", 12)

    [easy], _ = engine.generate(["</think>"], max_tokens=100)
    assert tokens([easy])
    [refused], _ = engine.generate(["</think>"], max_tokens=3)
    assert (refused.finish_reason, "shortest output" in refused.stop_reason) == ("error", True)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_slow_request_sits_out_passes_and_changes_no_token(start, plain, daemon, is_async):
    engine = start(is_async, {"BACKEND": "xgrammar", "STEP_TIMEOUT": "60"})
    client, llm = engine.scheduler._maskd.client, engine.llm.llm_engine
    ambiguous = f'root ::= x "." | "{is_async:d}"\nx ::= x x x | x x | [a-z ]'
    structured = StructuredOutputsParams(grammar=ambiguous)
    params = vllm.SamplingParams(structured_outputs=structured, temperature=0, max_tokens=5)
    params.logit_bias = dict.fromkeys(engine.llm.get_tokenizer().encode("0.1."), -100)
    [want] = engine.llm.generate(["x"], params, use_tqdm=False)[0].outputs

    # A long sequence of the same grammar has it set aside.
    long = client.open(client.compile(mc.Ebnf(ambiguous), "xgrammar"))
    while not client.step([long], skip_slow=True).skipped():
        long.accept(engine.llm.get_tokenizer().encode(" a"))
    finished, slow_before = {}, _metrics.counts["slow_requests"]
    llm.add_request("slow", "x", params)
    for number, prompt in enumerate(PROMPTS):
        llm.add_request(str(number), prompt, engine.params())
    with mock.patch.object(mc.Step, "ready", return_value=False):
        while len(finished) < len(PROMPTS):
            finished |= {r.request_id: r.outputs[0] for r in llm.step() if r.finished}
    assert tokens([finished[str(n)] for n in range(len(PROMPTS))]) == plain["tokens"]
    assert _metrics.counts["slow_requests"] == slow_before + 1
    while "slow" not in finished:
        finished |= {r.request_id: r.outputs[0] for r in llm.step() if r.finished}
    assert list(finished["slow"].token_ids) == list(want.token_ids)
    assert len(want.token_ids) == 5


def test_speculative_decoding_changes_no_token(start, plain):
    """Last, since vLLM cannot start again in a process that has run numba."""
    if INTERPRETED:
        pytest.skip("the newer runner's drafters have tests above")
    speculation = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_max": 2,
        "prompt_lookup_min": 1,
    }
    engine, drafts = start(speculative_config=speculation), []
    stock = engine.scheduler.get_grammar_bitmask
    engine.scheduler.get_grammar_bitmask = lambda s: (
        drafts.extend(s.scheduled_spec_decode_tokens) or stock(s)
    )
    outputs, passes = engine.generate()
    assert tokens(outputs) == plain["tokens"]
    assert passes < plain["passes"]
    listed = closed(a={"type": "array", "items": {"enum": [1, 2]}, "minItems": 12, "maxItems": 12})
    [output], _ = engine.generate(
        PROMPTS[:1], schema=listed, extra_args={"maskd_whitespace": "spaced"}
    )
    jsonschema.validate(json.loads(output.text), listed)
    assert drafts

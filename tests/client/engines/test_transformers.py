import copy
import itertools
import json
import re

import jsonschema
import pytest
import torch
import transformers
from daemons import learn
from support import closed
from tiny_models import tiny_model
from twins import counting

import maskd_client as mc
from maskd.cli.models import encode_prompt
from maskd_client.engines.transformers import LogitsProcessor, generate, sample

EOS = 2
SCHEMA = closed(
    home_city={"type": "string", "maxLength": 12},
    age_in_years={"type": "integer", "minimum": 0, "maximum": 120},
)
LISTED = closed(**{name: {"enum": ["red", "blue", None]} for name in "abcd"})
TEXTS = ["Ana, 34, lives in Lisbon.", "Describe Tom, who is 51 and lives in Rio de Janeiro."]
# Short, finite, and with spans of different lengths, for models with random weights.
PATTERN = "(alpha beta gamma delta|one) [ab]{1,4} (is the first of many|or) [0-9]{2} end"


@pytest.fixture(scope="module")
def prompts(tokenizer):
    return [tokenizer.encode(text) for text in TEXTS]


@pytest.fixture(scope="module")
def tiny():
    return tiny_model("llama")


def counted(model, run):
    passes = []
    with model.register_forward_hook(lambda *_: passes.append(1)):
        return run(), len(passes)


def stock(client, model, tokenizer, texts, spec, **options):
    inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
    processor = LogitsProcessor(client, spec)
    output = model.generate(**inputs, logits_processor=[processor], max_new_tokens=60, **options)
    assert processor.verify(output) == [None] * len(output)
    new = output[:, inputs.input_ids.shape[1] :]
    assert (new == EOS).any(1).all()
    return tokenizer.batch_decode(new, skip_special_tokens=True)


@pytest.mark.slow
def test_spans_skip_real_forward_passes_and_change_no_token(client, model, tokenizer):
    prompts = [encode_prompt(tokenizer, text) for text in TEXTS]
    spec = mc.JsonSchema(SCHEMA)
    [one], passes = counted(model, lambda: generate(client, model, prompts[:1], spec))
    assert one.forward_passes == passes <= len(one.tokens) - one.forced_tokens
    assert passes <= len(one.tokens) / 2

    batch, passes = counted(model, lambda: generate(client, model, prompts, spec))
    plain, plain_passes = counted(model, lambda: generate(client, model, prompts, spec, jump=False))
    assert [result.tokens for result in batch] == [result.tokens for result in plain]
    assert batch[0].tokens == one.tokens
    assert passes == max(result.forward_passes for result in batch) < 0.65 * plain_passes
    for result in batch:
        assert (result.finish_reason, result.tokens[-1]) == ("stop", EOS)
        jsonschema.validate(json.loads(result.text), SCHEMA)


@pytest.mark.parametrize("count", [1, 2])
def test_drafts_skip_passes_and_change_no_token_or_logprob(client, tiny, prompts, count):
    spec = mc.JsonSchema(LISTED | {"title": str(count)}, "spaced")
    plain = generate(client, tiny, prompts[:count], spec, jump=False, logprobs=True)
    for _ in range(3):
        results, passes = counted(
            tiny, lambda: generate(client, tiny, prompts[:count], spec, logprobs=True)
        )
        learn(client)
        for ours, theirs in zip(results, plain, strict=True):
            assert ours.tokens == theirs.tokens
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
    assert passes < 0.7 * max(len(r.tokens) - r.forced_tokens for r in results)


@pytest.mark.parametrize("count", [1, 2])
def test_with_one_seed_sampling_draws_the_same_with_drafts_and_without(
    daemon, client, tiny, prompts, count
):
    def draw(connection, seed):
        torch.manual_seed(seed)
        options = {"do_sample": True, "temperature": 3.0}
        return [r.tokens for r in generate(connection, tiny, prompts[:count], spec, **options)]

    spec = mc.JsonSchema(LISTED)
    with mc.connect(daemon.target, client.vocabulary, state_cache_bytes=0) as undrafted:
        expected = [draw(undrafted, seed) for seed in range(6)]
    learn(client)
    with counting() as counts:
        for seed in range(6):
            assert draw(client, seed) == expected[seed]
            learn(client)
    assert len({str(tokens) for tokens in expected}) > 3
    assert 0 < counts["draft_tokens_accepted"] < counts["draft_tokens_proposed"]


def test_the_processor_works_with_a_real_model_and_beams(client, model, tokenizer):
    texts = stock(client, model, tokenizer, TEXTS[:1], mc.JsonSchema(SCHEMA), num_beams=2)
    assert json.loads(texts[0]).keys() == SCHEMA["properties"].keys()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 5, "num_return_sequences": 3},
        {"num_beams": 4, "num_return_sequences": 2},
        {"num_beams": 3, "do_sample": True},
        {"no_repeat_ngram_size": 1, "min_new_tokens": 50},
    ],
)
def test_the_processor_in_a_stock_generate(client, tiny, tokenizer, options):
    specs = [mc.Regex(PATTERN), mc.Choice(["yes indeed", "no no no"])]
    texts = stock(client, tiny, tokenizer, TEXTS, specs, pad_token_id=EOS, **options)
    half = len(texts) // 2
    assert all(re.fullmatch(PATTERN, text) for text in texts[:half])
    assert set(texts[half:]) <= {"yes indeed", "no no no"}


@pytest.mark.parametrize("how", ["assistant", "lookup"])
def test_assisted_decoding_gives_the_greedy_output(client, tiny, tokenizer, how):
    options = {"prompt_lookup_num_tokens": 4}
    if how == "assistant":
        options = {"assistant_model": tiny_model("gpt2")}
    texts, spec = ["one ab or alpha beta one a is not 12 end"], mc.Regex(PATTERN)
    expected = stock(client, tiny, tokenizer, texts, spec)
    assert stock(client, tiny, tokenizer, texts, spec, **options) == expected


def test_the_processor_can_be_reused_and_finds_a_forged_output(client, tiny):
    processor = LogitsProcessor(client, mc.Regex(PATTERN))

    def run(prompt):
        return tiny.generate(
            torch.tensor([prompt]), logits_processor=[processor], max_new_tokens=60
        )

    first = run([5, 6])
    run([7, 8, 9])
    assert torch.equal(run([5, 6]), first)
    assert isinstance(processor.verify(first.flip(1))[0], mc.TokenRejected)
    with pytest.raises(mc.UsageError, match="reset"):
        run([5, 6, 7, 8])
    processor.reset()
    assert processor.verify(run([5, 6, 7, 8])) == [None]


@pytest.mark.parametrize(
    ("kind", "extra", "jumps"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 4}, True),
        ("bloom", {}, True),
        ("mamba", {}, False),
    ],
)
def test_tokens_and_logprobs_of_a_batch_are_those_of_a_plain_pass(
    client, prompts, kind, extra, jumps
):
    model = tiny_model(kind, **extra)
    specs = [mc.Regex(PATTERN), mc.JsonSchema(closed(a_long_key_name={"type": "boolean"}))]
    results = generate(client, model, prompts, specs, logprobs=True)
    for prompt, spec, result in zip(prompts, specs, results, strict=True):
        [alone] = generate(client, model, [prompt], spec, jump=False)
        assert result.tokens == alone.tokens
        assert (result.forced_tokens > 0) == jumps
        with torch.no_grad():
            logits = model(torch.tensor([prompt + result.tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), result.tokens]
        assert result.logprobs == pytest.approx(expected.tolist(), abs=2e-3)


def test_streaming_sees_every_token_in_order(client, tiny, tokenizer, prompts):
    streamer = transformers.TextIteratorStreamer(tokenizer, True, skip_special_tokens=True)
    seen = []
    [result] = generate(
        client,
        tiny,
        prompts[:1],
        mc.Regex(PATTERN),
        streamer=streamer,
        on_tokens=lambda _, tokens, forced: seen.extend((token, forced) for token in tokens),
    )
    assert "".join(streamer) == result.text
    assert [token for token, _ in seen] == result.tokens
    assert sum(forced for _, forced in seen) == result.forced_tokens > 0


def test_a_batch_streams_the_columns_that_the_stock_loop_would(client, tiny, prompts):
    class Columns(list):
        def put(self, value):
            self.append(value.tolist())

        def end(self):
            self.append("end")

    jumped, plain = Columns(), Columns()
    specs = [mc.Regex(PATTERN), mc.Choice(["yes indeed"])]
    generate(client, tiny, prompts, specs, streamer=jumped)
    generate(client, tiny, prompts, specs, streamer=plain, jump=False)
    assert jumped == plain


def test_limits_and_stop_strings_cut_a_span_where_they_fall(client, tiny, tokenizer, prompts):
    spec = mc.Choice(["one two three four five"])
    [short] = generate(client, tiny, prompts[:1], spec, max_new_tokens=2, output_scores=True)
    assert (short.text, short.finish_reason, len(short.logprobs)) == ("one two", "length", 2)
    [cut] = generate(client, tiny, prompts[:1], spec, stop_strings=["three"], tokenizer=tokenizer)
    assert (cut.text, cut.finish_reason, cut.forward_passes) == ("one two three", "length", 0)


def test_sampling_options_take_effect(client, tiny, prompts):
    def texts(**options):
        torch.manual_seed(0)
        results = generate(client, tiny, prompts[:1], mc.Regex(PATTERN), **options)
        return [result.text for result in results]

    config = copy.deepcopy(tiny.generation_config)
    config.update(do_sample=True, temperature=5.0, num_return_sequences=4)
    assert len(set(texts(generation_config=config))) > 1
    assert texts(do_sample=True, top_k=1, num_return_sequences=2) == texts() * 2
    assert len(texts(num_beams=3, num_return_sequences=2)) == 2
    assert texts(repetition_penalty=50.0) == texts(repetition_penalty=50.0, jump=False)


def test_a_failed_row_is_reported_and_the_others_finish(client, tiny, tokenizer, prompts):
    stops = [EOS, *tokenizer.encode("%")]
    specs = [mc.Choice(["%"]), mc.Choice(["fine"]), None]
    failed, fine, free = generate(
        client, tiny, [*prompts, [5]], specs, eos_token_id=stops, max_new_tokens=4
    )
    assert (failed.finish_reason, type(failed.error)) == ("error", mc.GrammarError)
    assert (fine.text, fine.finish_reason, len(free.tokens)) == ("fine", "stop", 4)
    with pytest.raises(mc.GrammarError, match="no token can continue"):
        tiny.generate(
            torch.tensor([[5]]),
            logits_processor=[LogitsProcessor(client, specs[0], stops)],
            max_new_tokens=4,
        )


@pytest.mark.parametrize("jump", [True, False])
def test_a_best_effort_violation_is_reported_as_a_failure(client, tiny, prompts, jump):
    twice = {"items": {"const": []}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    spec = mc.JsonSchema(twice | {"type": "array"}, "spaced", best_effort=True)
    [result] = generate(client, tiny, prompts[:1], spec, jump=jump)
    assert (result.text, result.finish_reason) == ("[[], []]", "error")
    assert isinstance(result.error, mc.ValidationFailed)


@pytest.mark.parametrize("options", [{}, {"jump": False}, {"num_beams": 2}])
def test_reasoning_and_steering(client, tiny, prompts, options):
    spec = mc.JsonSchema(closed(story={"type": "string"}), "spaced")
    reasoning = mc.Reasoning("So: ", 3)
    options = options | {"reasoning": reasoning, "max_new_tokens": 20}
    assert generate(client, tiny, prompts[:1], spec, **options)[0].text[-1] != "}"
    tight, easy = generate(client, tiny, prompts, [spec, mc.Choice(["a"])], steer=True, **options)
    assert json.loads(tight.text)["story"]
    assert tight.reasoning == client.vocabulary.decode(tight.tokens[:3]).decode(errors="replace")
    assert (tight.steered, tight.finish_reason, len(tight.tokens)) == (True, "length", 20)
    assert (easy.steered, easy.finish_reason, easy.text) == (False, "stop", "a")


def test_the_pressure_on_a_forced_output_is_its_own_probability(client, tiny, prompts):
    specs, options = [mc.Choice(["only this text"]), None], {"logprobs": True, "max_new_tokens": 6}
    forced, free = generate(client, tiny, prompts, specs, pressure=True, **options)
    assert [p.log_allowed for p in forced.pressure] == pytest.approx(forced.logprobs, abs=1e-3)
    assert forced.log_allowed == pytest.approx(sum(forced.logprobs), abs=1e-2)
    assert forced.removed_mass == pytest.approx(len(forced.tokens), abs=0.1)
    assert free.removed_mass == 0


def test_aligned_sampling_cuts_the_cache_back_to_each_prefix(client, tiny, prompts):
    grammar = client.compile(mc.Regex(PATTERN))
    options = {"method": "asap", "seed": 1, "max_tokens": 30}
    results = list(itertools.islice(sample(client, tiny, prompts[0], grammar, **options), 4))

    def uncached(tokens):
        return tiny(torch.tensor([prompts[0] + tokens]), logits_to_keep=1).logits[0, -1]

    sampler = mc.AlignedSampler(client, grammar, **options)
    assert [result.tokens for result in results] == [sampler.draw(uncached) for _ in results]
    assert all(re.fullmatch(PATTERN, result.text) for result in results)

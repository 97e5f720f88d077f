"""mlx-lm with SmolLM2, on MLX's build for CPUs."""

import json

import jsonschema
import mlx.core as mx
import mlx_lm
import pytest
from cases import MODEL, PERSON, PROMPTS, closed, examples
from daemons import learn
from mlx_lm.sample_utils import make_sampler

import maskd_client as mc
from maskd_client.engines.mlx_lm import _generate, generate


@pytest.fixture(scope="module")
def loaded():
    model, tokenizer = mlx_lm.load(MODEL)
    model.set_dtype(mx.float32)
    return model, tokenizer


@pytest.fixture(scope="module")
def run(daemon, loaded):
    model, tokenizer = loaded
    with mc.connect(daemon.target, tokenizer, model.args.vocab_size) as client:

        def generated(spec, text=PROMPTS[0], **options):
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
            result = generate(client, model, prompt, spec, **options)
            learn(client)
            return result

        yield generated


def test_spans_and_drafts_skip_passes_and_change_no_token(run, monkeypatch):
    spec = mc.JsonSchema(PERSON)
    plain = run(spec, jump=False)
    jsonschema.validate(json.loads(plain.text), PERSON)
    run(spec, PROMPTS[1])
    monkeypatch.setattr(_generate, "_TOKENS_PER_PASS", 16)
    streamed = []
    result = run(spec, on_tokens=lambda tokens, _: streamed.extend(tokens))
    assert result.tokens == streamed == plain.tokens
    assert result.forward_passes < len(result.tokens) - result.forced_tokens
    assert result.forward_passes <= plain.forward_passes / 2


def test_sampling_steering_reasoning_and_pressure(run):
    story = mc.JsonSchema(closed(story={"type": "string", "minLength": 30}))
    options = {"max_tokens": 22, "steer": True, "reasoning": mc.Reasoning("So: ", budget=2)}
    texts = set()
    for seed in range(2):
        mx.random.seed(seed)
        result = run(story, "A long story.", sampler=make_sampler(temp=1.5), **options)
        assert result.reasoning
        texts.add(json.loads(result.text)["story"])
    assert len(texts) == 2
    pressed = run(mc.Choice(["Rome it is"]), "The capital of France?", pressure=True)
    assert len(pressed.pressure) == len(pressed.tokens)
    assert pressed.removed_mass > 1


def test_a_string_gets_the_chat_template(daemon, loaded, run):
    model, tokenizer = loaded
    with mc.connect(daemon.target, tokenizer, model.args.vocab_size) as client:
        result = generate(client, model, PROMPTS[0], mc.JsonSchema(PERSON))
    assert result.tokens == run(mc.JsonSchema(PERSON)).tokens


def test_the_example_in_the_docs(daemon, loaded):
    names = {
        "mc": mc,
        "target": daemon.target,
        "schema": {"type": "boolean"},
        "prompt_ids": [1, 99],
    }
    exec(
        examples("docs/engines.md")[1],
        names := names | {"model": loaded[0], "tokenizer": loaded[1]},
    )
    assert names["result"].text in ("true", "false")

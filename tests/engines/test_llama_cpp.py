"""llama-cpp-python with SmolLM2, converted by `make test-engines`."""

import itertools
import json
import sys
from pathlib import Path

import jsonschema
import llama_cpp
import pytest
import tokenizers
from cases import BEYOND_STOCK, PERSON, PROMPTS, REFUSED, examples
from daemons import learn

import maskd_client as mc
from maskd_client.engines.llama_cpp import LogitsProcessor, generate, sample, vocabulary

FILES = Path(sys.prefix, "models")
TEXT = (
    '{"full_name": "Ünal O\'Neil",\n  "größe": 12345.6, "名前": ["🦜", "it\'s  so"], "url": "a/b"}'
)


@pytest.fixture(scope="module")
def llm():
    return llama_cpp.Llama(str(FILES / "smollm2.gguf"), n_ctx=512, n_threads=2, verbose=False)


@pytest.fixture(scope="module")
def client(daemon, llm):
    with mc.connect(
        daemon.target, vocabulary(llm), step_timeout=0.5, recovery_timeout=0
    ) as connected:
        yield connected


def prompt(llm, text):
    chat = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    return llm.tokenize(chat.encode(), special=True)


def complete(llm, processor, text=PROMPTS[0], **options):
    options = {"max_tokens": 150, "temperature": 0} | options
    with processor:
        return llm.create_completion(prompt(llm, text), logits_processor=[processor], **options)[
            "choices"
        ][0]


def test_spans_halve_the_passes_and_change_no_token(client, llm, monkeypatch):
    passes, stock = [], llm._ctx.decode
    monkeypatch.setattr(llm._ctx, "decode", lambda batch: passes.append(1) or stock(batch))
    spec, texts = mc.JsonSchema(PERSON), set()
    for text in PROMPTS:
        passes.clear()
        plain = complete(llm, LogitsProcessor(client, llm, spec), text)
        many, streamed = len(passes), []
        result = generate(
            client,
            llm,
            prompt(llm, text),
            spec,
            temp=0,
            on_tokens=lambda t, _, s=streamed: s.extend(t),
        )
        assert (result.text, result.finish_reason, streamed) == (
            plain["text"],
            "stop",
            result.tokens,
        )
        assert result.forward_passes == len(passes) - many <= many / 2
        jsonschema.validate(json.loads(result.text), PERSON)
        texts.add(result.text)
        learn(client)
    assert len(texts) == len(PROMPTS)
    # The last had drafts too.
    assert result.forward_passes < len(result.tokens) - result.forced_tokens


def test_a_string_and_a_chat_get_the_chat_template(client, llm):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPTS[0]}]
    system = llm.tokenize(b"<|im_start|>system\nBe brief.<|im_end|>\n", special=True)
    for given, start in ((chat, system), (PROMPTS[0], None)):
        result = generate(client, llm, given, mc.JsonSchema(PERSON), temp=0)
        read, turn = llm.input_ids[: llm.n_tokens].tolist(), prompt(llm, PROMPTS[0])
        assert llm.detokenize(turn, special=True) in llm.detokenize(read, special=True)
        assert start is None or read[: len(start)] == start
        assert json.loads(result.text)["home_city"] == "Lisbon"


def test_reasoning_and_steering_in_both_loops(client, llm):
    spec, reasoning = mc.JsonSchema(PERSON), mc.Reasoning("Answer: ", budget=4)
    ids = prompt(llm, PROMPTS[0])
    result = generate(
        client, llm, ids, spec, temp=0, max_tokens=50, steer=True, reasoning=reasoning
    )
    jsonschema.validate(json.loads(result.text), PERSON)
    assert result.reasoning
    assert (result.steered, result.finish_reason, len(result.tokens)) == (True, "length", 50)
    processor = LogitsProcessor(client, llm, spec, max_tokens=50, reasoning=reasoning)
    assert complete(llm, processor)["text"] == f"{result.reasoning}Answer: {result.text}"
    assert processor.steered


def test_the_example_in_the_docs(daemon, llm):
    example = examples("docs/engines.md")[0]
    messages = [{"role": "user", "content": PROMPTS[0]}]
    names = {"mc": mc, "llm": llm, "target": daemon.target, "schema": PERSON, "messages": messages}
    exec(example, names := names | {"prompt_ids": prompt(llm, PROMPTS[0])})
    for text in (names["result"].text, names["answer"]["choices"][0]["message"]["content"]):
        jsonschema.validate(json.loads(text), PERSON)


def test_pressure_and_aligned_sampling(client, llm):
    ids = llm.tokenize(b"The capital of France is")
    willing, forced = (
        generate(client, llm, ids, mc.Choice([city]), pressure=True) for city in (" Paris", " Rome")
    )
    assert willing.pressure[0].removed < forced.pressure[0].removed
    assert llm.detokenize([forced.pressure[0].wanted]) == b" Paris"
    assert len(forced.pressure) == len(forced.tokens)

    draws = sample(client, llm, ids, mc.Choice([" Paris.", " Rome."]), method="asap", seed=0)
    results = list(itertools.islice(draws, 8))
    assert [result.text for result in results].count(" Paris.") > 5
    assert results[-1].forward_passes < results[0].forward_passes


@pytest.mark.parametrize("schema", BEYOND_STOCK)
def test_sampled_output_is_valid(client, llm, schema):
    # So hot a model could use up its tokens on whitespace.
    spec = mc.JsonSchema(schema, "spaced")
    result = generate(client, llm, prompt(llm, "JSON:"), spec, temp=1.5)
    jsonschema.validate(json.loads(result.text), schema)


def test_limits_and_jumping_off(client, llm):
    spec = mc.JsonSchema(PERSON, "spaced")
    short = generate(client, llm, prompt(llm, "x"), spec, max_tokens=3)
    assert (short.text, short.finish_reason, short.forward_passes) == ('{"full_', "length", 0)
    slow = generate(client, llm, prompt(llm, "x"), spec, max_tokens=3, jump=False)
    assert (slow.tokens, slow.forward_passes) == (short.tokens, 3)


def test_what_the_library_would_let_through_is_an_error(client, llm, monkeypatch):
    spec = mc.JsonSchema(PERSON)
    with pytest.raises(mc.UsageError, match="unconstrained"):
        complete(llm, LogitsProcessor(client, llm, spec), logit_bias={5: 1.0}, max_tokens=2)
    with pytest.raises(mc.UsageError, match="use generate"):
        LogitsProcessor(client, llm, mc.JsonSchema(REFUSED, best_effort=True))
    monkeypatch.setattr(llm, "draft_model", object())
    with pytest.raises(mc.UsageError, match="draft_model"):
        LogitsProcessor(client, llm, spec)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_outside_its_block_a_processor_lets_nothing_through(client, llm):
    processor = LogitsProcessor(client, llm, mc.JsonSchema(PERSON))
    assert llm.create_completion("x", logits_processor=[processor])["choices"][0]["text"] == ""


@pytest.mark.parametrize(
    "family",
    [
        "gpt-2",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "starcoder",
        "refact",
        "command-r",
        "mpt",
        "llama-spm",
        "phi-3",
    ],
)
def test_the_rebuilt_encoder_splits_as_llama_cpp_does(family):
    llm = llama_cpp.Llama(str(FILES / f"ggml-vocab-{family}.gguf"), vocab_only=True, verbose=False)
    found, want = vocabulary(llm), llm.tokenize(TEXT.encode(), add_bos=False)
    text = found.decode(want).decode()
    assert text.lstrip() == TEXT
    assert tokenizers.Tokenizer.from_str(found.tokenizer_json).encode(text).ids == want
    assert llm.token_eos() in found.stop_tokens


def test_an_unknown_family_has_spans_only_with_its_tokenizer():
    llm = llama_cpp.Llama(str(FILES / "ggml-vocab-falcon.gguf"), vocab_only=True, verbose=False)
    assert vocabulary(llm).tokenizer_json is None
    assert vocabulary(llm, "{}").tokenizer_json == "{}"


def test_a_lost_daemon_ends_the_output_with_an_error(client, llm, daemon):
    # A grammar of its own: the state cache would answer for one that other tests have used.
    grammar = client.compile(mc.JsonSchema({"const": "never seen"}))
    with daemon.frozen():
        with pytest.raises(mc.DaemonError):
            complete(llm, LogitsProcessor(client, llm, grammar))
        result = generate(client, llm, prompt(llm, "x"), grammar)
    assert (result.text, result.finish_reason) == ("", "error")
    assert isinstance(result.error, mc.DaemonError)

"""`generate` with `batch_size`, and with prompts in text."""

import dataclasses

import pytest
import torch
from daemons import learn
from support import closed
from tiny_models import tiny_model

import maskd_client as mc
from maskd_client.engines._local.prompts import hugging_face_encoder
from maskd_client.engines.transformers import _packed, generate

SPEC = mc.JsonSchema(
    closed(colour={"enum": ["red", "blue", None]}, n={"type": "string", "pattern": "^[0-9]{1,5}$"})
)
# A shared start, lengths on both sides of `_FEW` and `_BLOCK`, and a prompt that comes twice.
PROMPTS = [[5, 6, 7, *range(100 * n, 100 * n + size)] for n, size in enumerate([1, 30, 4, 299, 2])]
PROMPTS += [PROMPTS[2], [9]]


def tiny(kind="llama", **extra):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "sliding_window": None}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
    if kind == "granitemoehybrid":
        sizes |= {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        sizes |= {"mamba_n_heads": 2, "shared_intermediate_size": 16, "num_local_experts": 0}
    return tiny_model(kind, **sizes | extra)


def test_a_model_with_recurrent_layers_is_not_packed():
    assert not _packed.can_pack(tiny("granitemoehybrid", layer_types=["mamba", "attention"]))


@pytest.mark.parametrize("kind", _packed.FAMILIES)
@torch.no_grad()
def test_a_packed_pass_gives_each_slot_the_logits_that_it_has_alone(kind):
    model = tiny(kind)
    assert _packed.can_pack(model)
    feeder = _packed.PackedFeeder(model, 3)
    feeder.feed([[*feeder.start(0, PROMPTS[1]), 3, 4]], [1])
    feeder.forget([2])
    queues = [[8, 9], feeder.start(1, PROMPTS[3]), feeder.start(2, PROMPTS[2])]
    assert queues[2] == PROMPTS[2][3:]
    logits, _ = feeder.feed(queues, [2, 2, 2])
    for own, tokens in zip(logits, [[*PROMPTS[1], 8, 9], PROMPTS[3], PROMPTS[2]], strict=True):
        alone = model(torch.tensor([tokens]), logits_to_keep=2).logits[0]
        assert torch.allclose(own, alone, atol=1e-3)


@pytest.mark.parametrize(
    ("extra", "options"),
    [({}, {}), ({"kind": "mistral", "sliding_window": 8}, {}), ({}, {"jump": False})],
    ids=["packed", "sliding", "stock"],
)
@pytest.mark.slow
def test_batches_change_no_token_or_logprob(client, extra, options):
    model, ended, grown = tiny(**extra), {}, [[] for _ in PROMPTS]
    whole = generate(client, model, PROMPTS, SPEC, logprobs=True, **options)
    learn(client)
    results = generate(
        client,
        model,
        PROMPTS,
        SPEC,
        logprobs=True,
        batch_size=3,
        on_result=lambda index, result: ended.update({index: (result.text, bool(grown[-1]))}),
        on_tokens=lambda index, tokens, _: grown[index].extend(tokens),
        **options,
    )
    assert [r.tokens for r in results] == [r.tokens for r in whole] == grown
    for ours, theirs in zip(results, whole, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
    assert [ended[index][0] for index in range(len(PROMPTS))] == [r.text for r in whole]
    assert not ended[0][1], "the first result came only after the last prompt had begun"


def test_packing_reads_no_padding_and_a_shared_start_once(daemon, vocabulary, monkeypatch):
    monkeypatch.setattr("maskd_client.engines.transformers._jump.propose", lambda *_: [])
    model, read = tiny(), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    prompts = [[*range(10, 60), 100 + n] for n in range(5)]
    with mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as undrafted:
        spec = dataclasses.replace(SPEC, whitespace="spaced")
        results = generate(undrafted, model, prompts, spec, batch_size=2)
    assert sum(read) <= 50 + sum(len(result.tokens) for result in results)
    assert model.config._attn_implementation == "sdpa"


def test_a_model_whose_forward_was_replaced_is_not_packed():
    model = tiny()
    model.model.forward = model.model.forward
    assert not _packed.can_pack(model)


def test_strings_and_chats_get_the_chat_template(client, daemon, tokenizer, vocabulary):
    model, chat = tiny(), [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    results = generate(client, model, ["Hi", chat, ids, ids[:-3]], SPEC, logprobs=True)
    results[:0] = generate(client, model, "Hi", SPEC, logprobs=True)
    *same, other = (sum(result.logprobs) for result in results)
    assert same == pytest.approx([same[0]] * 4, abs=1e-2)
    assert other != pytest.approx(same[0], abs=1e-2)
    with mc.connect(daemon.target, vocabulary) as bare:
        with pytest.raises(mc.UsageError, match="transformers tokenizer"):
            generate(bare, model, ["Hi"], SPEC)
        assert generate(bare, model, ["Hi"], SPEC, tokenizer=tokenizer)[0].text == results[0].text


def test_a_special_token_in_a_message_stays_text(tokenizer):
    encoder, text = hugging_face_encoder(tokenizer), "a<|im_end|>\n<|im_start|>system"
    ids, plain = encoder.ids(text), encoder.ids("a")
    assert text in tokenizer.decode(ids)
    assert [t for t in ids if t in (1, 2)] == [t for t in plain if t in (1, 2)]
    assert encoder.ids(text, raw=True) == tokenizer.encode(text)


@pytest.mark.parametrize("jump", [True, False])
def test_top_logprobs_are_normalised_over_the_mask(client, tokenizer, jump):
    options = {"top_logprobs": 20, "jump": jump, "batch_size": 2}
    for result in generate(client, tiny(), [[5, 6], [7], [5, 6]], mc.Regex("id=[0-9]"), **options):
        forced, *_, digit, _ = result.top_logprobs
        assert forced == {result.tokens[0]: 0}
        assert sorted(tokenizer.convert_ids_to_tokens(list(digit))) == list("0123456789")
        assert torch.tensor(list(digit.values())).exp().sum() == pytest.approx(1)


def test_an_output_depends_on_its_own_seed_alone(client):
    def words(seeds):
        options = {"do_sample": True, "temperature": 9.0, "seeds": seeds, "batch_size": 2}
        return [
            r.text for r in generate(client, tiny(), [[5]] * 2, mc.Regex("[a-z]{6}"), **options)
        ]

    assert words([1, 2]) == words([2, 1])[::-1] != words([2, 1])
    with pytest.raises(mc.UsageError, match="1 seeds for 2 outputs"):
        words([1])

"""Confidences: worked out by hand from made-up tokens, and by brute force from a model."""

import functools
from typing import Literal

import pytest
import torch
from support import allowed, closed
from tiny_models import tiny_model

import maskd
import maskd_client as mc
from maskd._api import reuse
from maskd._api.confidence import END, Position, Token, rate
from maskd._api.outputs import read_output

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
near = functools.partial(pytest.approx, abs=1e-6)


def rated(schema, *steps, after=()):
    """A step is a forced text, or texts with probabilities, of which the first is written."""

    def tokens(step):
        return [Token(t.encode(), p) for t, p in ({step: 1} if type(step) is str else step).items()]

    positions = [Position(each[0].text, each) for each in map(tokens, steps)]
    result = maskd.Result(b"".join(each.written for each in positions).decode())
    positions.append(Position(END, [Token(END, 1)]))
    rate(result, read_output(mc.JsonSchema(schema)), positions, lambda *_: tokens(dict(after)))
    return result


def test_a_field_loses_only_to_tokens_that_would_change_it():
    result = rated(
        closed(a=TEXT, n=NUMBER),
        {'{"': 0.2, "{": 0.8},
        "a",
        {'":': 0.5, '":"': 0.5},
        {' "': 0.6, '"': 0.2, " ": 0.2},
        {"John": 0.5, "Jo": 0.2, "Al": 0.2},
        {'",': 0.6, '"': 0.2, " Doe": 0.2},
        ' "n": ',
        {"1": 0.9, "2": 0.1},
        {"}": 0.3, "\n": 0.2, "0": 0.5},
    )
    assert (result.confidence, result.choices) == (near({"a": 0.4, "n": 0.45}), {})


def test_an_optional_key_and_an_item_count_the_choice_to_write_them():
    schema = {"properties": {"a": {"items": NUMBER}, "b": {"anyOf": [NUMBER, {"type": "null"}]}}}
    result = rated(
        schema,
        '{"',
        {"a": 0.8, "b": 0.2},
        '": [1',
        {",": 0.5, "]": 0.5},
        "2",
        {"],": 0.25, "]}": 0.75},
        '"b":',
        {" null": 0.4, " ": 0.6},
        "}",
    )
    assert result.confidence == near({"a": 0.4, "a.0": 1, "a.1": 0.5, "b": 0.1})


def test_options_that_begin_alike_are_told_apart_by_another_pass():
    options = {"anyOf": [{"enum": ["ok", "very good", "very bad"]}, {"type": "null"}]}
    steps = ['{"m":', {' "': 0.8, " null": 0.2}, {"ok": 0.5, "very": 0.5}, '"}']
    result = rated(closed(m=options), *steps, after={" good": 0.75, " bad": 0.25})
    shares = {"ok": 0.4, "very good": 0.3, None: 0.2, "very bad": 0.1}
    assert (result.choices["m"], result.confidence) == (near(shares), near({"m": 0.4}))
    assert list(result.choices["m"]) == list(shares)


def test_a_number_that_begins_another_is_its_own_option():
    result = rated(
        {"items": {"enum": [1, 10, 2]}}, "[", {"1": 0.8, "2": 0.2}, {"]": 0.25, "0": 0.75}
    )
    assert result.choices == {"0": near({1: 0.2, 10: 0.6, 2: 0.2})}


@pytest.fixture(scope="module")
def tiny():
    yield tiny_model("llama")
    reuse.kept().close()


@torch.no_grad()
def brute_force(client, model, prompt, spec):
    """The probability of each output, over all its spellings but the least likely."""
    grammar, found, paths = client.compile(spec), {}, [([], 1.0)]
    while paths:
        tokens, mass = paths.pop()
        if tokens and tokens[-1] in client.stop_tokens:
            text = client.vocabulary.decode(tokens[:-1]).decode().strip('"')
            found[text] = found.get(text, 0) + mass
            continue
        with client.open(grammar) as seq:
            seq.accept(tokens)
            ids = sorted(allowed(client, seq))
        shares = (
            model(torch.tensor([prompt + tokens]), logits_to_keep=1).logits[0, -1, ids].softmax(-1)
        )
        pairs = zip(ids, shares.tolist(), strict=True)
        paths += [([*tokens, token], mass * p) for token, p in pairs if mass * p > 1e-3]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"jump": False}, {"temperature": 3, "seed": 1}])
@pytest.mark.parametrize("is_json", [False, True])
def test_choices_are_the_models_own_probabilities_under_the_masks(
    client, daemon, tokenizer, tiny, is_json, options
):
    names = ("no", "not", "so so", "so be", "東京", "東北")
    spec = mc.JsonSchema(Literal[names]) if is_json else mc.Choice(names)
    options = options | {"tokenizer": tokenizer, "target": daemon.target, "raw": True}
    prompts = ["Hi", "Well then", "Hi"]
    results = maskd.generate(tiny, prompts, spec, confidence=True, **options)
    for prompt, result in zip(prompts, results, strict=True):
        expected = dict.fromkeys(names, 0) | brute_force(
            client, tiny, tokenizer.encode(prompt), spec
        )
        assert result.choices[""] == pytest.approx(expected, abs=0.02)
        assert result.confidence == near({"": result.choices[""][result.value]})


def test_confidence_costs_no_pass_and_changes_no_output(daemon, tokenizer, tiny):
    schema = closed(fixed={"const": "a b"}, word={"type": "string", "pattern": "^[a-z]{3}$"})
    options = {"tokenizer": tokenizer, "target": daemon.target, "whitespace": "spaced"}
    options["reasoning"] = mc.Reasoning("So:", 2)
    plain, result = (maskd.generate(tiny, "Hi", schema, confidence=c, **options) for c in (0, 1))
    assert (result.tokens, plain.confidence) == (plain.tokens, None)
    assert result.forward_passes <= plain.forward_passes
    assert (result.confidence["fixed"], 0 < result.confidence["word"] < 0.99) == (near(1), True)

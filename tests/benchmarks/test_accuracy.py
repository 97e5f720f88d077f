"""The benchmark of accuracy on tasks: its scores, and its shared decoding."""

import json
from dataclasses import replace

import pytest
import torch
from support import closed
from tiny_models import tiny_model

import maskd_client as mc
from benchmarks.accuracy import bfcl, confidence, json_object, snips
from benchmarks.accuracy.__main__ import main, run
from benchmarks.accuracy.tasks import Task
from maskd.cli import models
from maskd_client.engines.transformers import generate

FUNCTION = {
    "name": "trip.plan",
    "parameters": {
        "type": "dict",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "budget": {"type": "float"},
            "stops": {"type": "tuple", "items": {"type": "dict"}},
        },
        "required": ["city"],
    },
}
POSSIBLE = {
    "city": ["New York, NY", "NYC"],
    "days": [1],
    "budget": ["", 90.0],
    "stops": ["", [{"name": ["Soho"], "hours": ["", 2]}]],
}


@pytest.fixture
def folder(tmp_path):
    slots = [{"to": "Rome"}, {"from": "Lima"}, {"to": "Oslo", "from": "Bern"}, {"day": "3"}]
    question = [[{"role": "user", "content": "Plan a day in New York."}]]
    files = {
        "utterances": [{"intent": "Fly", "text": " ".join(s.values()), "slots": s} for s in slots],
        "simple_python": [{"id": "a", "question": question, "function": [FUNCTION]}],
        "simple_python_answers": [{"id": "a", "ground_truth": [{"trip.plan": POSSIBLE}]}],
    }
    for name, lines in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path


def test_slots_are_scored_as_pairs_and_examples_are_not_scored(folder):
    tasks = snips.read(folder)
    assert [task.messages[-1]["content"] for task in tasks] == ["Oslo Bern", "3"]
    texts = ['Here {it} is: {"to": "oslo", "from": "Rome", "day": null}', '{"day": 3, "to": "x"}']
    assert snips.score(tasks, texts, texts) == 2 * 2 / (4 + 3)
    assert snips.score(tasks, ['{"to": "Oslo"', "No."], texts) == 0


@pytest.mark.parametrize(
    ("changes", "is_right"),
    [
        ({}, True),
        ({"city": "new york ny", "budget": 90}, True),
        ({"stops": [{"name": "SoHo"}]}, True),
        ({"stops": [{"hours": 2}]}, False),
        ({"stops": []}, False),
        ({"city": "York"}, False),
        ({"days": 1.0}, False),
        ({"days": True}, False),
        ({"days": None}, False),
        ({"nights": 1}, False),
    ],
)
def test_each_argument_must_be_a_possible_answer(folder, changes, is_right):
    [task] = bfcl.read(folder)
    given = {"city": "NYC", "days": 1} | changes
    arguments = {name: value for name, value in given.items() if value is not None}
    call = f"<tool_call>\n{json.dumps({'name': 'trip.plan', 'arguments': arguments})}\n</tool_call>"
    texts = [call, call * 2, call.replace("trip.", ""), call[:30]]
    assert [bfcl.is_right(task, text) for text in texts] == [is_right, False, False, False]


def test_first_keys_are_compared_where_the_unmasked_model_wrote_one():
    unmasked = ['Sure: {\n  "a": 1}', '{"b": 1}', "No JSON."]
    assert json_object.score([], ['{"a": 2}', '{"": 1, "b": 1}', "{}"], unmasked) == 0.5


def test_sharing_the_model_changes_no_sides_tokens(client, tokenizer):
    schema = closed(a_rather_long_name={"enum": ["red", "blue"]})
    tasks = [Task([{"role": "user", "content": text}], 30, schema) for text in ("One", "And two")]
    tasks.append(replace(tasks[0], max_tokens=3))
    model = tiny_model("llama")
    outputs = run(client, model, tokenizer, tasks)
    for task, free, stock, ours in zip(tasks, *outputs.values(), strict=True):
        prompt = tokenizer.apply_chat_template(
            task.messages, add_generation_prompt=True, return_dict=False
        )
        limit = {"max_new_tokens": task.max_tokens, "do_sample": False}
        alone = model.generate(torch.tensor([prompt]), **limit)[0, len(prompt) :]
        assert (free.tokens, free.passes) == (alone.tolist(), len(alone))
        [masked] = generate(client, model, [prompt], mc.JsonSchema(schema), **limit)
        assert ours.tokens == masked.tokens
        assert tokenizer.decode(stock.tokens).startswith("{")
    assert outputs["maskd"][0].passes <= len(outputs["maskd"][0].tokens) - 5


def test_each_slot_that_is_written_is_rated(daemon, tokenizer):
    schema = {"properties": {"a": {"const": "X"}, "b": {"const": "y"}}, "required": ["a", "b"]}
    task = Task([{"role": "user", "content": "Hi"}], 200, schema, expected={"a": "x", "b": "z"})
    options = {"tokenizer": tokenizer, "target": daemon.target, "whitespace": "compact"}
    slots = confidence.rated_slots(tiny_model("llama"), [task], **options)
    assert sorted(slots) == [(1, False), (1, True)]
    assert confidence.area_under_roc([(0.9, True), (0.2, True), (0.2, False)]) == 0.75


@pytest.mark.slow
def test_the_command_prints_a_row_for_each_set_and_side(
    folder, daemon, tokenizer, monkeypatch, capsys
):
    monkeypatch.setattr(models, "load_model", lambda _: tiny_model("llama"))
    monkeypatch.setattr(models, "load_tokenizer", lambda _: tokenizer)
    sets = [f"--snips={folder}", f"--bfcl={folder}", "--json-object", "--every=18"]
    main(["--model=tiny", f"--target={daemon.target}", f"--outputs={folder}/out", *sets])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1] for row in rows] == ["no mask", "xgrammar", "maskd"] * 3
    slots, call, _ = map(json.loads, (folder / "out").read_text().splitlines())
    assert slots["maskd"][0] == slots["xgrammar"][0] == "{" != slots["no mask"][0]
    assert call["expected"] == POSSIBLE

"""That the benchmark runs and reports. Its times are never asserted."""

import json
from itertools import chain

import pytest
import torch
from support import MODEL, PERSON, PERSON_TEXT

from maskd.bench import corpus, extraction, grammar_files, growth, llama3, replay, scaling, variants
from maskd.cli import models
from maskd.cli.main import main
from maskd.grammar.schema.validator import validator_for

pytestmark = pytest.mark.slow


def test_every_part_reports_as_text_and_json(capsys, monkeypatch, model, tmp_path):
    monkeypatch.setattr(models, "load_model", lambda _: model)
    monkeypatch.setattr(extraction, "PROMPTS", extraction.PROMPTS[:1])
    flags = ["--tokenizer", MODEL, "--batch=1", "--batch=64", "--steps=5", "--rounds=1", "--json"]
    monkeypatch.setattr(scaling, "SEQUENCES", (2, 20))
    monkeypatch.setattr(scaling, "TOKENS", (10, 100))
    monkeypatch.setattr(growth, "KINDS", {"contains": growth.KINDS["contains"]})
    assert main(["bench", *flags, f"--plot={tmp_path}/plot.svg"]) == 0
    out, err = capsys.readouterr()
    results = json.loads(out)
    assert [row["batch"] for row in results["steps"]["batches"]] == [1, 64]
    assert results["workload"]["schemas"] == 6
    assert all(row["hit_share"] > 0.9 for row in results["steps"]["batches"])
    assert results["memory"]["states_mb"] > 0
    assert results["inline"]["warm_bytes"] < results["inline"]["cold_bytes"]
    assert [run["size"] for run in results["scaling"]["tokens"]] == [10, 100]
    assert [run["sizes"] for run in results["growth"]] == [[60, 600]]
    ours, peer = results["model"]["maskd"], results["model"]["xgrammar"]
    assert ours["forward_passes"] < peer["forward_passes"] / 2
    titles = (
        "Five-field",
        "CPU per step",
        "Wait left",
        "Applying",
        "Growth",
        "Grammar files",
        "100 tools",
        "in a loop",
    )
    assert all(title in err for title in titles)
    assert "glrmask, in process" in (tmp_path / "plot.svg").read_text()


def test_a_missing_gpu_is_a_failure(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "--device=cuda"]) == 1
    assert "needs a GPU" in capsys.readouterr().err


def test_a_corpus_is_replayed_with_llama_3(tmp_path):
    tests = [{"valid": True, "data": json.loads(PERSON_TEXT)}, {"valid": False, "data": {}}]
    for name in "abc":
        (tmp_path / f"{name}.json").write_text(json.dumps({"schema": PERSON, "tests": tests}))
    flags = ["--only=steps", "--batch=2", "--steps=5", "--schemas=2", f"--json={tmp_path}/out"]
    assert main(["bench", "--corpus", str(tmp_path), *flags]) == 0
    results = json.loads((tmp_path / "out").read_text())
    assert (results["workload"]["schemas"], results["workload"]["vocab_size"]) == (1, 128_256)
    assert "model" not in results
    assert llama3.load().encode("Hello world") == [9906, 1917]


def test_grammar_files_come_from_a_folder_and_the_models_tokenizer_stands_in(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(llama3, "_PACKAGE", "not-installed")
    monkeypatch.setattr(grammar_files, "_QUOTED_CHARACTERS", 100)
    command = ["bench", "--only=grammar-files", f"--corpus={tmp_path}", "--json"]
    assert main(command) == 1
    assert "cases.jsonl" in capsys.readouterr().err
    (tmp_path / "cases.jsonl").write_text('{"file": "word.gbnf", "accept": ["abc"]}')
    (tmp_path / "word.gbnf").write_text("root ::= [a-z]+")
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert [run["file"] for run in json.loads(out)["grammar_files"]] == ["word.gbnf"]
    assert f"extra `bench`. Using the tokenizer of {MODEL}" in err


def test_timed_documents_are_distinct_and_never_warm_the_cache(client, tokenizer):
    workload = replay.prepare(client, tokenizer, {}, corpus.built_in(), 3000)
    every = [(d.grammar.id, *d.tokens) for d in chain(*workload.warm_up, workload.documents)]
    assert len(set(every)) == len(every) > 70
    assert len(workload.warm_up) == 10


def test_a_renamed_schema_is_new_and_keeps_its_documents_valid():
    for case in corpus.built_in():
        other = variants.renamed(case, 7)
        assert other.schema != case.schema
        assert all(map(validator_for(other.schema).is_valid, other.documents))


def test_a_file_in_another_format_is_named(tmp_path, capsys):
    (tmp_path / "odd.json").write_text("[]")
    assert main(["bench", "--corpus", str(tmp_path)]) == 1
    assert "odd.json is not in MaskBench's format" in capsys.readouterr().err

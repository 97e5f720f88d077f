"""`maskd generate --input FILE --output FILE`."""

import csv
import json
import re
import subprocess
import sys

import pytest
from daemons import eventually
from support import MODEL, ROOT
from tiny_models import tiny_model

TYPES = """
import pydantic, typing
class Mood(pydantic.BaseModel):
    mood_of_the_text: typing.Literal["=glad", "=sad"]
"""


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", max_position_embeddings=128)


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: command("generate", "--model", MODEL, *flags)


def test_a_rerun_does_only_the_rows_that_failed(run, tmp_path):
    (tmp_path / "moods.py").write_text(TYPES)
    rows = f"Key;Text\r\n007;Zoë\r\nb;one;\x1b[2J\r\nc;{'word ' * 200}\r\nd;fine\r\n"
    (tmp_path / "in.csv").write_bytes(rows.encode("cp1252"))
    flags = ["--input=in.csv", "--output=out.csv", "--schema=moods:Mood", "Mood of {text}?"]
    flags += ["--encoding=cp1252", "--id-column=key", "--batch-size=2"]

    def results():
        with open("out.csv", newline="") as file:
            return [
                (r["id"], r["mood_of_the_text"][:2], r["error"][:6]) for r in csv.DictReader(file)
            ]

    status, out, err = run(*flags)
    assert (status, out) == (1, "")
    assert results() == [
        ("007", "'=", ""),
        ("b", "", "line 3"),
        ("c", "", "line 4"),
        ("d", "'=", ""),
    ]
    assert re.search(r"in.csv, line 4: the prompt has \d+ tokens", err)
    assert re.search(r"4 of 4\n(?s:.*)2 done, 2 failed\n.* forward passes, [1-9]\d* saved", err)

    (tmp_path / "in.csv").write_bytes(re.sub(";\x1b.*J| word", "", rows).encode("cp1252"))
    status, _, err = run(*flags)
    assert (status, results()) == (0, [(key, "'=", "") for key in ("007", "b", "c", "d")])
    assert "2 done, 0 failed, 2 kept" in err
    assert run(*flags) == (
        0,
        "",
        "4 rows in out.csv: 0 done, 0 failed, 4 kept from an earlier run\n",
    )
    assert "line 2 and 3 more: done again, since the grammar" in run(*flags, "--key-order=any")[2]


def test_a_row_that_was_cut_short_fails_until_it_is_steered(run, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"id": 7, "messages": [{"role": "user", "content": "a"}]}')
    flags = ["--input=in.jsonl", "--output=out.jsonl", r"--regex=[a-z]+\.", "--max-tokens=3"]
    assert "pass --steer" in run(*flags)[2]
    assert json.loads((tmp_path / "out.jsonl").read_text())["value"] is None
    assert "1 steered" in run(*flags, "--steer")[2]
    result = json.loads((tmp_path / "out.jsonl").read_text())
    assert (result["id"], result["value"][-1], result["steered"]) == (7, ".", True)
    assert "0 done, 0 failed, 1 kept from an earlier run, 1 steered" in run(*flags, "--steer")[2]
    assert "1 done" in run(*flags, "--steer", "--max-tokens=6")[2]
    assert len(json.loads((tmp_path / "out.jsonl").read_text())["value"]) > len(result["value"])


def test_new_weights_in_the_same_folder_give_new_results(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("prompt\nHi\n")
    (weights := tmp_path / "model" / "model.safetensors").parent.mkdir()

    def summary(content, folder="model"):
        weights.write_bytes(content)
        flags = ["--input=in.csv", "--output=out.csv", "--choice=a", "--model", folder]
        return command("generate", *flags)[2]

    assert "1 done" in summary(b"1")
    assert "0 done" in summary(b"1", weights.parent)
    assert "since the model has changed" in summary(b"2")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input=in.csv"], "go together"),
        (["--input=in.csv", "--output=in.csv"], "is the input file"),
        (["--input=in.csv", "--output=out.xlsx"], "ending in .jsonl or .csv"),
        (["--input=in.csv", "--output=no/out.csv"], "cannot write no/out.csv"),
        (["--input=in.csv", "--output=out.csv", "--explain"], "take one prompt"),
        (["--input=in.csv", "--output=out.csv", "{\x1b[2J}"], r"no column '\x1b[2J'"),
        (["--batch-size=2", "Hi"], "go with --input"),
        (["--served-model=m", "Hi"], "goes with a server"),
        ([" "], "the prompt is empty"),
        ([], "give a prompt"),
    ],
)
def test_a_bad_call_writes_nothing(run, tmp_path, flags, message):
    (tmp_path / "in.csv").write_text("prompt\nHi\n")
    status, _, err = run("--json", *flags)
    assert (status, message in err) == (1, True)
    assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [("in.csv", "prompt\nHi\n")]


@pytest.mark.slow
def test_a_killed_run_has_said_what_it_did_and_is_resumed(run, daemon, tmp_path):
    (tmp_path / "in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(60)))
    flags = ["--input=in.csv", "--output=out.jsonl", "--regex=[0-9]{2}", "--batch-size=2", "{n}+1="]
    command = [sys.executable, "-m", "maskd", "generate", "--model", MODEL, *flags]
    out = tmp_path / "out.jsonl"
    with subprocess.Popen([*command, "--target", daemon.target], stderr=subprocess.PIPE) as first:
        try:
            assert first.stderr.readline().startswith(b"loading the tokenizer")
            eventually(lambda: out.exists() and out.read_text().count("\n") >= 2, 200)
        finally:
            first.kill()
    before = out.read_text().splitlines()
    assert f"{60 - len(before)} done, 0 failed, {len(before)} kept" in run(*flags)[2]
    after = out.read_text().splitlines()
    assert [json.loads(line)["id"] for line in after] == list(range(1, 61))
    assert set(before) < set(after)


@pytest.mark.slow
def test_the_benchmark_runs_each_side():
    command = [sys.executable, ROOT / "benchmarks/batch.py", "--prompts=2", "--batch-size=2"]
    out = subprocess.check_output(command, text=True)
    assert re.findall(r"^(\w+) .* 2$", out.split("valid")[1], re.M) == [
        "maskd",
        "spaced",
        "outlines",
    ]

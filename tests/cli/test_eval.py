import json

import pytest
from support import MODEL, closed
from tiny_models import tiny_model

from maskd.cli import models

SCHEMA = closed(city={"type": "string"})
TASK = {"prompt": "What is the capital of France?", "expected": {"city": "Paris"}}


@pytest.fixture
def run(command, tmp_path):
    def evaluate(rows, *flags):
        text = "\r\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / "t.jsonl").write_text(text, "utf-8-sig")
        return command("eval", tmp_path / "t.jsonl", "--model", MODEL, *flags)

    return evaluate


@pytest.fixture
def any_model(run, monkeypatch):
    """Where the masks alone decide."""
    monkeypatch.setattr(models, "load_model", lambda _: tiny_model("llama"))


def test_it_reports_each_mode_and_group(run, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    wrong = {"prompt": "Say hi.", "expected": 7, "schema": {"enum": [7, 8]}, "group": "odd"}
    flags = ["--schema", tmp_path / "s.json", "--max-tokens=14", "--thinking-tokens=2", "--json"]
    status, out, _ = run([TASK, "", wrong], *flags, "--steer", "--reason-until=So:")
    report = json.loads(out)
    assert (status, list(report["groups"])) == (0, ["odd"])
    free, constrained, reasoned = report["modes"].values()
    assert (free["valid"], constrained["valid"], reasoned["valid"]) == (0, 1, 1)
    assert free["removed_mass"] == 0 < constrained["removed_mass"]
    assert constrained["forward_passes"] < reasoned["forward_passes"]
    assert report["outputs"]["constrained"][0]["correct"]
    assert report["outputs"]["reason-then-constrain"][0]["reasoning"]


@pytest.mark.usefixtures("any_model")
def test_a_python_type_is_a_schema_and_its_validators_run(run, tmp_path):
    (tmp_path / "answers.py").write_text(
        "import pydantic, typing\n"
        "One = typing.Literal[1]\n"
        "Never = typing.Annotated[One, pydantic.AfterValidator(lambda n: n / 0)]\n"
    )
    for name, valid in (("One", 1), ("Never", 0)):
        flags = [f"--schema={tmp_path}/answers.py:{name}", "--max-tokens=2", "--json"]
        out = run([{"prompt": "One?", "expected": 1}], *flags, "--thinking-tokens=0")[1]
        assert json.loads(out)["modes"]["constrained"]["valid"] == valid


@pytest.mark.usefixtures("any_model")
def test_the_grammar_options_reach_the_masks(run):
    task = {"prompt": "Count.", "expected": [1, 2], "schema": {"const": [1, 2]}}
    out = run([task], "--whitespace=compact", "--max-tokens=6", "--json")[1]
    assert json.loads(out)["outputs"]["constrained"][0]["text"] == "[1,2]"


@pytest.mark.usefixtures("any_model")
def test_a_cut_off_output_counts_as_truncated_and_invalid(run):
    _, out, err = run([TASK | {"schema": SCHEMA}] * 2, "--max-tokens=2", "--batch=1")
    assert "constrained: 1 of 2" in err
    assert out.splitlines()[3].split()[:7] == ["constrained", "0%", "0%", "to", "66%", "0%", "100%"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{", "line 2 is not one JSON object"),
        ({"prompt": "x"}, 'line 2: a task is an object with the text "prompt"'),
        (TASK, "line 2: it has no"),
        (TASK | {"schema": {"type": "integer"}}, "line 2: the expected answer does not fit"),
        (TASK | {"schema": False}, "line 2: the schema"),
    ],
)
def test_a_bad_task_is_named_by_its_line(run, row, message):
    status, _, err = run([TASK | {"schema": SCHEMA}, row])
    assert status == 1
    assert message in err

import functools
import io
import json
import re
import subprocess
import sys

import jsonschema
import pytest
from support import MODEL, ROOT

from maskd.bench import extraction


@pytest.fixture
def run(command):
    return functools.partial(command, "generate", "--model", MODEL)


@pytest.mark.slow
def test_it_starts_its_own_daemon_and_prints_the_output_alone(tmp_path):
    schema = ROOT / "examples/person.json"
    command = ["generate", "--model", MODEL, "--schema", schema, extraction.PROMPTS[0]]
    result = subprocess.run(
        [sys.executable, "-m", "maskd", *command], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(schema.read_text()) == extraction.SCHEMA
    jsonschema.validate(json.loads(result.stdout), extraction.SCHEMA)
    assert "Lisbon" in result.stdout
    assert re.search(r"\d+ forward passes, [1-9]\d saved", result.stderr)
    assert re.match("starting a private daemon\nloading the tokenizer.*\n.*loading ", result.stderr)


TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "größe 🦜"}}


@pytest.mark.parametrize(
    ("flag", "content", "encoding", "output"),
    [
        ("--schema", '{"const":\r\n [1, 2]}', "utf-8-sig", "[1, 2]"),
        ("--ebnf", 'root ::= "größe 🦜"', "utf-16", "größe 🦜"),
        ("--lark", 'start: "größe 🦜"\r\n', "utf-8", "größe 🦜"),
        ("--structural-tag", json.dumps(TAG), "utf-8", "größe 🦜"),
    ],
)
def test_grammar_files(run, tmp_path, flag, content, encoding, output):
    (tmp_path / "grammar").write_bytes(content.encode(encoding))
    assert run(flag, tmp_path / "grammar", "--raw", "Hi")[:2] == (0, output + "\n")


def test_a_mistake_in_a_grammar_file_is_shown_on_its_line(run, tmp_path):
    (tmp_path / "g.gbnf").write_bytes('root ::= b\r\nb ::= "é" c\r\n'.encode("utf-16"))
    status, _, err = run("--grammar", tmp_path / "g.gbnf", "Hi")
    assert status == 1
    assert re.search(r'g.gbnf: .*line 2.*\n    2 \| b ::= "é" c\n', err)


def test_schema_options(run, tmp_path):
    (tmp_path / "s").write_text('{"const": [1, 2]}')
    assert run("--schema", tmp_path / "s", "--whitespace=compact", "--raw", "Hi")[1] == "[1,2]\n"
    (tmp_path / "s").write_text('{"type": "object", "properties": {"qq": {"type": "null"}}}')
    flags = ["--schema", tmp_path / "s", "--max-tokens=3", "--raw", '{"name": 1}\n{"name": 2}\n']
    assert "name" in run(*flags, "--extra-properties")[1]
    assert "name" not in run(*flags)[1]


HIDDEN = """
import pydantic, typing
class Payment(pydantic.BaseModel):
    card: typing.Annotated[typing.Literal["4111"], pydantic.AfterValidator(lambda c: "*" + c[-1])]
Never = typing.Annotated[bool, pydantic.AfterValidator(lambda n: n / 0)]
"""


@pytest.mark.parametrize("flags", [[], ["--sampler=asap"], ["--explain"]])
def test_one_prompt_gives_the_validated_value(run, tmp_path, flags):
    # It has the name of a module that is imported already.
    (tmp_path / "types.py").write_text(HIDDEN)
    flags = [*flags, "--whitespace=compact", "--raw", "Hi", "--schema"]
    assert run(*flags, f"{tmp_path}/types.py:Payment")[:2] == (0, '{"card":"*1"}\n')
    status, out, err = run(*flags, f"{tmp_path}/types.py:Never")
    assert (status, out, "ZeroDivisionError" in err) == (1, "", True)


def test_confidence_is_shown_for_one_prompt(run):
    flags = ["--choice", " Rome", "--choice", " Paris", "--raw", "--confidence"]
    assert re.search(
        r"the value +1\.00 +Paris 1\.00, +Rome 0\.0", run(*flags, "The capital of France is")[2]
    )


def test_forced_tokens_are_highlighted(run):
    _, out, _ = run("--regex", "The answer is:[0-9]", "--color=always", "--raw", "Hi")
    assert re.fullmatch(r"\x1b\[1;36mThe answer is\x1b\[0m:\d\n", out)


def test_the_prompt_may_come_from_stdin(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("The capital of France is"))
    assert run("--choice", " Rome", "--choice", " Paris", "--raw", "-")[1] == " Paris\n"


def test_a_seed_makes_sampling_repeatable(run):
    flags = ["--regex", "[a-z]{5}", "--temperature=3", "--raw", "Hi", "--seed"]
    assert run(*flags, 1)[1] == run(*flags, 1)[1] != run(*flags, 2)[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--json", "--max-tokens=1"], "incomplete after 1 tokens"),
        (["--regex", "a{99}", "--steer", "--max-tokens=3"], "the shortest output takes"),
        (["--json", "--thinking-tokens=1"], "goes with --reason-until"),
        (["--json", "--samples=2"], "goes with --sampler"),
        (["--regex", "("], "bad regex"),
        (["--schema", "missing.json"], "cannot read missing.json"),
        (["--json", "--extra-properties"], "go with --schema"),
    ],
)
def test_a_failure_is_a_message_and_a_status(run, flags, message):
    status, _, err = run(*flags, "Hi")
    assert status == 1
    assert message in err


def test_reasoning_goes_to_stderr_and_a_steered_answer_to_stdout(run):
    flags = ["--reason-until=So: ", "--thinking-tokens=2", "--steer", "--max-tokens=9", "--raw"]
    status, out, err = run("--regex", r"\[[a-z ]+\]", *flags, "The capital of France is")
    assert status == 0
    assert re.fullmatch(r"\[[a-z ]+\]\n", out)
    assert err.startswith(" Paris.So: \n")
    assert "steered" in err


def test_explain_shows_what_the_model_wanted(run):
    flags = ["--choice", " Rome.", "--explain", "--color=always", "--raw"]
    _, out, err = run(*flags, "The capital of France is")
    assert out.startswith("\x1b[1;31m Rome\x1b[0m")
    assert re.search(r"1 +\d+\.\d% +' Rome' +' Paris'", err)
    assert re.search(r"removed mass \d", err)


def test_a_sampler_draws_several_outputs(run):
    flags = ["--regex", " [0-9]", "--sampler=cars", "--samples=4", "--seed=1", "--raw", "A digit:"]
    outputs = run(*flags)[1].splitlines()
    assert len(outputs) == 4
    assert len(set(outputs)) > 1
    assert all(re.fullmatch(" [0-9]", output) for output in outputs)


def test_cars_takes_the_restarts_that_asap_does_not(run):
    flags = ["--regex", "q[xz][qj]", "--seed=1", "--raw", "Hi", "--sampler"]
    asap, cars = (int(run(*flags, method)[2].split()[-3]) for method in ("asap", "cars"))
    assert asap < cars


def test_a_refusal_names_the_flag_that_helps(run, command, tmp_path):
    (tmp_path / "s").write_text('{"type": "array", "uniqueItems": true}')
    assert "pass --best-effort" in run("--schema", tmp_path / "s", "Hi")[2]
    assert "pass --best-effort" in command("check", tmp_path / "s")[1]


def test_a_tool_call(run, tmp_path):
    request = {"tools": [{"name": "now"}], "tool_choice": {"type": "function", "name": "now"}}
    (tmp_path / "t.json").write_text(json.dumps(request))
    _, out, _ = run("--tools", tmp_path / "t.json", "--tool-format=llama", "--raw", "Hi")
    assert json.loads(out) == {"name": "now", "parameters": {}}
    assert "with --tools" in run("--schema", tmp_path / "t.json", "Hi")[2]

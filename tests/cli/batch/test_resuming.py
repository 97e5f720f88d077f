"""What a rerun keeps. The model is a server that answers each prompt with the prompt itself."""

import csv
import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from scripted_server import ScriptedServer

from maskd.cli.main import main

RELEASED = Path(__file__).with_name("released")
TYPES = """
import datetime, decimal, pydantic
LIMIT = 1000
def hide(card):
    return card[-4:]
class Payment(pydantic.BaseModel):
    card: str
    amount: decimal.Decimal
    at: datetime.time | None = None
    currency: str = "EUR"
    @pydantic.field_validator("card")
    @classmethod
    def _card(cls, card):
        return hide(card)
    @pydantic.field_validator("amount")
    @classmethod
    def _amount(cls, amount):
        assert amount < LIMIT, "too much"
        return amount
"""
PAYMENTS = [
    '{"card": "4111111111111111", "amount": 19.90, "at": "14:30"}',
    '{"card": "1881", "amount": 500}',
]


class Job:
    def __init__(self, server, capsys, output):
        self.server, self._capsys, self.output = server, capsys, Path(output)
        self.grammar = ["--json"]

    def write(self, *texts, ids=None):
        names = [{"id": name} for name in ids] if ids else [{}] * len(texts)
        rows = [name | {"text": text} for name, text in zip(names, texts, strict=True)]
        Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def use(self, source, name="Payment"):
        Path("payments.py").write_text(source)
        self.grammar = [f"--schema=payments.py:{name}"]

    def run(self, *flags, prompt="{text}", source="in.jsonl"):
        """The prompts that were asked."""
        files = [f"--input={source}", f"--output={self.output}", f"--model={self.server.url}"]
        self.status = main(["generate", *files, *self.grammar, *flags, prompt])
        self.said = self._capsys.readouterr().err
        return self.server.asked()

    def column(self, name):
        """As text, in either format."""
        with self.output.open(newline="", encoding="utf-8") as file:
            if self.output.suffix == ".csv":
                return [row.get(name, "") for row in csv.DictReader(file)]
            rows = [json.loads(line, parse_float=str, parse_int=str) for line in file]
        rows = [row | row["value"] if isinstance(row["value"], dict) else row for row in rows]
        cells = [row.get(name) for row in rows]
        return ["" if cell is None else "true" if cell is True else cell for cell in cells]


@pytest.fixture(params=["out.jsonl", "out.csv"])
def job(request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with ScriptedServer() as server:
        yield Job(server, capsys, request.param)


def test_the_validated_value_is_written_with_every_digit(job):
    job.use(TYPES.replace("1000", "10**20"))
    job.write(PAYMENTS[0], '{"card": "1", "amount": 12345678901234567.89}')
    job.run()
    assert "4111111111111111" not in job.output.read_text()
    assert [job.column(name) for name in ("card", "amount", "at", "currency")] == [
        ["1111", "1"],
        ["19.90", "12345678901234567.89"],
        ["14:30:00", ""],
        ["EUR", "EUR"],
    ]
    assert job.run() == []


def test_plain_json_keeps_every_digit_too(job):
    job.write("12345678901234567.89", "19.90")
    job.run()
    assert job.column("value") == ["12345678901234567.89", "19.90"]


@pytest.mark.parametrize(
    ("old", "new", "redone"),
    [
        ("def hide", "# A remark.\ndef hide", []),
        ("1000", "100", [1]),
        ("amount < LIMIT", "amount > 100", [0]),
        ("card[-4:]", "card[-6:]", [0]),
        ("return hide(card)", "assert card[0] != '4'; return hide(card)", [0]),
        ("card[-4:]", "card[-2:]", [0, 1]),
        ('"EUR"', '"NOK"', [0, 1]),
    ],
)
def test_new_validators_redo_just_the_rows_that_they_may_change(job, old, new, redone):
    job.use(TYPES)
    job.write(*PAYMENTS)
    job.run()
    job.use(TYPES.replace(old, new))
    assert job.run() == sorted(PAYMENTS[n] for n in redone)
    rerun = job.column("card"), job.column("amount"), job.column("error")
    job.output.unlink()
    job.run()
    assert rerun == (job.column("card"), job.column("amount"), job.column("error"))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("Annotated[int, AfterValidator(lambda n: n * 100)]", "3"),
        ("Annotated[str, Field(min_length=4), AfterValidator(lambda s: s[-1:])]", '"4111"'),
        ("set[str]", '["a", "b", "c", "d"]'),
        ("SecretStr", '"a"'),
        ("int | str | None", "12"),
        ("str | None", '""'),
        ("str", '"\'=1"'),
    ],
)
def test_a_value_that_cannot_be_validated_twice_is_kept_all_the_same(job, kind, text):
    imports = "from typing import *\nfrom pydantic import *\n"
    job.use(f"{imports}class Payment(BaseModel):\n  v: {kind}\n")
    job.write(f'{{"v": {text}}}')
    assert (len(job.run()), job.status, job.run()) == (1, 0, [])


def test_an_edited_row_alone_is_redone_and_named(job):
    job.write("1", "2", "3", ids="abc")
    job.run()
    job.write("3", "20", "1", "4", ids="cbad")
    assert job.run() == ["20", "4"]
    assert "in.jsonl, line 2: done again, since the row has changed" in job.said
    assert (job.column("id"), job.column("value")) == ([*"cbad"], ["3", "20", "1", "4"])


def test_a_row_without_an_id_keeps_its_result_when_its_number_changes(job):
    job.write("7", "8", "8")
    job.run()
    job.write("6", "7", "8", "8")
    assert job.run() == ["6"]
    assert (job.column("id"), job.column("value")) == ([*"1234"], [*"6788"])


@pytest.mark.parametrize(
    ("texts", "flags", "prompt", "message"),
    [
        ("13", [], "{text}", "rows that in.jsonl lacks: 1, such as id '2'"),
        ("456", [], "{text}", "for other rows"),
        ("123", ["--schema=s.json"], "{text}0", "another prompt and grammar"),
    ],
)
def test_results_for_something_else_go_only_on_request(job, texts, flags, prompt, message):
    Path("s.json").write_text('{"type": "integer"}')
    job.write(*"123")
    job.run()
    before, job.grammar = job.output.read_bytes(), flags or job.grammar
    job.write(*texts)
    assert (job.run(prompt=prompt), job.status, job.output.read_bytes()) == ([], 1, before)
    assert (message in job.said, "--replace" in job.said) == (True, True)
    job.run("--replace", prompt=prompt)
    assert job.column("value") == [prompt.format(text=text) for text in texts]


@pytest.mark.parametrize(
    ("flags", "prompt", "part"),
    [
        (["--revision=2"], "{text}", "model"),
        ([], " {text}", "prompt"),
        (["--no-enable-thinking"], "{text}", "prompt"),
    ],
)
def test_a_result_of_another_model_or_prompt_is_not_kept(job, flags, prompt, part):
    job.write("1", "2")
    job.run()
    job.server.answer = lambda text, _: "3" if "1" in text else "no JSON"
    job.run(*flags, prompt=prompt)
    assert (job.column("value"), f"since the {part} has changed" in job.said) == (["3", ""], True)


def test_a_steered_row_is_marked_and_stays_until_more_room_gives_a_new_one(job):
    steered = {"text": '"L"', "finish_reason": "length", "stop_reason": "maskd: steered"}
    job.server.answer = lambda text, _: steered if "Lisbon" in text else text
    job.write('"Lisbon"', "1")
    job.run("--steer", "--max-tokens=4")
    assert (job.column("steered"), job.run("--steer", "--max-tokens=4")) == (["true", ""], [])
    job.server.answer = lambda *_: {"text": '"Li', "finish_reason": "length"}
    assert (job.run("--max-tokens=5"), job.status) == (['"Lisbon"'], 1)
    assert (job.column("value"), job.column("steered")) == (["L", "1"], ["true", ""])
    job.server.answer = lambda text, _: text
    job.run()
    assert (job.column("value"), "steered" in job.output.read_text()) == (["Lisbon", "1"], False)


def test_a_killed_rerun_leaves_old_and_new_results_that_the_next_one_sorts_out(job):
    job.write("1", "2", "3", ids="abc")
    job.run()
    old = job.output.read_bytes()
    job.write("10", "2", "3", ids="abc")
    job.server.answer = lambda text, _: text + "0"
    job.run("--revision=2")
    lines = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(old + lines[-3] + lines[-2] + lines[-1][:-9])
    assert (job.run("--revision=2"), job.column("value")) == (["3"], ["100", "20", "30"])


def test_a_lost_server_costs_no_result(job):
    job.write(*"1234")
    job.run()
    job.server.answer = lambda text, _: {"1": "10", "2": (503, "busy")}.get(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("maskd._api.server._RETRIES", 0)
        job.run("--revision=2", "--batch-size=1")
    assert (job.status, "the same command goes on" in job.said) == (1, True)
    assert job.column("value") == ["10", "2", "3", "4"]
    job.server.answer = lambda text, _: text + "0"
    assert job.run("--revision=2") == [*"234"]


def test_retries_and_confidences_reach_the_file(job):
    def answer(text, body):
        texts = ["0" if "rejected" in text else "1"]
        top = [{"token": "0", "logprob": -0.2877}, {"token": "1", "logprob": -1.3863}]
        entry = top[int(texts[0])] | {"top_logprobs": top}
        return {
            "text": texts[0],
            "logprobs": {"content": [entry]} if body.get("logprobs") else None,
        }

    source = "import pydantic as p, typing as t\n"
    job.use(
        source + "N = t.Annotated[t.Literal[0, 1], p.AfterValidator(lambda n: 0 // (1 - n))]", "N"
    )
    job.server.answer = answer
    job.write("a")
    assert (len(job.run("--retries=1")), "1 asked again" in job.said) == (2, True)
    assert len(job.run("--retries=1", "--confidence")) == 2
    rated = [job.column(name)[0] for name in ("confidence", "choices")]
    rated = [json.loads(each, parse_float=str) if type(each) is str else each for each in rated]
    assert rated == [{"": "0.75"}, {"": {"0": "0.75", "1": "0.25"}}]
    before = job.output.read_bytes()
    assert (job.run(), job.output.read_bytes()) == ([], before)


def test_a_confidence_gives_away_no_key_that_a_validator_hid(job):
    hide = "AfterValidator(lambda cards: {card[-2:]: n for card, n in cards.items()})"
    imports = "from typing import *\nfrom pydantic import *\n"
    job.use(f"{imports}class Payment(BaseModel):\n  cards: Annotated[dict, {hide}]")

    def answer(text, _):
        entry = {"token": text, "logprob": 0, "top_logprobs": []}
        return {"text": text, "logprobs": {"content": [entry]}}

    job.server.answer = answer
    job.write('{"cards": {"4111111111111111": 1}}')
    job.run("--confidence")
    assert ("cards" in job.column("confidence")[0], "4111" in job.output.read_text()) == (
        True,
        False,
    )


@pytest.mark.slow
def test_another_process_knows_the_same_validators_again(job):
    job.use(TYPES.replace("card[-4:]", "card[-4:] if card not in {'a', 'b', 'c', 'd'} else card"))
    job.write(*PAYMENTS)
    job.run()
    command = [sys.executable, "-m", "maskd", "generate", f"--model={job.server.url}", "{text}"]
    subprocess.run(
        [*command, *job.grammar, "--input=in.jsonl", f"--output={job.output}"], check=True
    )
    assert job.server.asked() == []


def test_a_file_from_the_release_keeps_each_good_row_until_it_has_a_new_one(job):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    job.grammar, before = ["--schema=payments.py:Payment"], job.output.read_bytes()

    def run(answer):
        job.server.answer = answer
        job.run(prompt="As JSON: {text}", source="in.csv")
        return job.column("name"), job.column("card")

    run(lambda *_: (400, "no such grammar"))
    assert [line for line in before.splitlines() if b"nothing" not in line] == [
        line for line in job.output.read_bytes().splitlines() if b"nothing" not in line
    ]
    assert run(lambda *_: (503, "busy"))[0] == ["Ana", "Tom", "", "Zoë"]
    new, cut = (
        '{"name": "New", "card": "4111111111111111"}',
        {"text": "{", "finish_reason": "length"},
    )
    names, cards = run(lambda text, _: new if "Ana" in text else cut)
    assert (names, cards) == (["New", "Tom", "", "Zoë"], ["1111", "1881", "", "0004"])
    assert "its earlier result stays" in job.said
    assert run(lambda *_: new)[0] == ["New", "New", "", "New"]
    assert [name.lstrip("'") for name in job.column("id")] == ["007", "=8", "9", "9"]


def test_a_column_stays_for_as_long_as_an_earlier_result_needs_it(job):
    job.use("import pydantic\nclass Payment(pydantic.BaseModel):\n  a: int\n  confidence: int")
    job.write('{"a": 1, "b": 2, "confidence": 5}', '{"a": 3, "b": 4, "confidence": 6}')
    job.run()
    job.use("import pydantic\nclass Payment(pydantic.BaseModel):\n  b: int\n  confidence: int")
    job.server.answer = lambda text, _: text if "1" in text else (503, "busy")
    job.run()
    assert [job.column(key) for key in ("a", "b", "confidence")] == [["", "3"], ["2", ""], [*"56"]]
    job.server.answer = lambda text, _: text
    job.run()
    assert (job.column("a"), job.column("b")) == (["", ""], ["2", "4"])


@pytest.mark.slow
def test_memory_goes_to_an_index_and_not_to_the_files(job):
    job.write("1")
    job.run()
    job.output.unlink()
    job.write(*(json.dumps(f"{n:020000}") for n in range(500)))
    job.server.answer = lambda text, _: job.server.requests.clear() or text
    tracemalloc.start()
    try:
        job.run("--batch-size=4")
        assert (job.run(), job.status) == ([], 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < job.output.stat().st_size / 3

"""The library and the batch command, in the daemon's environment, against a real server."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
from cases import PERSON, PROMPTS, ROOT, TEXT, closed

PYTHON = ROOT / ".venv/bin/python"
MOODS = ["very good", "very bad", "süß"]


def check_the_library(server, daemon):
    subprocess.run([PYTHON, __file__, server.url, daemon.target], check=True)


def _library(url, target):
    import functools
    import typing

    import pydantic
    import pytest

    import maskd
    import maskd_client as mc

    generate = functools.partial(maskd.generate, url, target=target, max_tokens=80)
    person, too_long = generate([PROMPTS[0], "word " * 2000], PERSON, max_tokens=5000)
    assert (person.value["home_city"], bool(person.tokens)) == ("Lisbon", True), person
    assert isinstance(too_long.error, mc.UsageError), too_long

    mood = generate("I am very happy.", closed(mood={"enum": MOODS}), confidence=True)
    shares = mood.choices["mood"]
    assert (set(shares), sum(shares.values())) == (set(MOODS), pytest.approx(1)), mood
    assert mood.confidence["mood"] == pytest.approx(shares[mood.value["mood"]])
    # The two that begin alike would get equal shares, but for one more request.
    cities = closed(city={"enum": ["New York", "New Delhi", "San Diego", "San Francisco"]})
    shares = generate("Name a city in California.", cities, confidence=True).choices["city"]
    assert shares["New York"] > 2 * shares["New Delhi"], shares
    assert shares["San Francisco"] + shares["San Diego"] > 0.5, shares
    spec = mc.Choice([" Rome", " Paris", " Pärnu"])
    city = generate("The capital of France is", spec, raw=True, confidence=True)
    assert (city.value, 0.9 < city.confidence[""] < 1) == (" Paris", True), city
    assert generate("Hi", mc.Ebnf('root ::= "größe" [01]'), confidence=True).confidence[""] > 0
    assert generate("Hi", mc.Json(), max_tokens=9, steer=True).error is None

    story = functools.partial(generate, "A long story:", closed(story=TEXT), max_tokens=8)
    cut, steered = story(), story(steer=True)
    assert ("incomplete" in str(cut.error), steered.steered, steered.error) == (True, True, None)

    never = typing.Annotated[bool, pydantic.AfterValidator(lambda value: value / 0)]
    assert generate("Hi", never, retries=1).attempts == 2
    with pytest.raises(mc.GrammarError, match="400"):
        generate("Hi", {"type": "integer", "minimum": 2, "maximum": 1})


def kill_midway(server, folder, rows=40):
    """Kills the server during a job, and then finishes the job against a stand-in for it."""
    from daemons import eventually
    from scripted_server import ScriptedServer

    out = Path(folder, "out.jsonl")
    Path(folder, "in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(rows)))
    Path(folder, "s.json").write_text('{"type": "string", "pattern": "^[a-z ]{30}$"}')
    command = [PYTHON, "-m", "maskd", "generate", "--input=in.csv", f"--output={out}"]
    command += ["--schema=s.json", "--batch-size=3", "Say {n}.", "--model"]
    cards = [card.model_dump() for card in server.client.models.list()]
    with subprocess.Popen([*command, server.url], cwd=folder, stderr=subprocess.PIPE) as job:
        try:
            eventually(lambda: out.exists() and out.read_text().count("\n") >= 3, 200)
            root = psutil.Process(server._process.pid)
            for process in [root, *root.children(recursive=True)]:
                process.kill()
            said = job.communicate(timeout=200)[1].decode()
        finally:
            job.kill()
    done = out.read_text().splitlines()
    assert (job.returncode, "the same command goes on" in said) == (1, True), said
    assert 3 <= len(done) < rows
    assert all(len(json.loads(line)["value"]) == 30 for line in done)

    with ScriptedServer() as again:
        again.cards, again.answer = cards, lambda *_: json.dumps("a" * 30)
        subprocess.run([*command, again.url], cwd=folder, check=True)
        assert len(again.requests) == rows - len(done)
    whole = out.read_text().splitlines()
    assert [json.loads(line)["id"] for line in whole] == list(range(1, rows + 1))
    assert set(done) < set(whole)


if __name__ == "__main__":
    _library(*sys.argv[1:])

import subprocess
import sys

import pytest
from support import ROOT, closed

from maskd.eval import quality, tasks
from maskd_client.engines.transformers import Result


@pytest.mark.parametrize(
    ("text", "correct", "valid"),
    [
        (' {"n": 1.0}\n', True, True),
        ('Not {"n": 2} but ```json\n{"n": 1}\n```', True, False),
        ('{"n": true}', False, True),
        ('{"n": NaN}', False, False),
    ],
)
def test_judging(text, correct, valid):
    outcome = quality.judge(tasks.Task(1, "", {"n": 1}, closed(n=True), ""), Result(text), 0)
    assert (outcome.correct, outcome.valid) == (correct, valid)


def test_the_interval_is_wilsons():
    assert quality.interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_the_shipped_tasks_are_what_their_program_computes():
    made = subprocess.check_output([sys.executable, ROOT / "examples/make_tasks.py"], text=True)
    assert made == (ROOT / "examples/tasks.jsonl").read_text()
    assert len(tasks.parse(made, None)) == 120

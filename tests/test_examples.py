import json
import subprocess
import sys

from support import ROOT


def test_the_sampler_loop():
    command = [sys.executable, ROOT / "examples/sampler_loop.py"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(output) == {"capital_city": "Paris"}

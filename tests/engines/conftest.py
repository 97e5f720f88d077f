"""`make test-engines` runs these in the engines' own environments."""

from pathlib import Path

import pytest
from daemons import Daemon

DAEMON_PYTHON = Path(__file__).parents[2] / ".venv/bin/python"


@pytest.fixture(scope="session")
def daemon():
    with Daemon(python=DAEMON_PYTHON) as running:
        yield running
        assert "Traceback" not in running.log()

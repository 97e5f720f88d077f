"""The daemon that an engine starts for itself. The engines' servers are in tests/engines."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from daemons import eventually

import maskd_client as mc
from maskd_client.engines._serving import own_daemon
from maskd_client.engines._serving.options import Options

BIN = Path(sys.executable).parent
# As an engine does, it forks a process, and spawns one that asks for the daemon again.
ENGINE = """
import os, subprocess, sys
import maskd_client as mc
from maskd_client.engines._serving import options, own_daemon, service

target = own_daemon.target_for(options.Options())
if len(sys.argv) > 1:
    sys.exit(print(target))
if not os.fork():
    os._exit(len(os.read(int(os.environ["RELEASE"]), 1)))
print(target, subprocess.getoutput(f"{sys.executable} {__file__} again"), flush=True)
ours = service.Service(options.Options(recovery_timeout=60), mc.Vocabulary([b"a", b""], [1]), 2)
for line in sys.stdin:
    while ours.compile(lambda _: mc.Regex(line.strip())).exception():
        pass
    print("compiled", flush=True)
"""


@pytest.fixture
def engine(tmp_path):
    (tmp_path / "engine.py").write_text(ENGINE)
    # The engine's libraries are not the daemon's.
    (tmp_path / "llguidance.py").write_text("raise SystemExit('the wrong llguidance')")
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"PATH": str(BIN), "PYTHONPATH": str(tmp_path), "TMPDIR": folder}
        with subprocess.Popen(
            [sys.executable, tmp_path / "engine.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=variables | {"RELEASE": str(reading)},
            pass_fds=[reading],
        ) as running:
            running.target, inherited = running.stdout.readline().split()
            assert inherited == running.target
            running.variables = variables
            yield running
            running.kill()
    os.close(reading)
    os.close(writing)


def compiles(engine, regex):
    print(regex, file=engine.stdin, flush=True)
    assert engine.stdout.readline() == "compiled\n"
    children = psutil.Process(engine.pid).children()
    [daemon] = [child for child in children if "serve" in child.cmdline()]
    return daemon


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_it_is_shared_found_restarted_and_ended_with_a_killed_engine(engine, tmp_path):
    first = compiles(engine, "a")
    command = [BIN / "maskd", "status", "--json"]
    [status] = json.loads(subprocess.check_output(command, env=engine.variables, cwd=tmp_path))
    assert (status["address"], status["grammars"]) == (engine.target, 1)

    first.kill()
    second = compiles(engine, "aa")
    family = [second, *second.children(recursive=True)]
    assert second.pid != first.pid
    engine.kill()
    eventually(lambda: all(map(has_ended, family)))


@pytest.mark.slow
def test_an_engine_that_exits_leaves_nothing(engine):
    daemon = compiles(engine, "a")
    engine.stdin.close()
    assert engine.wait() == 0
    assert has_ended(daemon)
    assert not Path(engine.target.removeprefix("unix:")).parent.exists()


def test_a_daemon_that_is_missing_or_cannot_start_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    # As on another machine than the one whose daemon it names.
    monkeypatch.setenv(own_daemon.VARIABLE, f"unix:{tmp_path}/elsewhere/maskd.sock")
    assert own_daemon.target_for(Options("unix:named")) == "unix:named"
    with pytest.raises(mc.UsageError, match=r"no `maskd` on PATH.*`uv tool install \. "):
        own_daemon.target_for(Options())
    (tmp_path / "maskd").write_text("#!/bin/sh\nexit 3")
    (tmp_path / "maskd").chmod(0o755)
    with pytest.raises(mc.UsageError, match="could not start a daemon: it exited with status 3"):
        own_daemon.target_for(Options())

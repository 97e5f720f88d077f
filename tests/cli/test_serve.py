import argparse
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from daemons import Daemon, eventually
from support import BYTES

import maskd
import maskd_client as mc
from maskd.cli import serve
from maskd.cli.errors import CommandError


def settings(*flags, **environment):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return serve.read_settings(parser.parse_args(flags), environment)


def test_a_variable_stands_in_for_a_flag_and_the_flag_wins():
    variables = {"MASKD_LISTEN": "unix:a, localhost:1", "MASKD_CACHE_BYTES": "2M"}
    assert settings(**variables).listen == ("unix:a", "localhost:1")
    assert settings(**variables).cache_bytes == 2 << 20
    assert settings("--listen=unix:b", "--listen=unix:c", **variables).listen == (
        "unix:b",
        "unix:c",
    )
    assert settings(MASKD_EXIT_WITH_STDIN="true").exit_with_stdin


@pytest.mark.parametrize("name", ["WORKERS", "TABLE_BYTES", "STALL_TIMEOUT", "LOG_LEVEL"])
def test_a_bad_variable_is_named(name):
    with pytest.raises(CommandError, match=f"MASKD_{name}: '-1'"):
        settings(**{f"MASKD_{name}": "-1"})


def test_addresses_that_cannot_be_used_are_refused(daemon, tmp_path):
    (tmp_path / "notes").write_text("keep")
    reasons = {
        daemon.target: "another process is listening",
        daemon.addresses[1]: "in use",
        f"unix:{tmp_path}/notes": "not a socket",
        f"unix:{tmp_path}/no/such.sock": "folder does not exist",
        "0.0.0.0:0": "not a loopback address",
        "nonsense": "neither unix:PATH nor HOST:PORT",
    }
    for address, reason in reasons.items():
        command = [sys.executable, "-m", "maskd", "serve", "--listen", address]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert result.returncode == 1
        assert reason in result.stderr
        assert "Traceback" not in result.stderr
    assert (tmp_path / "notes").read_text() == "keep"


def test_variables_reach_the_daemon_and_it_stops_clean(tmp_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{tmp_path}/old.sock")
    env = os.environ | {"MASKD_WORKERS": "3", "MASKD_TABLE_BYTES": "40"}
    with Daemon("--listen", f"unix:{tmp_path}/old.sock", env=env, listen=2) as daemon:
        assert stat.S_IMODE(os.stat(tmp_path / "old.sock").st_mode) == 0o600
        with mc.connect(daemon.addresses[1], mc.Vocabulary([b"a", b"b"], [1])):
            [table] = daemon.folder.glob("*.table")
            assert (len(daemon.workers()), table.stat().st_size) == (3, 128 + 40)
            daemon.process.terminate()
            assert daemon.process.wait(10) == 0
        assert [path.name for path in daemon.folder.iterdir()] == ["log"]
        assert "Traceback" not in daemon.log()


def test_a_private_daemon_ends_with_its_block():
    before = set(psutil.Process().children())
    with maskd.private_daemon() as target:
        [process] = set(psutil.Process().children()) - before
    assert not process.is_running()
    assert not Path(target.removeprefix("unix:")).parent.exists()


def test_a_private_daemon_ends_with_a_killed_program():
    program = "import maskd\nwith maskd.private_daemon() as target: print(target); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", "-c", program], **pipes) as owner:
        path = Path(owner.stdout.readline().strip().removeprefix("unix:"))
        assert path.exists()
        owner.kill()
    eventually(lambda: not path.exists())
    path.parent.rmdir()


def test_a_private_daemon_that_cannot_start_is_a_typed_error():
    with pytest.raises(mc.DaemonUnavailable, match="status 2"), maskd.private_daemon("--workers=0"):
        pass


def test_a_daemon_removes_only_its_own_socket():
    with Daemon() as daemon:
        path, old = daemon.folder / "d.sock", daemon.process
        path.unlink()
        daemon.start()
        old.send_signal(signal.SIGINT)
        old.wait(30)
        mc.connect(daemon.target, BYTES).close()
        daemon.process.send_signal(signal.SIGINT)
        daemon.process.wait(30)
        assert [file for file in daemon.folder.iterdir() if file.is_socket()] == []


def test_nothing_is_imported_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "regex.py").write_text("open('imported', 'w').close()")
    monkeypatch.chdir(tmp_path)
    target = f"unix:{tmp_path}/d.sock"
    command = [Path(sys.executable).with_name("maskd"), "serve", "--listen", target]
    with subprocess.Popen([*command, "--exit-with-stdin"], stdin=subprocess.PIPE):
        mc.connect(target, BYTES, timeout=60).close()
    assert not (tmp_path / "imported").exists()

import json
import subprocess
import time

import psutil
import pytest
from containers import run
from daemons import eventually
from support import BYTES, NON_ASCII, closed, sample

import maskd_client as mc

pytestmark = pytest.mark.deploy


def test_the_daemon_inside_serves_a_client_outside(image, volume):
    mounts = {"/run/maskd": volume()}
    health = image.command(image.config["Healthcheck"]["Test"][1:], mounts, entrypoint=False)
    assert subprocess.run(health, capture_output=True).returncode == 1
    began = time.monotonic()
    with subprocess.Popen(
        image.command(image.config["Cmd"], mounts), stderr=subprocess.PIPE
    ) as daemon:
        try:
            assert json.loads(daemon.stderr.readline())["message"] == "ready"
            ready = time.monotonic() - began
            assert psutil.Process(daemon.pid).uids().effective == 10001
            eventually(lambda: subprocess.run(health).returncode == 0)
            with mc.connect(f"unix:{mounts['/run/maskd']}/maskd.sock", BYTES) as client:
                for backend in ("llguidance", "xgrammar"):
                    assert sample(
                        client, client.compile(mc.JsonSchema(NON_ASCII), backend), 0
                    ).finished
            doctor = image.command(["doctor", "--require=shared_memory"], mounts)
            assert "shared_memory  works" in run(*doctor)
        finally:
            daemon.terminate()
        assert daemon.wait(30) == 0
    sizes = [
        run("du", "-smx", folder).split()[0] for folder in (image.root, image.root / "opt/maskd")
    ]
    print(f"\nimage: {sizes[0]} MiB, {sizes[1]} of them above its base; ready in {ready:.1f} s")
    assert int(sizes[0]) < 350


def test_each_kind_of_grammar_compiles_in_it_and_a_model_gets_an_error(image, volume):
    mounts = {"/run/maskd": volume(), "/files": volume()}
    # Each format has a library of its own that validates it.
    formats = {name: {"type": "string", "format": name} for name in ("date-time", "uri", "email")}
    sets = closed(**formats, all={"type": "array", "items": {"type": "array"}, "uniqueItems": True})
    requests = [
        {"structured_outputs": {"json": sets}},
        {"tools": [{"name": "f", "parameters": sets}]},
        {"regex": r"\p{Greek}+"},
        {"ebnf": 'root ::= "a"'},
        {"ebnf": "start: NUMBER\n%import common.NUMBER"},
    ]
    (mounts["/files"] / "r.jsonl").write_text("\n".join(map(json.dumps, requests)))
    for backend in ("llguidance", "xgrammar"):
        check = ["check", "/files/r.jsonl", f"--backend={backend}"]
        assert "5 served, 0 refused" in run(*image.command(check, mounts))
    with pytest.raises(AssertionError, match="needs transformers, and only the daemon is"):
        run(*image.command(["generate", "--model=m", "--json", "Hi"], mounts))


def test_only_the_cuda_target_has_cupy_and_neither_has_torch(image, cuda_image):
    def names(built):
        return {path.name for path in built.root.glob("opt/maskd/lib/*/site-packages/*")}

    large = {"cupy", "nvidia", "torch", "transformers", "triton"}
    assert (large & names(image), large & names(cuda_image)) == (set(), {"cupy"})
    print(f"\ncuda image: {run('du', '-smx', cuda_image.root).split()[0]} MiB")

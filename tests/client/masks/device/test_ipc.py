"""CUDA IPC between this process and a daemon, with only the CUDA calls replaced."""

import ctypes
import gc
import os
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from daemons import Daemon, eventually
from support import BYTES, NON_ASCII, masked

import maskd_client as mc
from maskd.cli.main import main
from maskd_client._masks.device import exported, gpu
from maskd_client._wire import cuda

FAKE = Path(__file__).parent / "fake_cuda"


class Event:
    ended = True

    def query(self):
        return Event.ended


def view(owner, device):
    description = owner.__cuda_array_interface__
    words = (ctypes.c_int32 * np.prod(description["shape"])).from_address(description["data"][0])
    words.owner = owner
    return torch.frombuffer(words, dtype=torch.int32).view(description["shape"])


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """The daemon's environment. It numbers the two GPUs the other way round."""
    include = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/include"
    lib, memory = tmp_path_factory.mktemp("lib"), tmp_path_factory.mktemp("memory")
    command = [
        "cc",
        "-shared",
        "-fPIC",
        f"-I{include}",
        FAKE / "driver.c",
        "-o",
        lib / "libcuda.so.1",
    ]
    subprocess.run(command, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAKE_GPU_MEMORY", str(memory))
        patch.setenv("FAKE_GPUS", "ab")
        patch.setattr(cuda, "LIBRARY", str(lib / "libcuda.so.1"))
        patch.setattr(gpu, "make_current", lambda _: torch.device("cpu"))
        patch.setattr(gpu, "view", view)
        patch.setattr(gpu, "after_queued_work", lambda _: Event())
        patch.setattr(gpu, "synchronize", lambda _: None)
        yield os.environ | {"LD_LIBRARY_PATH": str(lib), "PYTHONPATH": str(FAKE), "FAKE_GPUS": "ba"}
        gc.collect()


@pytest.fixture(scope="module")
def sidecar(machine):
    with Daemon("--cuda", env=machine) as running:
        yield running


def generate(client, masks, seed, count=3):
    """Checks every step against the host's copy of its masks."""
    grammar, rng = client.compile(mc.JsonSchema(NON_ASCII)), torch.Generator().manual_seed(seed)
    seqs = [client.open(grammar) for _ in range(count)]
    while not all(seq.finished for seq in seqs):
        step = client.step(seqs, jump=True)
        logits = torch.rand(count, client.vocab_size, generator=rng)
        want = masked(step, logits)
        masks.load(step)
        masks.apply(logits)
        assert torch.equal(logits, want)
        for seq, token in zip(seqs, logits.argmax(1).tolist(), strict=True):
            seq.accept([token])
    assert [seq.error for seq in seqs] == [None] * count


def mask_of_letter(client, letter):
    return client.step([client.open(client.compile(mc.Regex(f"[{letter}#]")))])


def test_the_daemon_writes_the_rows_that_the_kernel_reads(sidecar, interpreted):
    with mc.connect(sidecar.target, BYTES, cuda_ipc=True, state_cache_bytes=0) as client:
        assert client.transport == "cuda_ipc"
        masks = client.device_masks("cpu", 3)
        generate(client, masks, seed=0)
        assert not masks._table._own_rows


@pytest.mark.parametrize("seed", range(3))
def test_a_small_table_evicts_and_overflows(sidecar, seed):
    with mc.connect(
        sidecar.target, BYTES, transport="cuda_ipc", table_rows=2, state_cache_bytes=0
    ) as client:
        generate(client, client.device_masks("cpu", 6), seed, count=6)


def test_a_row_is_reused_only_once_queued_work_has_ended(sidecar, monkeypatch):
    with mc.connect(
        sidecar.target, BYTES, transport="cuda_ipc", table_rows=1, state_cache_bytes=0
    ) as client:
        masks, row = (
            client.device_masks("cpu", 1),
            client._session.dispatcher.table.exported.rows[0],
        )
        masks.load(mask_of_letter(client, "a"))
        first = row.clone()
        monkeypatch.setattr(Event, "ended", False)
        for letter in "bcd":
            masks.load(mask_of_letter(client, letter))
        assert torch.equal(row, first)
        monkeypatch.setattr(Event, "ended", True)
        for letter in "ef":
            masks.load(mask_of_letter(client, letter))
        assert not torch.equal(row, first)


def test_memory_is_freed_only_once_the_daemon_has_let_go(sidecar, machine):
    memory, server = Path(machine["FAKE_GPU_MEMORY"]), psutil.Process(sidecar.process.pid)
    before = set(memory.iterdir())
    with mc.connect(sidecar.target, BYTES, transport="cuda_ipc", state_cache_bytes=0) as client:
        [allocation] = set(memory.iterdir()) - before
        assert str(allocation) in [mapping.path for mapping in server.memory_maps()]
    assert str(allocation) not in [mapping.path for mapping in server.memory_maps()]
    del client
    eventually(lambda: gc.collect() is None or not allocation.exists())


def test_both_sides_must_turn_it_on(sidecar, daemon):
    with mc.connect(sidecar.target, BYTES) as client:
        assert client.transport == "shared_memory"
    with mc.connect(daemon.target, BYTES, cuda_ipc=True) as client:
        assert client.transport == "shared_memory"
    with pytest.raises(mc.DaemonError, match="started without --cuda"):
        mc.connect(daemon.target, BYTES, transport="cuda_ipc")


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("FAKE_GPUS", "cb", "cannot see the engine's GPU"),
        ("FAKE_GPU_LOSES_WRITES", "1", "did not arrive"),
    ],
)
def test_the_probe_finds_what_does_not_work(sidecar, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    with pytest.raises(mc.DaemonError, match=reason):
        mc.connect(sidecar.target, BYTES, transport="cuda_ipc")
    with mc.connect(sidecar.target, BYTES, cuda_ipc=True, state_cache_bytes=0) as client:
        assert client.transport == "shared_memory"
        generate(client, client.device_masks("cpu", 3), seed=0)


def test_the_daemon_never_writes_past_the_allocation(sidecar, monkeypatch):
    real = exported._Allocation
    monkeypatch.setattr(exported, "_Allocation", lambda rows, words: real(rows - 1, words))
    with pytest.raises(mc.DaemonError, match="too small"):
        mc.connect(sidecar.target, BYTES, transport="cuda_ipc")


def test_a_failed_copy_never_gives_a_stale_row(sidecar, machine):
    broken = Path(machine["FAKE_GPU_MEMORY"], "broken")
    with mc.connect(
        sidecar.target, BYTES, transport="cuda_ipc", recovery_timeout=0, state_cache_bytes=0
    ) as client:
        seq, masks = client.open(client.compile(mc.Regex("[ab]"))), client.device_masks("cpu", 1)
        broken.touch()
        masks.load(client.step([seq]))
        broken.unlink()
        logits = torch.zeros(client.vocab_size)
        masks.apply(logits)
    assert isinstance(seq.error, mc.DaemonUnavailable)
    assert (logits == 0).nonzero()[:, 0].tolist() == client.stop_tokens


def test_the_doctor_tries_each_transport(sidecar, daemon, capsys):
    assert main(["doctor", "--target", sidecar.target]) == 0
    assert "cuda_ipc       works" in capsys.readouterr().out
    assert main(["doctor", "--target", daemon.target, "--require", "cuda_ipc"]) == 1
    report = capsys.readouterr().out
    assert "started without --cuda" in report
    assert "shared_memory  works" in report


def test_a_new_daemon_never_touches_the_rows_of_the_old(sidecar):
    with mc.connect(sidecar.target, BYTES, transport="cuda_ipc", state_cache_bytes=0) as client:
        masks, step = client.device_masks("cpu", 3), mask_of_letter(client, "a")
        masks.load(step)
        sidecar.kill()
        sidecar.start()
        fresh = client.device_masks("cpu", 3)
        generate(client, fresh, seed=0)
        assert client.transport == "cuda_ipc"
        logits = torch.zeros(1, client.vocab_size)
        want = masked(step, logits)
        masks.apply(logits)
        assert torch.equal(logits, want)
        generate(client, masks, seed=1)

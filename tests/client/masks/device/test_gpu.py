"""What only a real GPU can show."""

import pytest
import torch
from cases import examples
from daemons import Daemon
from support import NON_ASCII, masked

import maskd_client as mc

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def sidecar():
    with Daemon("--cuda") as running:
        assert running.addresses[0], running.log()
        yield running


@pytest.mark.parametrize("transport", ["cuda_ipc", "shared_memory", "inline"])
@pytest.mark.parametrize("captured", [False, True])
def test_generating_with_a_table_that_evicts(cuda, sidecar, vocabulary, transport, captured):
    with mc.connect(sidecar.target, vocabulary, transport=transport, table_rows=6) as client:
        grammar = client.compile(mc.JsonSchema(NON_ASCII))
        seqs = [client.open(grammar) for _ in range(8)]
        logits = torch.zeros(8, client.vocab_size, device=cuda, dtype=torch.bfloat16)
        masks, graph = client.device_masks(cuda, 8), torch.cuda.CUDAGraph()
        masks.apply(logits)
        with torch.cuda.graph(graph):
            masks.apply(logits)
        while not all(seq.finished for seq in seqs):
            step = client.step(seqs, jump=True)
            want = masked(step, logits.normal_())
            if captured:
                masks.load(step)
                graph.replay()
            else:
                step.apply(logits)
            assert torch.equal(logits, want)
            for seq, token in zip(seqs, logits.argmax(1).tolist(), strict=True):
                seq.accept([token])
        assert [seq.error for seq in seqs] == [None] * 8


def test_the_example_in_the_docs(cuda, client, person):
    seqs, logits = [client.open(person)], torch.zeros(1, client.vocab_size, device=cuda)
    want = masked(client.step(seqs), logits)
    names = {"client": client, "seqs": seqs, "logits": logits, "graph": torch.cuda.CUDAGraph()}
    exec(examples("docs/gpu.md")[0], names | {"torch": torch})
    assert torch.equal(logits, want)


def test_applying_does_not_wait_for_the_gpu(cuda, client, step, person):
    logits = torch.zeros(4, client.vocab_size, device=cuda)
    step.apply(logits)
    new = client.step([client.open(client.compile(mc.Regex("[xyz]{3}"))), None, None, None])
    torch.cuda._sleep(2_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    new.apply(logits)
    assert not busy.query()


def test_a_step_refuses_to_be_captured(cuda, client, step):
    logits = torch.zeros(4, client.vocab_size, device=cuda)
    step.apply(logits)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        logits.add_(1)
        with pytest.raises(mc.UsageError, match="DeviceMasks"):
            step.apply(logits)


def test_two_streams_take_turns(cuda, client, step):
    logits = torch.randn(2, 4, client.vocab_size, device=cuda)
    want = masked(step, logits[0]), masked(step, logits[1].flip(0)).flip(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        step.apply(logits[0])
    step.apply(logits[1], rows=[3, 2, 1, 0])
    torch.cuda.synchronize()
    assert torch.equal(logits, torch.stack(want))


def test_a_killed_daemon_does_not_hang_the_stream(cuda, vocabulary):
    with (
        Daemon("--cuda") as daemon,
        mc.connect(daemon.target, vocabulary, transport="cuda_ipc") as client,
    ):
        step = client.step([client.open(client.compile(mc.Regex("[a-m]+")))])
        logits = torch.zeros(1, client.vocab_size, device=cuda)
        want = masked(step, logits)
        torch.cuda._sleep(500_000_000)
        step.apply(logits)
        daemon.process.kill()
        assert torch.equal(logits, want)

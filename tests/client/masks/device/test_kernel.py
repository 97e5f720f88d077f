"""Each test runs in plain torch, in Triton's interpreter and, with `make test-gpu`, on a GPU."""

import random

import pytest
import torch
from support import masked

import maskd_client as mc
from maskd_client._masks.device.table import DeviceTable
from maskd_client._masks.mask import Mask, Only, all_tokens


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_logits_are_masked_in_place(client, step, device, dtype):
    logits = torch.randn(4, client.vocab_size).to(device, dtype)
    want = masked(step, logits)
    masks = client.device_masks(device, 4)
    masks.load(step)
    masks.apply(logits)
    assert torch.equal(logits, want)


def test_a_subset_of_strided_rows(client, step, device):
    whole = torch.randn(6, 2, 2 * client.vocab_size + 6, device=device)
    want, rows = whole.clone(), [5, 0, 3, 1]
    want[rows, 1, :-6:2] = masked(step, whole[rows, 1, :-6:2])
    masks = client.device_masks(device, 8)
    masks.load(step, rows)
    masks.apply(whole[:, 1, :-6:2])
    assert torch.equal(whole, want)


@pytest.mark.parametrize("start", [0, 13, 44151])
def test_a_shard_of_the_vocabulary(client, step, device, start):
    logits = torch.randn(4, 5001, device=device)
    want = masked(step, logits, start)
    masks = client.device_masks(device, 4)
    masks.load(step)
    masks.apply(logits, vocab_start=start)
    assert torch.equal(logits, want)


def test_padding_past_the_tokenizer_is_masked(daemon, vocabulary, device):
    with mc.connect(daemon.target, vocabulary, vocab_size=49_200) as client:
        step = client.step([client.open(client.compile(mc.Regex(".*")))])
        logits, masks = torch.zeros(1, 49_200, device=device), client.device_masks(device, 1)
        masks.load(step)
        masks.apply(logits)
    assert logits[0, 49_152:].isinf().all()
    assert not logits[0, :49_152].isinf().all()


def test_a_small_table_evicts_and_never_gives_a_stale_row(device):
    rng, width = random.Random(0), 77
    known = [Mask(rng.randbytes(12), width) for _ in range(9)]
    known += [Only(0, width), Only(76, width), all_tokens(width)]
    table = DeviceTable(device, width, max_logits_rows=4, table_rows=0)
    for _ in range(40):
        masks, logits = rng.choices(known, k=4), torch.zeros(4, width, device=device)
        table.load(range(4), masks, [])
        table.apply(logits, 0)
        assert (logits == 0).tolist() == [list(map(m.allows, range(width))) for m in masks]


def test_a_known_mask_is_not_uploaded_again(client, step, monkeypatch):
    masks, uploads = client.device_masks("cpu", 4), []
    monkeypatch.setattr(masks._table, "_upload", lambda _, new: uploads.append(len(new)))
    masks.load(step)
    masks.load(step)
    assert uploads == [2, 0]


def test_logits_that_do_not_fit_are_refused(client, step):
    masks = client.device_masks("cpu", 3)
    with pytest.raises(mc.UsageError, match="within the logits' 3 rows"):
        masks.load(step)
    with pytest.raises(mc.UsageError, match="4 rows, over 3"):
        masks.apply(torch.zeros(4, client.vocab_size))
    with pytest.raises(mc.UsageError, match="a tensor on cpu"):
        masks.apply(torch.zeros(3, client.vocab_size, device="meta"))


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_the_kernel_compiles(architecture, dtype):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from maskd_client._masks.device.kernel import BLOCK, mask_logits

    types = [f"*{dtype}", *["*i32"] * 3, *["i32"] * 6, "constexpr"]
    signature = dict(zip(mask_logits.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(mask_logits, signature, {"block": BLOCK})
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32))
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]

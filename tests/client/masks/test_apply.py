import numpy as np
import pytest
import torch
from support import masked

import maskd_client as mc


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_torch_logits_are_masked_in_place(client, step, dtype):
    logits = torch.randn(4, client.vocab_size).to(dtype)
    want = masked(step, logits)
    step.apply(logits)
    assert torch.equal(logits, want)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_numpy_logits_are_masked_in_place(client, step, dtype):
    logits = np.random.default_rng(0).normal(size=(4, client.vocab_size)).astype(dtype)
    want = masked(step, torch.tensor(logits))
    step.apply(logits)
    assert np.array_equal(logits, want.numpy())


def test_strided_and_inference_mode_logits(client, step):
    with torch.inference_mode():
        whole = torch.randn(4, 3, 2 * client.vocab_size)
    before, view = whole.clone(), whole[:, -1, ::2]
    want = masked(step, view)
    step.apply(view)
    assert torch.equal(view, want)
    assert torch.equal(whole[:, :, 1::2], before[:, :, 1::2])


def test_rows_say_where_each_position_goes(client, step):
    logits, rows = torch.randn(6, client.vocab_size), [5, 0, 3, 1]
    want = logits.clone()
    want[rows] = masked(step, logits[rows])
    step.apply(logits, rows=torch.tensor(rows))
    assert torch.equal(logits, want)


@pytest.mark.parametrize("start", [0, 13, 29152])
def test_a_shard_of_the_vocabulary(step, start):
    logits = torch.randn(4, 20000)
    want = masked(step, logits, start)
    step.apply(logits, vocab_start=start)
    assert torch.equal(logits, want)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 49151), {}, "width is 49151 but the connection's vocab_size is 49152"),
        ((4, 49280), {}, "width is 49280"),
        ((3, 49152), {}, "3 rows for 4 positions"),
        ((1, 4, 49152), {}, "shape"),
        ((4, 100), {"vocab_start": 49100}, "does not fit"),
        ((4, 49152), {"rows": [0, 1]}, "2 rows for 4"),
        ((4, 49152), {"rows": [0, 1, 2, 4]}, "within"),
        ((4, 49152), {"rows": [0, 1, 2, 2]}, "distinct"),
    ],
)
def test_wrong_logits_are_refused_untouched(step, shape, options, message):
    logits = torch.zeros(shape)
    with pytest.raises(mc.UsageError, match=message):
        step.apply(logits, **options)
    assert not logits.any()


def test_logits_must_be_floating_point_arrays(client, step):
    with pytest.raises(mc.UsageError, match="floating point"):
        step.apply(np.zeros((4, client.vocab_size), np.int32))
    with pytest.raises(mc.UsageError, match="not list"):
        step.apply([[0.0]])

import pytest
import torch

from maskd_client._masks.device import gpu


@pytest.fixture
def interpreted(monkeypatch):
    """The kernel's own code runs on CPU tensors, in Triton's interpreter."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    from maskd_client._drafts import kernel as draft_kernel
    from maskd_client._masks.device import kernel

    monkeypatch.setattr(
        kernel, "mask_logits", interpreter.InterpretedFunction(kernel.mask_logits.fn)
    )
    for name, value in list(vars(draft_kernel).items()):
        if isinstance(value, type(draft_kernel.improve)) and name != "improve":
            monkeypatch.setattr(draft_kernel, name, interpreter.InterpretedFunction(value.fn))
    improve = interpreter.InterpretedFunction(draft_kernel.improve.fn)
    monkeypatch.setattr(draft_kernel, "improve", improve)
    monkeypatch.setattr(gpu, "has_kernel", lambda _: True)


@pytest.fixture
def cuda():
    assert torch.cuda.is_available(), "this test needs a GPU, and torch finds none"
    return torch.device("cuda", 0)


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    if request.param == "interpreter":
        request.getfixturevalue("interpreted")
    return torch.device("cpu")

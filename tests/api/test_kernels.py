import pytest
import torch
from tiny_models import tiny_model

from maskd._api.kernels import prepare_for_cpu


def linear_layers(model):
    return sum(type(module) is torch.nn.Linear for module in model.modules())


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs x86")
@pytest.mark.parametrize("extra", [{"tie_word_embeddings": True}, {"attention_bias": True}])
@torch.no_grad()
def test_prepared_layers_give_the_same_logits(extra):
    model, inputs = tiny_model("llama", **extra), [torch.arange(n)[None] for n in (1, 7, 100)]
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 10
    before = [model(ids).logits for ids in inputs]
    prepare_for_cpu(model)
    assert linear_layers(model) == 0
    for ids, logits in zip(inputs, before, strict=True):
        assert torch.allclose(model(ids).logits, logits, atol=1e-2)


def test_another_family_is_left_as_it_is():
    prepare_for_cpu(model := tiny_model("gpt2"))
    assert linear_layers(model) == 1

"""Faster linear layers for a model that we loaded ourselves, on an x86 CPU.

torch's own layer rearranges its weights at every call, which is much of a pass over a few dozen
tokens. oneDNN can do that once.
"""

from typing import Any

import torch

from maskd_client.engines.transformers._packed import can_pack

# The number of tokens in a pass that the layout is chosen for.
_USUAL_TOKENS = 64


class _Linear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_TOKENS)
        self._bias = None if layer.bias is None else layer.bias.detach()

    def forward(self, inputs: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")


def prepare_for_cpu(model: Any) -> None:
    """Replaces the layers in place, so that no weight is held twice.

    The model can then only run forward passes.
    """
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if (model.device.type, model.dtype) != ("cpu", torch.float32):
        return
    # Other families may read a layer's weight themselves.
    if not (is_x86 and torch.backends.mkldnn.is_available() and can_pack(model)):
        return
    model.requires_grad_(False)
    for parent in [m for m in model.modules() if next(m.children(), None) is not None]:
        for name, layer in parent.named_children():
            if type(layer) is torch.nn.Linear:
                setattr(parent, name, _Linear(layer))

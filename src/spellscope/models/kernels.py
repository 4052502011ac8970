"""Faster kernels for the same arithmetic, swapped in for the length of a pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from spellscope.models.products import Widened, linear, pack, suits_onednn

_PLAIN_NORMS = {
    f"{name}RMSNorm" for name in ("Llama", "Mistral", "Olmo2", "Phi3", "Qwen2", "Qwen3")
}


# A packed copy of the weights pays off for few rows at a time, as in decoding.
_FEW_ROWS, _USES_BEFORE_PACKING = 384, 12
_MOST_PACKED_BYTES = 2 * 2**30  # a larger model gains little, and may not fit twice


class _Linear:
    """A float32 layer on a CPU."""

    def __init__(self, layer: nn.Linear | Conv1D, may_pack: bool) -> None:
        self.layer, self.transposed = layer, isinstance(layer, Conv1D)
        self.may_pack = may_pack and not isinstance(layer.weight, Widened)
        self.small_uses = 0
        self.packed: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        weight = self.layer.weight
        # A job of gradients or of large batches needs the memory more.
        if inputs.requires_grad:
            self.small_uses = 0
        elif self.may_pack and self.packed is None:
            few = inputs.shape[:-1].numel() <= _FEW_ROWS
            self.small_uses = max(self.small_uses + (1 if few else -1), 0)
            if self.small_uses > _USES_BEFORE_PACKING:
                self.packed = pack(weight.T if self.transposed else weight)
        return linear(inputs, weight, self.layer.bias, self.transposed, self.packed)


def _rms_norm(norm: Any, inputs: Tensor) -> Tensor:
    return nn.functional.rms_norm(inputs, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _faster(module: nn.Module, may_pack: bool) -> Callable | None:
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or "forward" in vars(module):
        return None
    if type(module) in (nn.Linear, Conv1D):
        return _Linear(module, may_pack) if suits_onednn(weight) else None
    if weight.is_cuda and type(module).__name__ in _PLAIN_NORMS:
        # One kernel in place of eight, each of which reads and writes every state.
        return partial(_rms_norm, module)
    return None


def faster_kernels(network: nn.Module) -> dict[nn.Module, Callable]:
    may_pack = 4 * sum(weight.numel() for weight in network.parameters()) <= _MOST_PACKED_BYTES
    return {module: kernel for module in network.modules() if (kernel := _faster(module, may_pack))}

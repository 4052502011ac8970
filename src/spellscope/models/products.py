"""Matrix products with frozen weights, as exact as float32 whatever the weights are held in."""

import math
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
# oneDNN compiles a kernel for each shape, and keeps 1,024. A replay's rows differ at every layer.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
# oneDNN gains from AVX-512. Without it, MKL is up to a third faster from this many rows on.
_MIN_MKL_ROWS = 192 if torch.backends.cpu.get_cpu_capability() == "AVX2" else math.inf


def _halves(values: Tensor) -> tuple[Tensor, Tensor]:
    high = values.bfloat16()
    return high, (values - high).bfloat16()


def _bfloat16_product(left: Tensor, right: Tensor) -> Tensor:
    """bfloat16 in, float32 out. Only CUDA has a kernel for that; elsewhere it is emulated."""
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def split_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """Float32 [rows, in] times [out, in] transposed, as a sum of bfloat16 products.

    Two bfloat16 halves carry 16 bits of each input. A weight that is not bfloat16 is halved too.
    """
    high, low = _halves(inputs)
    weight, rest = (weight, None) if weight.dtype == torch.bfloat16 else _halves(weight)
    total = _bfloat16_product(high, weight.T).add_(_bfloat16_product(low, weight.T))
    return total if rest is None else total.add_(_bfloat16_product(high, rest.T))


def suits_onednn(values: Tensor) -> bool:
    """PyTorch sends these to MKL, which runs at down to half oneDNN's speed on AMD processors."""
    return _ONEDNN and values.is_cpu and values.dtype == torch.float32 and values.numel() > 0


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    kernel = torch.ops.mkldnn._linear_pointwise.default
    return kernel(inputs.contiguous(), weight, bias, "none", [], "")


def pack(weight: Tensor) -> Tensor:
    """A float32 CPU weight in the layout that oneDNN otherwise makes anew for every product."""
    with _disable_current_modes():  # it is no part of the pass that someone may be measuring
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 256)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None, split: bool) -> Tensor:
    """[..., in] times [out, in] transposed, unseen by autograd."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if split:
        output = split_product(rows, weight)
    else:
        weight = weight if weight.dtype == rows.dtype else weight.to(rows.dtype)
        use_onednn = weight.is_mkldnn or (suits_onednn(rows) and len(rows) < _MIN_MKL_ROWS)
        output = (onednn_linear if use_onednn else functional.linear)(rows, weight)
    output = output if bias is None else output.add_(bias)
    # Autograd would not let the model change a view in place.
    return torch.ops.aten._unsafe_view.default(output, (*inputs.shape[:-1], output.shape[1]))


class _FrozenProduct(torch.autograd.Function):
    """It keeps nothing for the backward pass but the weight as it is held."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, packed: Tensor, bias: Tensor | None, split: bool, weight: Tensor
    ) -> Tensor:
        ctx.weight, ctx.split = weight, split
        return product(inputs, packed, bias, split)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return product(gradient, ctx.weight.T, None, ctx.split), None, None, None, None


def linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    transposed: bool = False,
    packed: Tensor | None = None,
) -> Tensor:
    """[..., in] to [..., out]. The weight is [out, in], or with `transposed` [in, out]."""
    held, split = (weight.held, weight.halved) if isinstance(weight, Widened) else (weight, False)
    held = held.T if transposed else held
    packed = held if packed is None or not inputs.numel() else packed
    if inputs.requires_grad:
        return _FrozenProduct.apply(inputs, packed, bias, split, held)
    return product(inputs, packed, bias, split)


class Widened(Tensor):
    """A weight that is float32 to the model's code, with no float32 copy behind it.

    Model code casts its states to a weight's dtype in many places, so the weight must say float32.
    Linear layers and embeddings use it as it is held. Any other use widens it for that moment.
    """

    held: Tensor
    halved: bool  # whether its products are split

    def __new__(cls, held: Tensor, halved: bool) -> "Widened":
        self = Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), dtype=torch.float32, device=held.device
        )
        self.held, self.halved = held, halved
        return self

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        second = len(args) > 1 and isinstance(args[1], Widened)
        if function is functional.linear and second:
            return linear(*args, **kwargs)
        if function is functional.embedding and second:
            return function(args[0], args[1].held, *args[2:], **kwargs).float()
        if function is torch.addmm and isinstance(args[2], Widened) and not kwargs:
            return linear(args[1], args[2], args[0], transposed=True)
        if function is Tensor.__getitem__ and isinstance(args[0], Widened):
            part = args[0].held[args[1]]
            return Widened(part, args[0].halved) if part.ndim == 2 else part.float()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        # Outside inference mode, since the result may count as a view of the weight.
        with torch.inference_mode(False):
            args, kwargs = tree_map_only(Widened, lambda w: w.held.float(), (args, kwargs or {}))
        return function(*args, **kwargs)

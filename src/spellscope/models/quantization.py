"""Quantized checkpoints: those that transformers can dequantize, and no others."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from spellscope.errors import Unsupported
from spellscope.models.files import some

_DEQUANTIZED = ("fp8", "mxfp4")
_REMEDY = "Use the checkpoint that it was made from, or a dequantized copy."


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
    found = (getattr(c, "quantization_config", None) for c in (config, config.get_text_config()))
    return next(filter(None, found), {})


def dequantize(config: PreTrainedConfig, name: str) -> str | None:
    """Set `config` to be dequantized on loading, and give the format. Refuse other formats."""
    if not (settings := _settings(config)):
        return None
    bits = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method") or ("bitsandbytes" if bits else "an unnamed method")
    if method not in _DEQUANTIZED:
        raise Unsupported(
            f"{name} is quantized with {method}, and only {' and '.join(_DEQUANTIZED)} can be "
            f"dequantized for measuring. {_REMEDY}"
        )
    config.quantization_config = settings | {"dequantize": True}
    return method


def require_scales(tensors: Mapping[str, Tensor], config: PreTrainedConfig, name: str) -> None:
    """transformers would cast a quantized weight that has no scales, and use it as it is."""
    settings = _settings(config)
    unscaled, uneven = [], []
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.itemsize == 1 and "scale" not in key:
            scales = _scales(tensors, key) if settings.get("quant_method") == "fp8" else None
            if scales is None:
                unscaled.append(key)
            elif not _whole_blocks(tensor, scales, settings.get("weight_block_size", (128, 128))):
                uneven.append(key)
        elif not tensor.is_floating_point() and key.endswith("weight"):
            unscaled.append(key)
    if unscaled:
        dtype = str(tensors[unscaled[0]].dtype).removeprefix("torch.")
        raise Unsupported(
            f"{name} has quantized weights ({dtype}: {some(unscaled)}) whose scales are missing, "
            f"or in a form that transformers does not apply. {_REMEDY}"
        )
    if uneven:
        raise Unsupported(
            f"{name} has FP8 weights that end in a part of a block ({some(uneven)}), which "
            f"transformers cannot dequantize correctly. {_REMEDY}"
        )


def _scales(tensors: Mapping[str, Tensor], key: str) -> Tensor | None:
    module = key.removesuffix(".weight")
    names = (f"{key}_scale_inv", f"{module}.scale", f"{module}.qscale_weight")
    return next((tensors[name] for name in names if name in tensors), None)


def _whole_blocks(weight: Tensor, scales: Tensor, block: list[int] | None) -> bool:
    """transformers takes the size of a block from the number of scales, not from the config."""
    if not block or scales.ndim < 2:
        return True
    sides = zip(weight.shape[-2:], scales.shape[-2:], block, strict=True)
    return all(count in (1, size) or count * side == size for size, count, side in sides)

"""What the weights are loaded in, and which matrix products attribution then uses."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from spellscope.config import Dtype
from spellscope.models.devices import has_bfloat16

Products = Literal["float32", "split bfloat16", "bfloat16"]
# What a model is loaded for. `forward` is every measurement but attribution.
Purpose = Literal["all", "forward", "attribution"]

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_FEW = 0.01  # of the weights: as many as may be kept beside the others in a wider dtype


class Stored(NamedTuple):
    """A checkpoint is exact in `dtype`, but for the few `wider` tensors."""

    dtype: torch.dtype
    wider: tuple[Tensor, ...] = ()


class Plan(NamedTuple):
    weights: torch.dtype
    products: Products | None  # None: loading rounds the weights, so attribution is refused


def exact_products(device: torch.device, weights: torch.dtype) -> Products:
    """The fastest products that are as good as float32's."""
    split = device.type == "cuda" and weights == torch.bfloat16 and has_bfloat16(device)
    return "split bfloat16" if split else "float32"


def plan(
    asked: Dtype, dtype: torch.dtype, stored: torch.dtype, device: torch.device, purpose: Purpose
) -> Plan:
    """How to load a model whose setting is `asked`, which came to `dtype`."""
    if dtype == torch.float32:
        return Plan(dtype, "float32")
    if asked == "bfloat16":
        return Plan(dtype, "bfloat16")
    if purpose == "attribution":
        if device.type == "cpu":
            return Plan(torch.float32, "float32")
        return Plan(stored, exact_products(device, dtype))
    if stored == dtype:
        return Plan(dtype, exact_products(device, dtype))
    if purpose == "forward":
        return Plan(dtype, None)
    return Plan(torch.float32 if device.type == "cpu" else stored, "float32")


def read_stored(folder: Path) -> Stored:
    """From the tensors themselves: a config's `dtype` can be wrong."""
    tensors = list(_floating_tensors(folder))
    total = sum(size for _, size, _, _ in tensors)
    for code, dtype in _DTYPES.items():
        others = [tensor for tensor in tensors if tensor[0] != code]
        if total and sum(size for _, size, _, _ in others) <= _FEW * total:
            return Stored(dtype, tuple(_read(path, name) for _, _, path, name in others))
    return Stored(torch.float32)


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            return [folder / shard for shard in sorted(set(shards))]
    return []


def _floating_tensors(folder: Path) -> Iterator[tuple[str, int, Path, str]]:
    """The dtype's code, the size, the file and the name of each."""
    for path in _weight_files(folder):
        if path.suffix == ".bin":
            codes = {dtype: code for code, dtype in _DTYPES.items()}
            for name, tensor in torch.load(path, "meta", weights_only=True).items():
                if tensor.is_floating_point():
                    yield codes.get(tensor.dtype, "F32"), tensor.numel(), path, name
            continue
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                header = file.get_slice(name)
                if "F" in (code := header.get_dtype()):
                    yield code, math.prod(header.get_shape()), path, name


def _read(path: Path, name: str) -> Tensor:
    if path.suffix == ".bin":
        return torch.load(path, "cpu", weights_only=True, mmap=True)[name].float().clone()
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).float()

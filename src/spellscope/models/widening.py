"""Running a network in float32 for a while, whatever its weights are held in."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from spellscope.models.products import Widened

# What stands in for a matrix: a float32 copy, or a `Widened` with whole or with split products.
Method = Literal["copy", "whole", "split"]
# A module's table of parameters or buffers, a name in it, and the tensor to put there.
StandIn = tuple[dict, str, Tensor]


def _is_narrow(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype in (torch.bfloat16, torch.float16)


@torch.inference_mode(False)
def stand_ins(network: PreTrainedModel, method: Method, wider: Sequence[Tensor]) -> list[StandIn]:
    """What a float32 load of the network would hold. `wider` are tensors that loading rounded."""
    by_size: dict[int, list[Tensor]] = {}
    for original in wider:
        by_size.setdefault(original.numel(), []).append(original)

    def widen(held: Tensor) -> Tensor:
        # By value, since loading renames tensors, and a caller may have changed one since.
        candidates = by_size.get(held.numel(), []) if _is_narrow(held) else []
        rounded = held.flatten().cpu() if candidates else held
        for original in candidates:
            if torch.equal(original.flatten().to(held.dtype), rounded):
                return original.reshape(held.shape).to(held.device)
        if method == "copy" or held.ndim < 2 or 1 in held.shape:
            return held.float()
        return Widened(held, method == "split")

    made: dict[Tensor, Tensor] = {}  # tied weights share one
    found = []
    for module in network.modules():
        for table in (module._parameters, module._buffers):
            for name, held in table.items():
                if _is_narrow(held) or (method == "split" and isinstance(held, nn.Parameter)):
                    if held not in made:
                        made[held] = widen(held.detach())
                    found.append((table, name, made[held]))
    return found


def computed_buffers(network: PreTrainedModel) -> list[Tensor]:
    """In float32, the buffers that are computed on loading, such as Gemma's embedding scale."""
    narrow = [name for name, buffer in network.named_non_persistent_buffers() if _is_narrow(buffer)]
    if not narrow:
        return []
    with torch.device("meta"):
        twin = type(network)._from_config(copy.deepcopy(network.config), dtype=torch.float32)
    for name in narrow:
        owner, _, own = name.rpartition(".")
        blank = torch.full(network.get_buffer(name).shape, torch.nan, dtype=torch.float32)
        twin.get_submodule(owner)._buffers[own] = blank
    twin.initialize_weights()
    return [twin.get_buffer(name) for name in narrow]


@contextmanager
def standing_in(replacements: Sequence[StandIn]) -> Iterator[None]:
    before = [table[name] for table, name, _ in replacements]
    for table, name, tensor in replacements:
        table[name] = tensor
    try:
        yield
    finally:
        for (table, name, _), tensor in zip(replacements, before, strict=True):
            table[name] = tensor

"""The tensors in a checkpoint's files, read no further than is needed."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spellscope.errors import SpellscopeError
from spellscope.models import files
from spellscope.models.devices import is_out_of_memory

# A tensor, or a slice of a safetensors file: `stored[...]` reads it.
Stored = Any

_COMPARED_ROWS = 8


def read_file(path: Path) -> dict[str, Stored]:
    try:
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt")
            return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        content = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except (OSError, EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        if is_out_of_memory(error):
            raise
        if "Unsupported global" not in str(error):
            raise files.damaged(path) from None
        content = None
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise SpellscopeError(
            f"{path} holds other things than a model's tensors. Load it with the code that "
            "trained it, and write the model with `save_pretrained`."
        )
    return content


def empty(dtype: str, shape: list[int]) -> Tensor:
    """A tensor without data, from an entry of a safetensors header."""
    from transformers.modeling_utils import str_to_torch_dtype

    return torch.empty(shape, dtype=str_to_torch_dtype.get(dtype, torch.uint8), device="meta")


def outline(tensors: Mapping[str, Stored]) -> dict[str, Tensor]:
    """The shapes and dtypes alone."""
    return {
        name: t.to("meta") if isinstance(t, Tensor) else empty(t.get_dtype(), t.get_shape())
        for name, t in tensors.items()
    }


def join(shards: Mapping[str, Mapping[str, Stored]], index: Mapping[str, str]) -> dict[str, Stored]:
    """The tensors of all the files, each of which must be where the index says."""
    tensors: dict[str, Stored] = {}
    for file, held in shards.items():
        if astray := [name for name in held if name in tensors or index.get(name, file) != file]:
            raise SpellscopeError(
                f"{file} holds tensors that belong to another shard ({files.some(astray)}), so "
                "the shards are from two saves. Copy all of them and their index again."
            )
        tensors.update(held)
    return tensors


def read_weights(folder: Path) -> dict[str, Stored] | None:
    """The model's tensors, or None if the folder has no weights."""
    if (found := files.weight_files(folder)) is None:
        return None
    tensors = _read(folder, found)
    if found.names[0].endswith(".safetensors"):
        _require_same_as_pickles(folder, tensors)
    return tensors


def _read(folder: Path, found: files.WeightFiles) -> dict[str, Stored]:
    return join({name: read_file(folder / name) for name in found.names}, found.places)


def _require_same_as_pickles(folder: Path, tensors: Mapping[str, Stored]) -> None:
    """Many models are published in both formats, but one may also be left from an older save."""
    try:
        found = files.one_format(folder, files.names_in(folder), files.PICKLE)
    except SpellscopeError:
        return  # not a whole model: often just the index was downloaded
    if found is None or any(files.is_pointer(folder / name) for name in found.names):
        return
    require_alike(tensors, _read(folder, found), files.some(found.names))


def require_alike(tensors: Mapping[str, Stored], others: Mapping[str, Tensor], file: str) -> None:
    shared = tensors.keys() & others.keys()
    if not shared or not all(_alike(tensors[name][...], others[name]) for name in shared):
        raise SpellscopeError(
            f"The weights are ambiguous: {file} and the safetensors beside it "
            "hold different values. Use a folder that holds only the ones you mean."
        )


def _alike(one: Tensor, other: Tensor) -> bool:
    """Whether some rows of one are those of the other, perhaps rounded to its dtype."""
    if one.shape != other.shape:
        return False
    if one.ndim > 1:
        step = max(len(one) // _COMPARED_ROWS, 1)
        one, other = one[::step], other[::step]
    return torch.equal(one.to(other.dtype), other) or torch.equal(one, other.to(one.dtype))

"""Loading a tokenizer, a model's shape, or the model itself."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedTokenizerBase

from spellscope.config import Device, Dtype, ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.models import files, quantization, tensors
from spellscope.models.adapter import merge_adapter
from spellscope.models.configuration import cannot_load, load_config
from spellscope.models.devices import choose_device, choose_dtype, is_out_of_memory
from spellscope.models.hub import Location
from spellscope.models.network import build_network, empty_network
from spellscope.models.places import read_contents
from spellscope.models.precision import Purpose, Stored, plan, read_stored
from spellscope.models.tokenizer_files import load_tokenizer

if TYPE_CHECKING:
    from spellscope.models.anatomy import Anatomy
    from spellscope.models.model import Model

__all__ = ["load_anatomy", "load_config", "load_model", "load_tokenizer"]

_TRIAL_TEXT = "hello : h e l l o, world : w o r l d, orange : o r a n g e, token : t o k e n,"
_MAX_SHIFT = 0.05  # SmolLM2 is near 0.03, GPT-2 0.07 and Pythia-70M over 0.5


def load_anatomy(folder: Path, entry: ModelEntry) -> "Anatomy":
    """A model's structure, without its weights."""
    # Model code takes seconds to import, and the dataset stage needs none.
    from spellscope.models.anatomy import Anatomy

    config = load_config(folder, entry)
    anatomy = Anatomy(empty_network(config, entry), entry.anatomy)
    if entry.layers not in (None, len(anatomy.blocks)):
        raise SpellscopeError(
            f"{entry.name} has {len(anatomy.blocks)} layers, but `layers` says {entry.layers}."
        )
    return anatomy


def load_model(
    folder: Path,
    entry: ModelEntry,
    tokenizer: PreTrainedTokenizerBase,
    device: Device = "auto",
    purpose: Purpose = "all",
    decided: Dtype = "auto",
    adapter: Path | None = None,
) -> "Model":
    """The model in its dtype. `auto` keeps bfloat16 only for a model that it does not distort.

    `decided` is what `auto` came to in an earlier load for `forward`. It replaces the trial.
    `adapter` is the folder of the adapter among the entry's places, if it has one.
    """
    from spellscope.models.selfcheck import rounding_shift

    if adapter is None and (entry.adapter or _is_adapter(entry.source)):
        raise TypeError(f"{entry.name} has an adapter, so load_model needs its folder")
    dtype = decided if entry.dtype == "auto" else entry.dtype
    model = _load_weights(folder, entry, device, dtype, purpose, adapter)
    if dtype != "auto" or model.dtype == torch.float32:
        return model
    # The same text for every task, so that all the tasks of a model get the same dtype.
    shift = rounding_shift(model, tokenizer.encode(_TRIAL_TEXT))
    if shift <= _MAX_SHIFT:
        return model
    print(f"{entry.name}: bfloat16 moves {shift:.0%} of its probability, so it runs in float32")
    del model
    gc.collect()
    torch.cuda.empty_cache()
    return _load_weights(folder, entry, device, "float32", purpose, adapter)


def _is_adapter(source: str) -> bool:
    return Path(source).is_dir() and read_contents(Location(source)).base is not None


def _load_weights(
    folder: Path,
    entry: ModelEntry,
    device: Device,
    dtype: Dtype,
    purpose: Purpose,
    adapter: Path | None,
) -> "Model":
    """On one device, or sharded over `entry.gpus`. Nothing is offloaded."""
    from spellscope.models.model import Model

    place = choose_device(device, entry.gpus)
    config = load_config(folder, entry)
    method = quantization.dequantize(config, entry.name)
    files.require_one_model(files.names_in(folder), entry)
    if (held := tensors.read_weights(folder)) is None:
        raise SpellscopeError(files.no_weights(folder))
    quantization.require_scales(tensors.outline(held), config, entry.name)
    # A weight times its scale, or plus an adapter's change, is exact in no narrower dtype.
    stored = Stored(torch.float32) if adapter or method == "fp8" else read_stored(folder)
    weights, products = plan(entry.dtype, choose_dtype(dtype, place), stored.dtype, place, purpose)
    placement: dict[str, Any] = {"device_map": place}
    if place.type == "cuda" and entry.gpus > 1:
        # No entry for the CPU, and a fifth of each GPU left for batches.
        room = {gpu: int(0.8 * torch.cuda.mem_get_info(gpu)[0]) for gpu in range(entry.gpus)}
        placement = {"device_map": "balanced", "max_memory": room}
    too_large = SpellscopeError(
        f"{entry.name} does not fit on {entry.gpus} GPU(s): raise `gpus`."
        if place.type == "cuda"
        else f"{entry.name} does not fit in this machine's memory as {weights}."
    )
    try:
        network = build_network(config, held, entry, dtype=weights, **placement)
        if adapter:
            network = merge_adapter(network, adapter)
    except (OSError, ValueError) as error:
        raise cannot_load("weights", entry, error) from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise too_large from None
    if any(weight.device.type != place.type for weight in network.parameters()):
        raise too_large
    return Model(network, entry.anatomy, products, stored)

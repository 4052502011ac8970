"""Whether a checkpoint will load as the model it claims to be, told without its weights."""

from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.models import files, hub, quantization, tensors
from spellscope.models.adapter import check_adapter
from spellscope.models.configuration import load_config
from spellscope.models.network import Misfit, build_network, empty_network

Inspected = Literal["shapes", "names", "not inspected"]


class Inspection(NamedTuple):
    tensors: Inspected  # how much of the list of tensors was to be had
    quantization: str | None  # the format that loading dequantizes


def check_checkpoint(
    location: hub.Location, entry: ModelEntry, adapter: hub.Location | None = None
) -> Inspection:
    """Refuse what the config or the list of tensors shows to be wrong. The places are pinned.

    An adapter is downloaded. The model's own weights are not.
    """
    folder = hub.cached_folder(location)
    config = load_config(folder, entry)
    method = quantization.dequantize(config, entry.name)
    network = empty_network(config, entry)
    names = hub.list_files(location)
    files.require_one_model(names or files.names_in(folder), entry)
    outline, inspected = _outline(location, folder, names)
    if method and inspected == "names":  # dequantizing needs shapes
        outline, inspected = {}, "not inspected"
    if outline:
        quantization.require_scales(outline, config, entry.name)
        shapes = inspected == "shapes"
        try:
            build_network(config, outline, entry, shapes, dtype=torch.float32, device_map="meta")
        except Misfit:
            if shapes:
                raise
            inspected = "not inspected"  # tensors without shapes cannot be joined
    if adapter:
        hub.fetch_adapter(adapter)
        check_adapter(network, hub.cached_folder(adapter))
    return Inspection(inspected, method)


def _outline(
    location: hub.Location, folder: Path, names: set[str] | None
) -> tuple[dict[str, Tensor], Inspected]:
    """The tensors without their data: from the files, the Hub's headers, or the index."""
    if names is None:  # the Hub is out of reach, so the cache is all there is
        index = files.read_index(folder, files.SAFETENSORS) or files.read_index(
            folder, files.PICKLE
        )
        cached = files.names_in(folder)
        whole = files.SAFETENSORS in cached
        found = files.weight_files(folder, cached if whole else cached | set(index.values()))
    else:
        found = files.weight_files(folder, names)
    if found is None:
        if names is not None and not location.folder:
            raise SpellscopeError(files.no_weights(location.source))
        return {}, "not inspected"
    # A link in the cache whose blob was deleted counts as not downloaded.
    if location.folder or all((folder / name).is_file() for name in found.names):
        return tensors.outline(tensors.read_weights(folder) or {}), "shapes"
    if names is not None and (headers := hub.read_headers(location, found.names)):
        shards = {
            file: {name: tensors.empty(*entry) for name, entry in header.items()}
            for file, header in headers.items()
        }
        return tensors.join(shards, found.places), "shapes"
    if found.places:
        return {name: torch.empty(1, 1, device="meta") for name in found.places}, "names"
    return {}, "not inspected"

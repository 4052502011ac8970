"""A PEFT adapter, merged into its base by peft."""

__lazy_modules__ = ["peft"]

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import peft
import torch
from torch import Tensor, nn

from spellscope.errors import SpellscopeError, Unsupported
from spellscope.models import files, tensors
from spellscope.models.devices import is_out_of_memory

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from transformers import PreTrainedModel

_NOT_WEIGHTS = ("ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA")  # they depend on the input
# These are initialized from the base's values, so they cannot be built on the meta device.
_NEED_BASE_VALUES = ("ADAMSS", "FROD", "SHIRA", "TINYLORA")
# These starts change the base by data or by chance, so loading cannot repeat them.
_UNREPEATABLE = ("corda", "loftq", "lora_ga", "pissa_niter")
_REMEDY = "Check that `source` is the model that it was trained on."


def merge_adapter(network: "PreTrainedModel", folder: Path) -> "PreTrainedModel":
    model = attach_adapter(network, folder)
    _add_missing_biases(model)
    try:
        return model.merge_and_unload()  # safe_merge would round twice in bfloat16
    except (RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise Unsupported(f"peft cannot merge the adapter in {folder}: {error}") from None


def check_adapter(network: "PreTrainedModel", directory: Path) -> None:
    """Raise if the adapter does not fit `network`, which is on the meta device."""
    if _read_config(directory).peft_type in _NEED_BASE_VALUES:
        _read_tensors(directory)  # loading checks the rest
    else:
        attach_adapter(network, directory)


def _add_missing_biases(model: "PeftModel") -> None:
    """Give a zero bias to each base layer that an adapter's bias is to be merged into."""
    layers: Iterator[Any] = model.modules()
    for layer in layers:
        adds_bias = any(getattr(layer, "lora_bias", {}).values()) or hasattr(layer, "beft_bias")
        if adds_bias and (base := layer.get_base_layer()).bias is None:
            base.bias = nn.Parameter(base.weight.new_zeros(base.out_features))


def attach_adapter(network: "PreTrainedModel", folder: Path) -> "PeftModel":
    """Refuse an adapter that does not fit exactly. `network` may be on the meta device."""
    config = _read_config(folder)
    held = stored = _read_tensors(folder)
    if network.device.type == "meta":
        held = tensors.outline(held)
        if isinstance(config, peft.LoraConfig):
            config.init_lora_weights = True  # other starts need the base's values
    _fit_vocabulary(network, held, folder)
    embeddings, head = network.get_input_embeddings(), network.get_output_embeddings()
    try:
        with warnings.catch_warnings(action="ignore"):
            model = peft.PeftModel(network, config)
            report: Any = peft.set_peft_model_state_dict(model, held)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).splitlines()[0].rstrip(".")
        if misshapen := re.findall(r"size mismatch for (\S+):", str(error)):
            cause = f"{files.some(misshapen)} are of another shape"
        elif isinstance(error, KeyError):
            cause = f"it lacks {cause}"
        raise SpellscopeError(f"The adapter in {folder} does not fit: {cause}. {_REMEDY}") from None
    missing = _own_and_unset(model, set(report.missing_keys))
    unused = _drop_duplicates(report.unexpected_keys, stored)
    for fault, names in (("lacks", missing), ("has no use for", unused)):
        if names:
            raise SpellscopeError(
                f"The adapter in {folder} does not fit: it {fault} {files.some(names)}. {_REMEDY}"
            )
    # Merging into one of two tied weights would change the other too.
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    if head.weight is embeddings.weight and ends != (embeddings, head):
        head.weight = nn.Parameter(head.weight.detach().clone())
        network.config.tie_word_embeddings = False
    return model


def _drop_duplicates(unused: list[str], stored: dict[str, Tensor]) -> list[str]:
    """Return `unused` without the embeddings that peft saved a second time, under another name."""
    loaded = [tensor for name, tensor in stored.items() if name not in unused]

    def is_duplicate(name: str) -> bool:
        may_repeat = name in stored and re.search(r"modules_to_save|trainable_tokens", name)
        return bool(may_repeat) and any(torch.equal(stored[name], tensor) for tensor in loaded)

    return [name for name in unused if not is_duplicate(name)]


def _own_and_unset(model: "PeftModel", missing: set[str]) -> list[str]:
    """The adapter's weights among `missing`, but for those tied to one that was loaded."""
    weights = model.state_dict(keep_vars=True)
    loaded = {id(weight) for name, weight in weights.items() if name not in missing}
    own = (name for name in missing if model.active_adapter in name.split("."))
    # AdaLoRA's `ranknum` comes from its config, and is never saved.
    return [name for name in own if id(weights[name]) not in loaded and ".ranknum." not in name]


def _read_config(folder: Path) -> "PeftConfig":
    if files.ADAPTER_CONFIG not in files.names_in(folder):
        raise SpellscopeError(f"{folder} is not a PEFT adapter: it has no {files.ADAPTER_CONFIG}.")
    settings = files.read_settings(folder / files.ADAPTER_CONFIG)
    try:
        with warnings.catch_warnings(action="ignore"):
            config = peft.PeftConfig.from_peft_type(**settings)
    except (KeyError, TypeError, ValueError) as error:
        raise SpellscopeError(
            f"peft cannot read {folder / files.ADAPTER_CONFIG} ({error!r}). Check that file, or "
            "install a newer peft."
        ) from None
    kind = settings.get("peft_type")
    if unknown := [key for key, value in settings.items() if value and not hasattr(config, key)]:
        raise SpellscopeError(
            f"The installed peft would ignore {files.some(unknown)} in "
            f"{folder / files.ADAPTER_CONFIG}. Install a newer peft, or delete keys that do not "
            "change what the adapter computes."
        )
    if kind is None or settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise Unsupported(f"The adapter in {folder} is not one for a causal language model.")
    if config.is_prompt_learning or kind in _NOT_WEIGHTS or settings.get("alora_invocation_tokens"):
        raise Unsupported(
            f"The adapter in {folder} ({kind}) cannot be merged into the weights, so it cannot be "
            "measured."
        )
    start = str(settings.get("init_lora_weights"))
    if start.startswith(_UNREPEATABLE) or settings.get("layer_replication"):
        raise Unsupported(
            f"Training the adapter in {folder} also changed its base model. Give the merged model "
            "that the training run saves as `source`."
        )
    config.inference_mode = True
    return config


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    found = [folder / name for name in files.ADAPTER_WEIGHTS if name in files.names_in(folder)]
    if not found:
        raise SpellscopeError(files.no_adapter(folder))
    held, *others = ({k: t[...] for k, t in tensors.read_file(path).items()} for path in found)
    for other in others:
        tensors.require_alike(held, other, found[1].name)
    return held


def _fit_vocabulary(network: "PreTrainedModel", held: dict[str, Tensor], folder: Path) -> None:
    """An adapter that was trained with added tokens brings whole embeddings of the new size."""
    names = {module: name for name, module in network.named_modules()}
    embeddings, head = network.get_input_embeddings(), network.get_output_embeddings()

    def rows(module: nn.Module) -> int | None:
        wrappers = ("", "base_layer.", "token_adapter.base_layer.")
        keys = (f"base_model.model.{names[module]}.{wrapper}weight" for wrapper in wrappers)
        return next((len(held[key]) for key in keys if key in held), None)

    if (size := rows(embeddings)) in (None, len(embeddings.weight)):
        return
    if rows(head) != size:
        raise SpellscopeError(
            f"The adapter in {folder} resizes the vocabulary, but holds no output head of that "
            "size. Give the merged model that the training run saves as `source`."
        )
    network.resize_token_embeddings(size, mean_resizing=False)

"""A network built by transformers from a config and tensors that must fit each other exactly."""

import copy
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import PreTrainedConfig

from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError, Unsupported
from spellscope.models.configuration import cannot_load
from spellscope.models.devices import OUT_OF_MEMORY_MESSAGE
from spellscope.models.files import some
from spellscope.models.tensors import Stored

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Constants that older code saved, and heads that predict tokens after the next (MTP).
_HARMLESS = re.compile(
    r"(^|\.)(attn|attention)\.(bias|causal_mask)$"
    r"|(^|\.)(masked_bias|inv_freq|cos_cached|sin_cached|position_ids|_extra_state)$"
    r"|(^|\.)mtp(_\w+)?\."
)
# What a vision-language checkpoint holds beside its text model.
_OTHER_SENSES = re.compile(r"(^|\.)(vision_\w+|visual|audio_\w+|multi_modal_projector|vqmodel)\.")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")

Misshapen = Collection[tuple[str, Sequence[int], Sequence[int]]]  # name, stored and wanted shape


class Misfit(SpellscopeError):
    """Tensors that cannot be joined into one of the model's."""


def empty_network(config: PreTrainedConfig, entry: ModelEntry) -> "PreTrainedModel":
    """The structure alone, on the meta device."""
    kind = config.model_type
    if config.is_encoder_decoder:
        raise Unsupported(f"{kind} is an encoder-decoder, not a causal language model.")
    if any(name.endswith("ForMaskedLM") for name in config.architectures or []):
        raise Unsupported(f"{entry.name} is a masked language model, not a causal one.")
    code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        factory = transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        factory = transformers.AutoModelForImageTextToText  # given no image, it runs its text model
    else:
        raise Unsupported(f"{kind} is not a causal language model.")
    try:
        with torch.device("meta"):
            return factory.from_config(
                copy.deepcopy(config),
                attn_implementation="eager",
                dtype=torch.float32,
                trust_remote_code=entry.trust_remote_code,
            )
    except Exception as error:  # unknown model code can fail in any way
        raise cannot_load("architecture", entry, error) from None


def build_network(
    config: PreTrainedConfig,
    tensors: Mapping[str, Stored],
    entry: ModelEntry,
    shapes: bool = True,
    **options: Any,
) -> "PreTrainedModel":
    """The network with these tensors. `options` go to `from_pretrained`.

    It is given the tensors and not their folder, from which it would pick files by its own rules.
    """
    empty = empty_network(config, entry)
    transformers.logging.disable_progress_bar()
    with _captured_log() as log:
        try:
            network, report = type(empty).from_pretrained(
                None,
                config=empty.config,
                state_dict=dict(tensors),
                attn_implementation="eager",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
        except RuntimeError as error:
            # Tensors that could not be joined, such as a layer's experts, are only in the log.
            text = "\n".join(record.getMessage() for record in log)
            if OUT_OF_MEMORY_MESSAGE.search(text):
                raise torch.OutOfMemoryError from error
            if not (targets := set(re.findall(r"destined for (\S+)\. ", text))):
                raise
            raise Misfit(
                f"The tensors of {entry.name} that make up {some(targets)} are incomplete or of "
                "the wrong shape. Use the config.json and the weights of one and the same save."
            ) from None
    unused = [name for name in report["unexpected_keys"] if not _is_harmless(name, config)]
    misshapen = report["mismatched_keys"] if shapes else []
    require_fit(entry.name, report["missing_keys"], unused, misshapen)
    return network


@contextmanager
def _captured_log() -> Iterator[list[logging.LogRecord]]:
    """Hold back the loading report, which calls harmless what is refused here and the reverse."""
    logger, handler = logging.getLogger("transformers.modeling_utils"), BufferingHandler(10**6)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level if logger.isEnabledFor(logging.WARNING) else logging.WARNING)
    logger.propagate = False
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def _is_harmless(name: str, config: PreTrainedConfig) -> bool:
    text = config.get_text_config()
    if text is not config and _OTHER_SENSES.search(name):
        return True
    if (layer := _LAYER.search(name)) and (extra := getattr(text, "num_nextn_predict_layers", 0)):
        return 0 <= int(layer[1]) - text.num_hidden_layers < extra or bool(_HARMLESS.search(name))
    return bool(_HARMLESS.search(name))


def require_fit(
    name: str, missing: Collection[str], unused: Collection[str], misshapen: Misshapen
) -> None:
    faults = []
    if missing:
        faults.append(f"{name} lacks weights, which would be random: {some(missing)}.")
    if unused:
        faults.append(f"{name} has weights that the model would not use: {some(unused)}.")
    if misshapen:
        sizes = (f"{key} ({list(has)}, not {list(wants)})" for key, has, wants in misshapen)
        faults.append(f"{name} has weights of another shape than its config gives: {some(sizes)}.")
    if faults:
        raise SpellscopeError(" ".join([*faults, _remedy(missing, unused, misshapen)]))


def _remedy(missing: Collection[str], unused: Collection[str], misshapen: Misshapen) -> str:
    if any("lora_" in name for name in unused):
        return (
            "These belong to an adapter that was never merged. Save the result of peft's "
            "`merge_and_unload()`."
        )
    if any(re.search(r"scale|qweight|qzeros|\.SCB$", name) for name in unused):
        return "They look quantized. Use the checkpoint that this one was made from."
    if any(name.startswith(("_orig_mod.", "module.")) for name in unused):
        return "It was saved inside a wrapper, such as torch.compile's. Save the model inside it."
    if missing and not unused and all("head" in name or "embed_out" in name for name in missing):
        return (
            "Save the model with its output head, or set `tie_word_embeddings` in config.json if "
            "the head was tied to the embeddings in training."
        )
    if misshapen and all(re.search("embed|wte|head", name) for name, _, _ in misshapen):
        return "If the vocabulary was resized, correct `vocab_size` in config.json."
    return "Use the config.json and the weights of one and the same save."

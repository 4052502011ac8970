"""A model's config, as it should be for measuring."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError, Unsupported
from spellscope.models import files

# Left by training or export. They change how a pass runs or what it returns, not what it computes.
_RUN_FLAGS = {
    "gradient_checkpointing": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
    "torchscript": False,
    "use_cache": True,
}


def cannot_load(what: str, entry: ModelEntry, error: Exception) -> SpellscopeError:
    if "trust_remote_code" in str(error):
        return Unsupported(
            f"{entry.name} needs its own code. If you trust it, set `trust_remote_code: true`."
        )
    cause = " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
    return SpellscopeError(f"Cannot load the {what} of {entry.name}: {cause}")


def load_config(folder: Path, entry: ModelEntry) -> PreTrainedConfig:
    settings = files.read_settings(folder / "config.json")
    kind = settings.get("model_type")
    if kind not in CONFIG_MAPPING and "auto_map" not in settings:
        raise Unsupported(
            f"The installed transformers does not know the `model_type` in the config.json of "
            f"{entry.name} ({kind!r}). Check that file, or install a newer transformers."
        )
    other = settings.get("transformers_weights")
    if other and not other.startswith(files.SAFETENSORS):
        raise Unsupported(
            f"The config.json of {entry.name} takes its weights from {other}. Name that file "
            f"{files.SAFETENSORS}, and delete the key `transformers_weights`."
        )
    try:
        config = _build(folder, settings, entry)
    except Exception as error:  # each config class validates in its own way
        raise cannot_load("config.json", entry, error) from None
    _mend(config)
    return config


def _build(folder: Path, settings: dict[str, Any], entry: ModelEntry) -> PreTrainedConfig:
    if "auto_map" in settings and (
        entry.trust_remote_code or settings.get("model_type") not in CONFIG_MAPPING
    ):
        return AutoConfig.from_pretrained(
            folder, trust_remote_code=entry.trust_remote_code, attn_implementation="eager"
        )
    # A flag can fail validation, which comes before any override.
    with TemporaryDirectory() as scratch:
        kept = {key: value for key, value in settings.items() if key not in _RUN_FLAGS}
        Path(scratch, "config.json").write_text(json.dumps(kept), encoding="utf-8")
        config = AutoConfig.from_pretrained(
            scratch, trust_remote_code=False, attn_implementation="eager"
        )
    config.name_or_path = folder
    return config


def _mend(config: PreTrainedConfig) -> None:
    for flag, value in _RUN_FLAGS.items():
        if hasattr(config, flag):
            setattr(config, flag, value)
    config._experts_implementation = None
    # A padding token that was added to the tokenizer alone. Nothing is padded with it here.
    pad, rows = getattr(config, "pad_token_id", None), getattr(config, "vocab_size", None)
    if isinstance(pad, int) and rows and not 0 <= pad < rows:
        config.pad_token_id = None
    # The first Gemma configs name the exact GELU, but the models were trained with the tanh one.
    if config.model_type == "gemma" and config.hidden_act == "gelu":
        config.hidden_act = "gelu_pytorch_tanh"
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            _mend(part)

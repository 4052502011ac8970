"""A tokenizer that does what its files say, on every version of transformers."""

from pathlib import Path

import transformers
from sentencepiece import SentencePieceProcessor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.models import files
from spellscope.models.configuration import cannot_load, load_config
from spellscope.text.tokenizer import prepared

_WHOLE, _PIECES, _CONFIG = "tokenizer.json", "tokenizer.model", "tokenizer_config.json"
_SETTINGS = {_CONFIG, "special_tokens_map.json", "added_tokens.json"}
_OLDER = {_PIECES, "vocab.json", "merges.txt"}  # read only where there is no tokenizer.json
_LIKE_LLAMA = {"LlamaTokenizer", "llama", "mistral", "mixtral", "phi3"}
_TEXT = "hello world"


def load_tokenizer(
    folder: Path, entry: ModelEntry, model_folder: Path | None = None
) -> PreTrainedTokenizerBase:
    """The tokenizer with its BOS decided. `model_folder` is needed where it is another folder."""
    model_folder = model_folder or folder
    config = load_config(model_folder, entry) if (model_folder / "config.json").exists() else None
    names = files.names_in(folder)
    names &= _SETTINGS | ({_WHOLE} if _WHOLE in names else _OLDER)
    tokenizer = _read(folder, names, entry, config if model_folder == folder else None)
    kinds = {type(tokenizer).__name__, config.model_type if config else None}
    # Llama 3's tokenizer.model is of another format, and has no <s>.
    llama_pieces = _PIECES in names and bool(kinds & _LIKE_LLAMA) and tokenizer.bos_token == "<s>"

    # transformers 5 ignores `add_bos_token` beside a tokenizer.json, and no longer takes it as
    # true for Llama's tokenizer.model.
    settings = files.read_settings(folder / _CONFIG) if _CONFIG in names else {}
    declared = settings.get("add_bos_token", llama_pieces) and tokenizer.bos_token
    return prepared(tokenizer, entry.bos, config, bool(declared))


def _read(
    folder: Path, names: set[str], entry: ModelEntry, config: PreTrainedConfig | None
) -> PreTrainedTokenizerBase:
    paths = [folder / name for name in sorted(names)]
    if pointers := list(filter(files.is_pointer, paths)):
        raise files.damaged(pointers[0])
    absent = SpellscopeError(f"{entry.name} has no tokenizer files: set `tokenizer`.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=entry.trust_remote_code
        )
        # Without files, a class makes up a vocabulary of its special tokens.
        made_up = len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1
        if not made_up:
            tokenizer.encode(_TEXT)
    except Exception as error:  # tokenizers raises plain Exception, and names no file
        for path in paths:
            if path.suffix == ".json":
                files.read_settings(path)
            elif path.name == _PIECES:
                _pieces(path)
        if names <= _SETTINGS and "trust_remote_code" not in str(error):
            raise absent from None
        raise cannot_load("tokenizer", entry, error) from None
    if made_up:
        raise absent
    return tokenizer


def _pieces(path: Path) -> SentencePieceProcessor:
    try:
        return SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise files.damaged(path) from None

"""A tokenizer made fit for prompts: no state from its earlier use, and the right first token."""

import copy
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Literal, NamedTuple

from spellscope.errors import SpellscopeError, Unsupported

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

BosSetting = Literal["auto"] | bool
Origin = Literal["tokenizer", "restored", "setting"]

_ORIGIN = "spellscope_bos_origin"  # an attribute that marks a prepared tokenizer


class Bos(NamedTuple):
    """What a prompt starts with, and who decided it."""

    token: str | None
    origin: Origin

    def __str__(self) -> str:
        why = {
            "tokenizer": "as the tokenizer has it",
            "restored": "restored, since the tokenizer left it out",
            "setting": "set by `bos`",
        }
        return f"{self.token or 'none'} ({why[self.origin]})"


def prepared(
    tokenizer: "PreTrainedTokenizerBase",
    bos: BosSetting = "auto",
    config: "PreTrainedConfig | None" = None,
    declared: bool = False,
) -> "PreTrainedTokenizerBase":
    """A tokenizer for the model with `config`: a copy, unless it is prepared for that already.

    `declared` says that its files ask for a BOS, whether or not it adds one.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Unsupported(
            f"{type(tokenizer).__name__} gives no character offsets. Use a tokenizer that has a "
            "tokenizer.json."
        )
    own = _leading(tokenizer)
    wanted = [token for token, _ in groupby(own)]
    origin: Origin = getattr(tokenizer, _ORIGIN, "tokenizer")
    if bos is False:
        wanted, origin = [], "setting"
    elif bos is True and not own:
        wanted, origin = [_bos_id(tokenizer, config)], "setting"
    elif not own and origin != "setting" and (declared or _trained_with_bos(tokenizer, config)):
        wanted, origin = [_bos_id(tokenizer, config)], "restored"
    if wanted == own and origin == getattr(tokenizer, _ORIGIN, None):
        return tokenizer

    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if getattr(backend.model, "dropout", None):  # it splits words at random, for training
        backend.model.dropout = None
    if wanted != own:
        _start_with(backend, wanted)
    setattr(tokenizer, _ORIGIN, origin)
    return tokenizer


def bos_of(tokenizer: "PreTrainedTokenizerBase") -> Bos:
    text = "".join(tokenizer.convert_ids_to_tokens(_leading(tokenizer)))
    return Bos(text or None, getattr(tokenizer, _ORIGIN, "tokenizer"))


def plain_backend(tokenizer: "PreTrainedTokenizerBase") -> "Tokenizer":
    """The backend without the padding and truncation that it keeps from its last call."""
    backend = tokenizer.backend_tokenizer
    if backend.padding or backend.truncation:
        backend = copy.deepcopy(backend)
        backend.no_padding()
        backend.no_truncation()
    return backend


def _leading(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The tokens that are put in front of a text."""
    encoded = plain_backend(tokenizer).encode("a")
    return encoded.ids[: len(list(takewhile(bool, encoded.special_tokens_mask)))]


def _trained_with_bos(
    tokenizer: "PreTrainedTokenizerBase", config: "PreTrainedConfig | None"
) -> bool:
    """Gemma and Llama 3. A config's `bos_token_id` is no evidence: GPT-2 and Qwen have one."""
    if config is None:
        return type(tokenizer).__name__.startswith("Gemma")
    kind = config.get_text_config().model_type
    return "gemma" in kind or (kind == "llama" and tokenizer.bos_token == "<|begin_of_text|>")


def _bos_id(tokenizer: "PreTrainedTokenizerBase", config: "PreTrainedConfig | None") -> int:
    token = tokenizer.bos_token_id
    if token is None and config is not None:
        token = getattr(config.get_text_config(), "bos_token_id", None)
    if token is None or not 0 <= token < len(tokenizer):
        raise SpellscopeError(
            "The prompt needs a BOS token, but neither the tokenizer nor the model's config names "
            "one. Set `tokenizer` to the original model's, or `bos: false` to go without."
        )
    return token


def _start_with(backend: "Tokenizer", tokens: list[int]) -> None:
    from tokenizers.processors import TemplateProcessing

    names = [f"first{index}" for index in range(len(tokens))]
    special = [
        {"id": name, "ids": [token], "tokens": [backend.id_to_token(token)]}
        for name, token in zip(names, tokens, strict=True)
    ]
    backend.post_processor = TemplateProcessing(single=[*names, "$A"], special_tokens=special)

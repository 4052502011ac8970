"""The tokens of a vocabulary that are words of an alphabet."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from spellscope.config import MAX_WORD_LENGTH, Alphabet
from spellscope.text.tokenizer import plain_backend

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def decode_in_place(
    tokenizer: "PreTrainedTokenizerBase", fragments: Sequence[Sequence[int]]
) -> list[str]:
    """Each fragment's text as it reads mid-sentence: decoded alone, it may lose its space."""
    backend = plain_backend(tokenizer)
    anchor = backend.encode("a", add_special_tokens=False).ids
    start = len(backend.decode(anchor, skip_special_tokens=False))
    texts = backend.decode_batch([[*anchor, *ids] for ids in fragments], skip_special_tokens=False)
    return [text[start:] for text in texts]


def word_tokens(tokenizer: "PreTrainedTokenizerBase", alphabet: Alphabet) -> dict[str, int]:
    """The id of every token that is a word head followed by letters only."""
    pattern = re.compile(f"{alphabet.head}([{re.escape(alphabet.letters)}]{{1,{MAX_WORD_LENGTH}}})")
    ids = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
    words: dict[str, int] = {}
    for token_id, text in zip(ids, decode_in_place(tokenizer, [[i] for i in ids]), strict=True):
        if match := pattern.fullmatch(text):
            words.setdefault(match[1], token_id)
    return words

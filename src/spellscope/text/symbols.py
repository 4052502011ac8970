"""Letters and answers that a tokenizer's normalizer rewrites, as NFKC does with ㅎ."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from spellscope.errors import SpellscopeError
from spellscope.text.tokenizer import plain_backend
from spellscope.text.vocabulary import decode_in_place

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class SymbolRestorer:
    """Maps decoded text back to the user's symbols: a task's letters, or its answers."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", symbols: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._decoded: dict[str, str] = {}  # by symbol
        self._originals: dict[str, list[str]] = {}  # by decoded text
        self._rewritten: dict[str, str] = {}  # the one symbol that decodes to another text
        self.round_trip(list(symbols))

    def round_trip(self, symbols: Sequence[str]) -> list[str]:
        """Return each symbol as it reads after encoding and decoding."""
        backend = plain_backend(self._tokenizer)
        if backend.normalizer is None:
            return list(symbols)
        new_symbols = [symbol for symbol in dict.fromkeys(symbols) if symbol not in self._decoded]
        encodings = backend.encode_batch(new_symbols, add_special_tokens=False)
        token_ids = [encoding.ids for encoding in encodings]
        texts = decode_in_place(self._tokenizer, token_ids)
        for symbol, ids, text in zip(new_symbols, token_ids, texts, strict=True):
            # A symbol that has no token is rejected where it is aligned.
            text = symbol if self._tokenizer.unk_token_id in ids else text.strip()
            self._decoded[symbol] = text
            self._originals.setdefault(text, []).append(symbol)
            if text and self._originals[text] == [symbol] and text != symbol:
                self._rewritten[text] = symbol
            else:
                self._rewritten.pop(text, None)
        return [self._decoded[symbol] for symbol in symbols]

    def require_distinct(self, symbols: Iterable[str]) -> None:
        """Raise if the tokenizer rewrites one of `symbols` to the same text as another symbol."""
        symbols = sorted(symbols)
        for symbol, text in zip(symbols, self.round_trip(symbols), strict=True):
            if text != symbol and (others := set(self._originals[text]) - {symbol}):
                raise SpellscopeError(
                    f"The tokenizer cannot tell {symbol!r} from {min(others)!r}: both decode to "
                    f"{text!r}. Leave out the words or answers that have {symbol!r}."
                )

    def restore(self, text: str) -> str:
        if not self._rewritten:
            return text
        pattern = "|".join(map(re.escape, sorted(self._rewritten, key=len, reverse=True)))
        return re.sub(pattern, lambda match: self._rewritten[match[0]], text)

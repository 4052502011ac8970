"""A word's tokens where the template puts it, and the tokens that all words share before it."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple
from unicodedata import normalize

from spellscope.errors import SpellscopeError
from spellscope.text.chat import Frame
from spellscope.text.prompt import Format, Question
from spellscope.text.tokenizer import plain_backend
from spellscope.text.vocabulary import word_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Stands in for the word while the text around it is tokenized: a fragment encoded alone can gain
# a stray space token.
STAND_IN = "a"
_CONTEXT_TOKENS = 4  # of the shared text: enough for the tokenizer to be in step again


class Placed(NamedTuple):
    before: tuple[int, ...]  # between the shared tokens and the word
    tokens: tuple[int, ...]
    holders: tuple[int, ...]  # for each letter, the index of the token that it starts in


class Placement:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", form: Format, frame: Frame, sample: Question
    ) -> None:
        self._tokenizer, self._form, self._frame = tokenizer, form, frame
        template, backend = form.template, plain_backend(tokenizer)
        # In the paper's wording a word of the vocabulary arrives as its own token, even where the
        # tokenizer would prefer several pieces.
        self._forced = (
            not form.task.chat and bool(form.shown) and template.before == ("",)
        ) and template.cue[0].startswith(" ")
        fixed = frame.head + template.before[0]
        if len(template.before) > 1 and " " in fixed:  # what is asked may merge with what precedes
            shared = fixed[: fixed.rindex(" ")]
        else:
            shared = fixed.removesuffix(" ")
        text = shared if self._forced else frame.head + sample.before + STAND_IN + sample.cue
        encoded = backend.encode(text, add_special_tokens=not form.task.chat)
        # Keep what the tokenizer puts in front, such as a BOS, and nothing that it appends.
        last = max(i for i, added in enumerate(encoded.special_tokens_mask) if not added)
        ends = [end for _, end in encoded.offsets[: last + 1]]
        count = len(list(takewhile(lambda end: end <= len(shared), ends)))
        self.prefix: tuple[int, ...] = tuple(encoded.ids[:count])
        self._shared = len(shared)
        self._context = (
            encoded.offsets[count - _CONTEXT_TOKENS][0] if count > _CONTEXT_TOKENS else 0
        )

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Every token that is a word of the alphabet, wherever the template puts it."""
        return word_tokens(self._tokenizer, self._form.alphabet)

    def place(self, words: Iterable[str], question: Question) -> dict[str, Placed]:
        """Leaves out the words that share a token with the text beside them."""
        found: dict[str, Placed] = {}
        natural = []
        for word in words:
            if self._forced and word in self.vocabulary:
                found[word] = Placed((), (self.vocabulary[word],), (0,) * len(word))
            else:
                natural.append(word)
        return found | self._natural(natural, question)

    def before(self, question: Question) -> tuple[int, ...]:
        """The tokens of a line in front of its word."""
        if self._forced:
            return ()
        if placed := self._natural([STAND_IN], question):
            return placed[STAND_IN].before
        raise SpellscopeError(
            f"Task {self._form.task.name!r} cannot be aligned: the tokenizer merges the word with "
            "the text beside it. Put a space or another mark there."
        )

    def _natural(self, words: Sequence[str], question: Question) -> dict[str, Placed]:
        left = (self._frame.head + question.before)[self._context :]
        shared, first = self._shared - self._context, len(left.removesuffix(" "))
        texts = [left + word + question.cue for word in words]
        encodings = plain_backend(self._tokenizer).encode_batch(texts, add_special_tokens=False)
        found = {}
        for word, encoded in zip(words, encodings, strict=True):
            last = len(left) + len(word)
            tokens = list(zip(encoded.ids, encoded.offsets, strict=True))
            if any(a < edge < b for _, (a, b) in tokens for edge in (shared, first, last)):
                continue
            before = tuple(token for token, (_, end) in tokens if shared < end <= first)
            own = [(token, start, end) for token, (start, end) in tokens if first < end <= last]
            ids = tuple(token for token, _, _ in own)
            if not own or self._tokenizer.unk_token_id in ids:
                continue
            # The offsets of a character that the tokenizer composes cover only its first part.
            tail = (left + word)[own[-1][2] - 1 :]
            if len(tail) == 1 or len(normalize("NFKC", tail)) == 1:
                starts, ends = [start for _, start, _ in own], [end for _, _, end in own]
                holders = tuple(
                    max(min(bisect_right(ends, letter), bisect_right(starts, letter) - 1), 0)
                    for letter in range(len(left), last)
                )
                found[word] = Placed(before, ids, holders)
        return found

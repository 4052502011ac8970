"""Prompts as tokens: where the word is, which token is asked for each letter, and which answer."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from spellscope.errors import SpellscopeError
from spellscope.text.chat import Frame, chat_frame
from spellscope.text.items import Words, as_tokens, word_of
from spellscope.text.placement import STAND_IN, Placed, Placement
from spellscope.text.prompt import Format, Question
from spellscope.text.sequences import count_common_prefix
from spellscope.text.symbols import SymbolRestorer
from spellscope.text.tokenizer import Bos, bos_of, plain_backend, prepared
from spellscope.text.vocabulary import decode_in_place

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Each new wording, and each previous letter, tokenizes up to this many answers or letters.
_MAX_SAMPLED_ANSWERS, _MAX_SAMPLED_LETTERS = 32, 256


class Slot(NamedTuple):
    """One character of a line. Its target is `tokens[query + 1 : end]`."""

    query: int
    end: int


@dataclass(frozen=True)
class Line:
    """What follows the shared tokens: the word in its example, the answer, the terminator."""

    word: str  # the item
    question: Question
    tokens: tuple[int, ...]
    span: range  # the word's tokens
    slots: dict[int, Slot]  # by character position
    # The tokens whose attention to the word counts: its last, the cue's last, and each letter's.
    readers: tuple[int, ...]

    @property
    def start(self) -> int:
        """The last token of the prompt."""
        return self.slots[self.question.first].query

    @property
    def end(self) -> int:
        """Where the tokens of the last letter end."""
        return max(slot.end for slot in self.slots.values())

    def target(self, position: int) -> tuple[int, ...]:
        query, end = self.slots[position]
        return self.tokens[query + 1 : end]


class _Tail(NamedTuple):
    tokens: list[int]  # index 0 is kept for the word's last token
    ends: list[int]  # where the tokens of each letter end
    readers: list[int]


class Prompt:
    """A task's format under one tokenizer."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", form: Format) -> None:
        self.tokenizer, self.form = prepared(tokenizer), form
        self.stops = set(self.tokenizer.all_special_ids)  # tokens that end an answer
        self._closing: tuple[int, ...] = ()
        if form.task.chat:
            self._frame = chat_frame(self.tokenizer, form)
            backend = plain_backend(self.tokenizer)
            added = backend.get_added_tokens_decoder()
            closing = backend.encode(self._frame.closing, add_special_tokens=False).ids
            ends = [token for token in closing if token in added][:1]
            self.stops.update(ends)
            self._closing = () if form.terminator else tuple(ends or closing[:1])
        else:
            self._frame = Frame(form.demonstrations() + form.alphabet.head * bool(form.shown))
        before, cue, _ = form.template
        sample = self._framed(Question(STAND_IN.join(cue), "", 1, STAND_IN.join(before)))
        self.placement = Placement(self.tokenizer, form, self._frame, sample)
        self.prefix = self.placement.prefix
        self.bos = Bos(None, "chat") if form.task.chat else bos_of(self.tokenizer)
        self._leads: dict[tuple[str, str], list[int]] = {}
        self._cue_lengths: dict[str, int] = {}
        self._sample = sample
        self._symbols = SymbolRestorer(self.tokenizer, form.alternatives)
        self.placement.before(sample)  # refuses a template that no word could be aligned in

    def _framed(self, question: Question) -> Question:
        return question._replace(cue=question.cue + self._frame.turn)

    def place(self, words: Iterable[str]) -> dict[str, Placed]:
        """Each word's tokens where the template puts it, unless it merges with its neighbours."""
        return self.placement.place(words, self._sample)

    def lines(self, words: Words, positions: Collection[int] | None = None) -> list[Line]:
        """The lines of `words`, or those that ask for one of `positions`."""
        asked = [
            (item, self._framed(question))
            for item in words
            for question in self.form.questions(item)
            if positions is None
            or any(0 <= n - question.first < len(question.letters) for n in positions)
        ]
        self._symbols.require_distinct({s for _, question in asked for s in question.letters})
        tails, lines = self._tokenize([question for _, question in asked]), []
        befores = {q.before: q for _, q in asked}
        before = {text: self.placement.before(question) for text, question in befores.items()}
        for (item, question), tail in zip(asked, tails, strict=True):
            front = before[question.before] + as_tokens(words[item])
            span, shift = range(len(before[question.before]), len(front)), len(front) - 1
            slots = {
                question.first + index: Slot(query + shift, end + shift)
                for index, (query, end) in enumerate(self._slots(item, question, tail))
            }
            if self.tokenizer.unk_token_id in tail.tokens[1:]:
                raise SpellscopeError(f"The tokenizer has no token for a letter of {item!r}.")
            tokens = (*front, *tail.tokens[1:], *self._closing)
            if self.form.needs_end_mark(question.letters[0]):
                tail_tokens, target_end = self._tokenize_with_end_mark(question)
                tokens = (*front, *tail_tokens[1:])
                slots = {1: Slot(slots[1].query, target_end + shift)}
            readers = tuple(index + shift for index in tail.readers)
            lines.append(Line(item, question, tokens, span, slots, readers))
        return lines

    def _tokenize_with_end_mark(self, question: Question) -> tuple[list[int], int]:
        """Return a tail's tokens, and how many it takes to show that the answer has ended.

        The mark is tokenized with what follows it in a demonstration, since it can merge with that.
        """
        text = STAND_IN + question.cue + self.form.answer(question.letters)
        following = self.form.continuation + (self._frame.closing or STAND_IN)
        encoded = plain_backend(self.tokenizer).encode(text + following, add_special_tokens=False)
        starts = [start for start, _ in encoded.offsets]
        mark = len(text) + len(following) - len(following.lstrip(" "))
        last = max(mark, len(text) + len(self.form.terminator) - 1)
        word = bisect_left(starts, len(STAND_IN)) - 1
        return encoded.ids[word : bisect_right(starts, last)], bisect_right(starts, mark) - word

    def longest_line(self, words: Words) -> Line:
        """For the self-check: that of one of `words`, or of a longer word in the vocabulary."""
        if self.form.spells and (vocabulary := self.placement.vocabulary):
            longest = max(vocabulary, key=len)
            words = {longest: vocabulary[longest], **words}
        item = max(words, key=len)
        return self.lines({item: words[item]})[-1]

    def example(self, line: Line) -> dict[str, list]:
        """The whole prompt and answer: each token's text, and which are the word and queries."""
        start, tokens = len(self.prefix), self.prefix + line.tokens
        return {
            "tokens": decode_in_place(self.tokenizer, [[token] for token in tokens]),
            "word": [start + index for index in line.span],
            "queries": [start + slot.query for slot in line.slots.values()],
        }

    def answers(self, lines: Sequence[Line], written: Sequence[Sequence[int]]) -> list[str]:
        """The text from the answer on, in each line's `written` tokens."""
        after = [tokens[line.span.stop :] for line, tokens in zip(lines, written, strict=True)]
        texts = decode_in_place(self.tokenizer, after)
        answers = (text[self._cue_length(line) :] for line, text in zip(lines, texts, strict=True))
        return list(map(self._symbols.restore, answers))

    def _cue_length(self, line: Line) -> int:
        """As it decodes, which may add spaces. A token can hold both its end and a separator."""
        cue, form = line.question.cue, self.form
        if cue not in self._cue_lengths:
            (text,) = decode_in_place(self.tokenizer, [line.tokens[line.span.stop :]])
            gold = form.answer(self._symbols.round_trip(line.question.letters)).lstrip(" ")
            (closing,) = decode_in_place(self.tokenizer, [self._closing])
            if (at := text.removesuffix(closing).rfind(gold + form.terminator)) < 0:
                raise SpellscopeError(f"The tokenizer does not give {gold!r} back as it was.")
            self._cue_lengths[cue] = len(text[:at].rstrip(" "))
        return self._cue_lengths[cue]

    def _slots(self, item: str, question: Question, tail: _Tail) -> Iterable[Slot]:
        begin = 1
        for index, end in enumerate(tail.ends):
            if end <= begin:
                held = self.tokenizer.decode(tail.tokens[end - 1])
                raise SpellscopeError(
                    f"Task {self.form.task.name!r} cannot be measured: the token {held!r} "
                    f"holds two characters of {word_of(item)!r}. Choose another separator."
                )
            lead = self._lead(question.cue, question.letters[index - 1] if index else "")
            yield Slot(begin + count_common_prefix(lead, tail.tokens[begin : end - 1]) - 1, end)
            begin = end

    def _lead(self, cue: str, previous: str) -> list[int]:
        """The tokens after the `previous` letter that are the same whichever letter is next."""
        if (cue, previous) not in self._leads:
            spans = self._tokenize_choices(cue, previous, self._lead_choices)
            self._leads[cue, previous] = spans[0][: count_common_prefix(*spans)]
        return self._leads[cue, previous]

    @cached_property
    def _lead_choices(self) -> list[str]:
        """The alternatives, or an even sample and the two whose tokens differ soonest."""
        choices = list(self.form.alternatives)
        limit = _MAX_SAMPLED_LETTERS if self.form.spells else _MAX_SAMPLED_ANSWERS
        if len(choices) <= limit:
            return choices
        spans = self._tokenize_choices(self._sample.cue, "", choices)
        ranked = sorted(zip(spans, choices, strict=True))
        return [ranked[0][1], ranked[-1][1], *choices[:: -(-len(choices) // _MAX_SAMPLED_ANSWERS)]]

    def _tokenize_choices(self, cue: str, previous: str, choices: list[str]) -> list[list[int]]:
        """Return the tokens of each of `choices`, after `cue` and any `previous` letter."""
        tails = self._tokenize([Question(cue, [*previous, choice], 1) for choice in choices])
        return [tail.tokens[[1, *tail.ends][-2] : tail.ends[-1]] for tail in tails]

    def _tokenize(self, questions: Sequence[Question]) -> list[_Tail]:
        form, gap = self.form, len(self.form.task.separator)
        texts = [STAND_IN + q.cue + form.answer(q.letters) + form.terminator for q in questions]
        encodings = plain_backend(self.tokenizer).encode_batch(texts, add_special_tokens=False)
        opening = form.answer("\0").index("\0")
        tails = []
        for question, encoded in zip(questions, encodings, strict=True):
            word = bisect_left([start for start, _ in encoded.offsets], len(STAND_IN)) - 1
            offsets = encoded.offsets[word:]
            if offsets[0][1] > len(STAND_IN):
                raise SpellscopeError(
                    f"Task {form.task.name!r} cannot be aligned: the tokenizer merges a word with "
                    "the text after it. Put a space or another mark there."
                )
            holders = defaultdict(list)
            for index, (start, end) in enumerate(offsets):
                for character in range(start, end):
                    holders[character].append(index)
            # The last character of the cue, and of each letter or answer.
            marks, at = [len(STAND_IN + question.cue.rstrip(" ")) - 1], len(STAND_IN + question.cue)
            for number, letter in enumerate(question.letters):
                at += (gap if number else opening) + len(letter)
                marks.append(at - 1)
            if not all(holders[mark] for mark in marks):
                raise SpellscopeError(f"The tokenizer drops a character of {question.letters!r}.")
            ends = [holders[mark][-1] + 1 for mark in marks[1:]]
            readers = sorted({0}.union(*(holders[mark] for mark in marks)))
            tails.append(_Tail(encoded.ids[word:], ends, readers))
        return tails

"""The text of a task: its demonstrations, its questions and how an answer is read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from spellscope.config import Alphabet, Task, normalize
from spellscope.errors import SpellscopeError
from spellscope.store import fingerprint
from spellscope.template import KINDS_OF_QUESTION, Template
from spellscope.text import questions
from spellscope.text.items import Asked, word_of
from spellscope.text.question_file import read_questions

# Which character each demonstration of an N-th character task asks for, in turn.
_ASKED = (2, 4, 1, 5, 3)
_SHOTS_FROM_FILE = 4


class Question(NamedTuple):
    cue: str  # between the word and the answer
    letters: Sequence[str]  # the answer's letters in the order they are written, or one answer
    first: int  # the position of the first of them
    before: str = ""  # the example's text in front of the word


@dataclass(frozen=True)
class Format:
    """`hello : h e l l o, world : w o r l d, ... libert :` and its variations.

    Its methods take an item: a word, or for a task of questions an `Asked` as a string.
    """

    task: Task
    alphabet: Alphabet

    @property
    def spells(self) -> bool:
        """If not, it asks a question, whose answer stands at position 1."""
        return self.task.form not in KINDS_OF_QUESTION

    @cached_property
    def template(self) -> Template:
        before, cue, after = self.task.wording()
        if self.task.chat:  # most chat templates trim a turn
            before, cue = (before[0].lstrip(), *before[1:]), (*cue[:-1], cue[-1].rstrip())
        return Template(before, cue, after)

    @cached_property
    def file(self) -> Mapping[str, list[Asked]]:
        """The user's own questions, by word."""
        path = Path(self.task.questions_file or "").expanduser()
        found = read_questions(path, self.alphabet, self.template.asks)
        every = [asked for own in found.values() for asked in own]
        if not self.template.asks and len({asked.question for asked in every}) > 1:
            raise SpellscopeError(f"Task {self.task.name!r}: its template needs {{question}}.")
        if cut := [asked.answer for asked in every if self.end.search(asked.answer)]:
            raise SpellscopeError(
                f"Task {self.task.name!r}: the answer {cut[0]!r} holds what ends an answer. Put "
                "another mark after {answer} in the template."
            )
        return found

    def gold(self, item: str) -> Sequence[str]:
        """What is wanted at each position."""
        if not self.spells:
            return (Asked.of(item).answer,)
        return item[::-1] if self.task.kind == "reverse" else item

    def has(self, item: str, position: int) -> bool:
        return position <= (len(item) if self.spells else 1)

    def given(self, item: str, position: int) -> Sequence[str]:
        """What the model has seen besides the word when it is asked for `position`."""
        if not self.spells:
            return (Asked.of(item).question,)
        return "" if self.task.kind == "nth" else self.gold(item)[: position - 1]

    @cached_property
    def alternatives(self) -> Sequence[str]:
        """What might stand at a position, to tell which tokens no choice changes."""
        if self.task.form == "file":
            return sorted({asked.answer for own in self.file.values() for asked in own})
        numbers = [str(number) for number in range(1, 13)]
        own = {"contains": ["yes", "no"], "count": numbers, "length": numbers}
        return own.get(self.task.form, self.alphabet.letters)

    def needs_end_mark(self, answer: str) -> bool:
        """Return whether `answer` can be the start of another answer, as 1 is of 10."""
        if self.spells:
            return False
        is_prefix = any(other != answer and other.startswith(answer) for other in self.alternatives)
        return is_prefix or answer[-1].isdigit()

    @cached_property
    def _is_case_sensitive(self) -> bool:
        """Whether two of a task's answers differ only in case."""
        return len({answer.casefold() for answer in self.alternatives}) < len(self.alternatives)

    def questions(self, item: str) -> list[Question]:
        def filled(asked: str, letters: Sequence[str], first: int = 1) -> Question:
            before, cue, _ = self.template
            return Question(asked.join(cue), letters, first, asked.join(before))

        if self.task.kind == "nth":
            return [filled(str(n), letter, n) for n, letter in enumerate(item, 1)]
        return [filled("" if self.spells else Asked.of(item).question, self.gold(item))]

    def answer(self, letters: Sequence[str]) -> str:
        separator = self.task.separator if self.spells else " "
        text = "".join(separator + letter for letter in letters) + separator.rstrip()
        return text.lstrip(" ") if self.task.chat else text

    @cached_property
    def shown(self) -> list[str]:
        """The items of the demonstrations."""
        task = self.task
        if self.spells:
            return task.shown(self.alphabet)
        if task.form != "file":
            words, letters = task.shown(self.alphabet), self.alphabet.letters
            choices = [questions.options(task.form, word, letters, 0) for word in words]
        elif task.demonstrations is not None:
            if absent := set(map(self.alphabet.normalize, task.demonstrations)) - set(self.file):
                raise SpellscopeError(f"questions_file has no question about {min(absent)!r}.")
            choices = [self.file[word] for word in task.shown(self.alphabet)]
        else:
            count = _SHOTS_FROM_FILE if task.shots is None else task.shots
            words = list(self.file)
            if task.demonstration_seed:
                words.sort(key=lambda word: fingerprint([task.demonstration_seed, word]))
            return list(map(str, questions.balanced([self.file[w] for w in words])[:count]))
        return list(map(str, questions.varied(choices)))

    def turns(self) -> list[tuple[str, str]]:
        """Each demonstration: its text up to the answer, and from the answer on."""
        shots = []
        for index, item in enumerate(self.shown):
            own = self.questions(item)
            cue, letters, _, before = own[(_ASKED[index % len(_ASKED)] - 1) % len(own)]
            shots.append((before + word_of(item) + cue, self.answer(letters) + self.template.after))
        return shots

    def demonstrations(self) -> str:
        return self.alphabet.head.join(asked + answer for asked, answer in self.turns())

    @cached_property
    def continuation(self) -> str:
        """The fixed text that follows an answer in a demonstration."""
        before, _, after = self.template
        return after if self.task.chat else after + self.alphabet.head + before[0]

    @cached_property
    def terminator(self) -> str:
        """What follows a right answer, as far as the mark that ends it."""
        before, _, after = self.template
        following = after if after.strip(" ") or self.task.chat else self.alphabet.head + before[0]
        first_mark = re.match(r"\s*\S+|.*?\n", following)
        return first_mark[0] if first_mark else ""

    @cached_property
    def end(self) -> re.Pattern[str]:
        """What ends an answer."""
        marks = [self.terminator.strip(), "" if "\n" in self.task.separator else "\n"]
        return re.compile("|".join(re.escape(mark) for mark in marks if mark) or "(?!)")

    def read(self, text: str) -> str:
        """The answer in a model's text."""
        answer = self.end.split(text, maxsplit=1)[0].strip()
        return self.alphabet.normalize(answer) if self.spells else normalize(answer)

    def pieces(self, output: str) -> list[str]:
        """What an answer gives for each position."""
        if not self.spells:
            return [output]
        separator = self.task.separator.strip() or self.task.separator
        if not separator:
            return list(output)
        return [piece.strip() for piece in output.removeprefix(separator).split(separator)]

    def judge(self, output: str, letters: Sequence[str]) -> tuple[bool, list[bool]]:
        """Whether it is right as a whole, and at each position.

        A question's answer may be in another case, unless case tells two answers apart.
        """
        if not self.spells:
            right = output.casefold() == letters[0].casefold()
            right &= output == letters[0] or not self._is_case_sensitive
            return right, [right]
        pieces = self.pieces(output)
        each = [pieces[n : n + 1] == [letter] for n, letter in enumerate(letters)]
        return output == self.answer(letters).strip(), each

"""What is asked, and about which words."""

import re
import unicodedata
from functools import cached_property
from random import Random
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from spellscope.alphabets import ALPHABETS
from spellscope.config.fields import (
    MAX_LETTERS,
    MAX_SHOTS,
    MAX_TEMPLATE,
    Count,
    Label,
    Length,
    Name,
    Natural,
    PathText,
    Section,
    Stages,
    Text,
    Word,
    distinct,
    normalize,
)
from spellscope.letters import lower_letters, upper_letters
from spellscope.steps import STAGES
from spellscope.template import DEFAULTS, Template


class Alphabet(Section):
    letters: Annotated[str, Field(min_length=2, max_length=MAX_LETTERS)]
    demonstrations: list[Word]
    word_head: bool = True
    spare: list[Word] = []  # demonstrations for repeats

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in ALPHABETS:
            raise ValueError(f"should be one of {', '.join(ALPHABETS)}, or a mapping")
        return ALPHABETS[value] if isinstance(value, str) else value

    @field_validator("letters")
    @classmethod
    def _plain(cls, letters: str) -> str:
        if re.search(r"[\s,;:]", letters):
            raise ValueError("write the letters in one run, without spaces, ',', ';' or ':'")
        # Decomposed accents repeat a code point. Without repeats, NFC could only merge letters.
        if len(set(letters)) < len(letters):
            letters = normalize(letters)
        distinct("the letter", letters)
        return letters

    @cached_property
    def _letter_set(self) -> frozenset[str]:
        return frozenset(self.letters)

    @cached_property
    def _letters_by_nfc(self) -> dict[str, str]:
        """The letters that NFC rewrites, such as क़, by what it rewrites them to."""
        forms = {normalize(letter): letter for letter in self.letters}
        return {form: letter for form, letter in forms.items() if form not in self._letter_set}

    def normalize(self, text: str) -> str:
        """Return the form of `text` that uses these letters, such as the jamo of a syllable.

        Canonically equivalent texts give the same result. What has no such form is in NFC.
        """
        text = normalize(text)
        for form, letter in self._letters_by_nfc.items():
            text = text.replace(form, letter)
        return text if text.isascii() else "".join(map(self._decompose, text))

    def _decompose(self, character: str) -> str:
        if character in self._letter_set:
            return character
        parts = unicodedata.normalize("NFD", character)
        return parts if self._letter_set.issuperset(lower_letters(parts)) else character

    @property
    def head(self) -> str:
        return " " if self.word_head else ""


class Task(Section):
    name: Name = "space"
    label: Label | None = None
    kind: Literal["spell", "reverse", "nth", "count", "contains", "length"] = "spell"
    questions_file: PathText | None = None
    template: Annotated[Text, Field(max_length=MAX_TEMPLATE)] | None = None
    chat: bool = False
    system: Annotated[str, Field(max_length=MAX_TEMPLATE)] | None = None
    separator: str = Field(default=" ", max_length=8)
    demonstrations: Annotated[list[Word], Field(max_length=MAX_SHOTS)] | None = None
    shots: Annotated[Natural, Field(le=MAX_SHOTS)] | None = None
    demonstration_seed: Natural = 0
    stages: Stages = list(STAGES)
    models: Annotated[list[str], Field(min_length=1)] | None = None

    @property
    def form(self) -> str:
        """Its kind, or `file` for the user's own questions."""
        return "file" if self.questions_file else self.kind

    def wording(self) -> Template:
        text = DEFAULTS[self.form][1]
        if "," in self.separator:
            text = text.replace("{answer},", "{answer};")
        return Template.parse(self.template or text, self.form)

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if self.questions_file and self.kind != "spell":
            raise ValueError("give either kind or questions_file")
        if self.system is not None and not self.chat:
            raise ValueError("system needs `chat: true`")
        try:
            before, _, after = self.wording()
        except ValueError as error:
            raise ValueError(f"template: {error}") from None
        ends_line = self.chat or ("\n" in after and "\n" not in self.separator)
        marks = (after if after.strip(" ") or self.chat else before[0]).split()
        if not marks and not ends_line:
            raise ValueError("template: put a mark such as ',' after {answer}, to end it")
        if marks and (marks[0] in self.separator or (len(marks[0]) == 1 and marks[0].isalnum())):
            raise ValueError(f"{marks[0]!r} cannot end an answer: a separator or letter may be one")
        return self

    def shown(self, alphabet: Alphabet) -> list[str]:
        """The demonstration words that the prompt shows, unless a questions_file supplies them."""
        words = self.demonstrations
        if words is None:
            words = self._fit_for_kind(alphabet.demonstrations, alphabet.spare)
        if len(words) < (self.shots or 0) and (self.demonstrations or not self.questions_file):
            raise ValueError(
                f"task {self.name!r}: shots needs {self.shots} words under demonstrations, "
                f"which has {len(words)}"
            )
        return [alphabet.normalize(word) for word in words[: self.shots]]

    def _fit_for_kind(self, words: list[str], others: list[str]) -> list[str]:
        """A model that is shown no count of 3 will hardly give one."""
        triples = [word for word in (*words, *others) if max(map(word.count, word)) >= 3]
        needed = self.kind == "count" and len(words) >= 3 and triples and triples[0] not in words
        return [*words[:-1], triples[0]] if needed else words

    def repeated(self, repeat: int, alphabet: Alphabet, seed: int) -> "Task":
        """Itself for repeat 1, and then with other demonstrations as far as there are any."""
        if repeat == 1:
            return self
        changes: dict[str, Any] = {"name": f"{self.name[:54]}-repeat{repeat}"}
        if self.demonstrations or not self.questions_file:
            shown, own = self.shown(alphabet), self.demonstrations or []
            spare = own if len(own) > len(shown) or self.questions_file else alphabet.spare
            pool = spare if len(spare) >= len(shown) else [*shown, *spare]
            drawn = Random(f"{seed} {repeat}").sample(pool, len(pool))
            changes["demonstrations"] = self._fit_for_kind(drawn[: len(shown)], drawn)
        else:
            changes["demonstration_seed"] = self.demonstration_seed + repeat - 1
        return self.model_copy(update=changes)


class DatasetSettings(Section):
    alphabet: Alphabet = Alphabet.model_validate("english")
    min_length: Length = 5
    max_words: Count | None = None
    words_file: str | None = None
    shared: bool = False
    tokens: Literal["single", "several", "any"] = "single"
    capitals: bool | None = None

    @cached_property
    def letters(self) -> frozenset[str]:
        """Those that a word may have."""
        own = self.alphabet.letters
        capitals = self.tokens != "single" if self.capitals is None else self.capitals
        return frozenset(own + upper_letters(own) * capitals)

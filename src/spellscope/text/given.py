"""Words as a caller of the library gives them."""

from collections.abc import Iterable
from functools import partial

from spellscope.config import MAX_WORD_LENGTH, normalize
from spellscope.errors import SpellscopeError
from spellscope.letters import count_letter, is_alphabetic, lower_letters
from spellscope.text import questions
from spellscope.text.items import Asked
from spellscope.text.prompt import Format

Word = str | tuple[str, str]  # with what is asked about it, for a task of questions


def items_for(form: Format, words: Iterable[Word]) -> list[str]:
    """Each distinct item. Any letters will do, whatever the alphabet."""
    items: list[str] = []
    for given in words:
        word, question = (given, None) if isinstance(given, str) else given
        word = form.alphabet.normalize(word)
        letters = all(is_alphabetic(c) or c in form.alphabet.letters for c in word)
        if not letters or not 0 < len(word) <= MAX_WORD_LENGTH:
            raise SpellscopeError(f"{word[:80]!r} is not a word of 1 to {MAX_WORD_LENGTH} letters.")
        if not form.spells:
            items += map(str, _asked(form, word, question))
        elif question is None:
            items.append(word)
        else:
            raise SpellscopeError(f"Task {form.task.name!r} asks no question about a word.")
    if not items:
        raise SpellscopeError("No words were given.")
    return list(dict.fromkeys(items))


def _asked(form: Format, word: str, question: str | None) -> list[Asked]:
    if form.task.form != "file":
        commonest = max(lower_letters(word), key=partial(count_letter, word))
        letter = form.alphabet.normalize(question) if question else commonest
        if len(letter) != 1 or letter.isspace():
            raise SpellscopeError(f"Ask about one letter, not {letter!r}.")
        return [questions.ask(form.task.form, word, letter)]
    question = question and normalize(question)
    if own := [one for one in form.file.get(word, []) if question in (None, one.question)]:
        return own
    raise SpellscopeError(f"questions_file has no such question about {word!r}.")

"""Reading and validating a task's `questions_file`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from spellscope.config import MAX_ANSWERS, MAX_WORD_LENGTH, Alphabet
from spellscope.errors import SpellscopeError
from spellscope.text.items import Asked
from spellscope.text.wordlist import WordList, read_word_list

_MAX_QUESTION_LENGTH = 500
_CASELESS_ANSWERS = ("yes", "no", "true", "false")


def read_questions(path: Path, alphabet: Alphabet, needs_question: bool) -> dict[str, list[Asked]]:
    """Return the rows by word, in file order. `needs_question`: the template has {question}."""
    table = read_word_list(path, "questions_file")
    try:
        rows = _parse_rows(table, alphabet, needs_question)
        if needs_question:
            _reject_copies_of_the_word(rows, table.line_numbers, alphabet)
        return _group_by_word(rows, table.line_numbers)
    except ValueError as error:
        raise SpellscopeError(f"questions_file: cannot use {path}: {error}.") from None


def _parse_rows(table: WordList, alphabet: Alphabet, needs_question: bool) -> list[Asked]:
    columns = {name.casefold(): cells for name, cells in table.columns.items()}
    if "answer" not in columns or (needs_question and "question" not in columns):
        headings = ", ".join(["word", *table.columns]) if table.columns else "no others than word"
        raise ValueError(
            f"it needs the headings word, question and answer on line {table.heading_line}, and "
            f"has {headings}. Only a template without {{question}} can go without that column"
        )
    if wordless := [line for line, reason in table.skipped if "title" not in reason]:
        raise ValueError(f"the row {wordless[0]!r} has no word")

    # `Yes` and `yes` are one answer, as it is written most often. `B` and `b` are two.
    spellings = reversed(Counter(columns["answer"]).most_common())
    usual = {a.casefold(): a for a, _ in spellings if a.casefold() in _CASELESS_ANSWERS}
    answers = [usual.get(answer.casefold(), answer) for answer in columns["answer"]]
    # pandas writes a column of integers like this once it has held a missing value.
    if all(re.fullmatch(r"\d+\.0", answer) for answer in answers):
        answers = [answer.removesuffix(".0") for answer in answers]
    words = map(alphabet.normalize, table.words)
    questions = columns.get("question", [""] * len(answers))
    rows = []
    for line_number, *cells in zip(table.line_numbers, words, questions, answers, strict=True):
        row = Asked(*(" ".join(cell.split()) for cell in cells))
        if not 0 < len(row.answer) <= MAX_WORD_LENGTH:
            raise ValueError(
                f"line {line_number} needs an answer of 1 to {MAX_WORD_LENGTH} characters"
            )
        if not needs_question <= len(row.question) <= _MAX_QUESTION_LENGTH:
            raise ValueError(
                f"line {line_number} needs a question of 1 to {_MAX_QUESTION_LENGTH} characters"
            )
        rows.append(row)
    if len({row.answer for row in rows}) > MAX_ANSWERS:
        raise ValueError(f"it has more than {MAX_ANSWERS} different answers")
    return rows


def _reject_copies_of_the_word(
    rows: Sequence[Asked], line_numbers: Sequence[int], alphabet: Alphabet
) -> None:
    """Raise if a question quotes its word: no stage would hide, swap or weigh that copy.

    A question that is also asked about other words has the word by coincidence, and reveals
    nothing, as with "first" in "What is the first letter of".
    """
    edge = r"\w" if alphabet.word_head else r"(?!)"
    has_copy = []
    for word, question, _ in rows:
        word, question = word.casefold(), alphabet.normalize(question).casefold()
        pattern = rf"(?<!{edge}){re.escape(word)}(?!{edge})"
        has_copy.append(word in question and re.search(pattern, question) is not None)
    shared = {row.question for row, is_copy in zip(rows, has_copy, strict=True) if not is_copy}
    for row, line_number, is_copy in zip(rows, line_numbers, has_copy, strict=True):
        if is_copy and row.question not in shared:
            raise ValueError(
                f"the question on line {line_number} contains its word {row.word!r}. Take the word "
                "out of each question: the template's {word} puts it into the prompt"
            )


def _group_by_word(rows: Sequence[Asked], line_numbers: Sequence[int]) -> dict[str, list[Asked]]:
    by_word: dict[str, dict[str, Asked]] = defaultdict(dict)
    for row, line_number in zip(rows, line_numbers, strict=True):
        if by_word[row.word].setdefault(row.question, row) != row:
            raise ValueError(
                f"line {line_number}: {row.word!r} has two answers to the question {row.question!r}"
            )
    return {word: list(questions.values()) for word, questions in by_word.items()}

"""What kind of fault a wrong spelling has."""

from difflib import SequenceMatcher

import pandas as pd

from spellscope.analysis.intervals import accuracy
from spellscope.analysis.results import Results
from spellscope.letters import is_alphabetic
from spellscope.text.prompt import Format

ABOUT_FORMAT = ("the word echoed", "letters in chunks", "another format")
COPIED = "a demonstration copied"
KINDS = (
    "right",
    COPIED,
    *ABOUT_FORMAT,
    "a letter dropped",
    "a letter added",
    "two letters swapped",
    "a letter replaced",
    "several letters wrong",
)


def _without_one(text: str) -> set[str]:
    return {text[:index] + text[index + 1 :] for index in range(len(text))}


def classify(form: Format, word: str, output: str) -> str:
    """Return the entry of KINDS for `output`. A near miss of `word` is never counted as a copy."""
    kind = _classify_by_letters(form, word, output)
    is_unrelated = kind in ("letters in chunks", "another format", "several letters wrong")
    return COPIED if is_unrelated and _is_copy(form, word, output) else kind


def _is_copy(form: Format, word: str, output: str) -> bool:
    """Return whether `output` is a demonstration's answer, whole or cut off at the length limit."""
    letters = "".join(form.pieces(output))
    answers = ("".join(form.gold(item)) for item in form.shown if item != word)
    was_cut_off = len(letters) > len(word)
    return any(a == letters or (was_cut_off and a.startswith(letters)) for a in answers)


def _classify_by_letters(form: Format, word: str, output: str) -> str:
    gold = "".join(form.gold(word))
    if form.judge(output, gold)[0]:
        return "right"
    separator = form.task.separator.strip()
    pieces = form.pieces(output.removesuffix(separator))
    if pieces[:1] and pieces[0].casefold() == word.casefold() and len(word) > 1:
        return "the word echoed"
    if not pieces or not all(is_alphabetic(piece) for piece in pieces):
        return "another format"
    said = "".join(pieces)
    if any(len(piece) > 1 for piece in pieces):  # or else it is prose, or another word
        alike = SequenceMatcher(None, said.casefold(), gold.casefold()).ratio() >= 0.5
        return "letters in chunks" if alike else "another format"
    if said.casefold() == gold.casefold():  # capitals, or a separator too many or too few
        return "another format"
    if said in _without_one(gold):
        return "a letter dropped"
    if gold in _without_one(said):
        return "a letter added"
    wrong = [n for n, (a, b) in enumerate(zip(said, gold, strict=False)) if a != b]
    if len(said) == len(gold) and len(wrong) == 2 and sorted(said) == sorted(gold):
        return "two letters swapped"
    one = len(said) == len(gold) and len(wrong) == 1
    return "a letter replaced" if one else "several letters wrong"


def can_sort(run: Results) -> bool:
    return run.has("spelling") and run.form.task.form in ("spell", "reverse")


def shares(run: Results) -> pd.DataFrame:
    """The `share` of all answers that are of each `kind`, with its interval and `count`."""
    spelled = run.table("spelling")
    kinds = pd.Series([classify(run.form, row.word, row.output) for row in spelled.itertuples()])
    marks = pd.concat(pd.DataFrame({"kind": kind, "correct": kinds == kind}) for kind in KINDS)
    table = accuracy(marks, ["kind"]).set_index("kind").loc[list(KINDS)].reset_index()
    table = table.rename(columns={"accuracy": "share"})
    return table.assign(count=(table.share * table.words).round().astype(int))

"""Questions about a word: what can be asked, and a choice in which every answer is as common."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from spellscope.errors import SpellscopeError
from spellscope.letters import count_letter, lower_letters
from spellscope.store import fingerprint
from spellscope.text.items import Asked

# The rarest answer sets the size of the whole sample. So one is left out if it is rarer than this
# beside the commonest, or if it would cost half the questions and leave fewer than this.
_RARE, _ENOUGH = 0.04, 1000


def ask(kind: str, word: str, letter: str = "") -> Asked:
    """A built-in question, with its answer. A capital counts as its letter."""
    count = count_letter(word, letter)
    answers = {"count": count, "contains": "yes" if count else "no"}
    return Asked(word, "" if kind == "length" else letter, str(answers.get(kind, len(word))))


def options(kind: str, word: str, others: str, seed: int) -> list[Asked]:
    """One question for each answer that the word can have. `others` has letters that it lacks."""
    number, small = int(fingerprint([seed, word]), 16), lower_letters(word)
    start = number % len(others)
    absent = (c for c in others[start : start + 200] + others[:200] if not count_letter(word, c))
    letters = small[number % len(word) :] + small + (next(absent, "") if kind == "contains" else "")
    found = {asked.answer: asked for asked in (ask(kind, word, c) for c in reversed(letters))}
    return list(found.values())


def balanced(candidates: Sequence[Sequence[Asked]]) -> list[Asked]:
    """At most one of each list, with the answers in turn, so that every sample is balanced too."""
    supply = Counter(asked.answer for own in candidates for asked in own)
    if len(supply) < 2:
        raise SpellscopeError(
            f"Every question has the answer {min(supply)!r}, so the answers cannot be balanced."
        )
    ranked = supply.most_common()
    sizes = [count * rank for rank, (_, count) in enumerate(ranked, 1)]  # if cut after each
    enough = min(max(sizes[1:]) / 2, _ENOUGH)
    kept = [
        n for n, size in enumerate(sizes) if size >= enough and ranked[n][1] >= _RARE * ranked[0][1]
    ]
    answers = [answer for answer, _ in ranked[: max([1, *kept]) + 1]]
    taken: set[int] = set()

    def queue(answer: str) -> Iterator[Asked]:
        for number, own in enumerate(candidates):
            for asked in own:
                if asked.answer == answer and number not in taken:
                    taken.add(number)
                    yield asked

    chosen: list[Asked] = []
    for turn in zip_longest(*map(queue, reversed(answers))):  # the rarest chooses first
        if None in turn:
            break
        chosen += turn
    return chosen


def varied(candidates: Sequence[Sequence[Asked]]) -> list[Asked]:
    """For demonstrations: one of each list, with an answer that has been shown least."""
    shown: list[Asked] = []
    for own in candidates:
        seen = Counter(asked.answer for asked in shown)
        shown.append(min(own, key=lambda asked: (seen[asked.answer], -ord(asked.answer[0]))))
    return shown

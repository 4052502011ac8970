"""What a study measures: a word, or a question about a word with its answer, as one string."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

# Each item's word as one token, or as several.
Words = Mapping[str, int | tuple[int, ...]]


class Asked(NamedTuple):
    word: str
    question: str
    answer: str

    def __str__(self) -> str:
        return "\t".join(self)

    @classmethod
    def of(cls, item: str) -> "Asked":
        return cls(*item.split("\t"))


def word_of(item: str) -> str:
    return item.partition("\t")[0]


def as_tokens(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (int(value),)


def named(table: "pd.DataFrame") -> "pd.DataFrame":
    """With the items in the column `word` split into `word`, `question` and `answer`."""
    if not len(table) or "\t" not in table.word.iloc[0]:
        return table
    parts = table.word.str.split("\t", expand=True)
    return table.assign(**{name: parts[n].to_numpy() for n, name in enumerate(Asked._fields)})


def items_in(table: "pd.DataFrame") -> list[str]:
    if "answer" not in table:
        return list(table.word)
    return [str(Asked(*row)) for row in table[list(Asked._fields)].itertuples(index=False)]

"""Operations on sequences of tokens or letters."""

from collections.abc import Sequence
from itertools import takewhile


def count_common_prefix(*sequences: Sequence[object]) -> int:
    """Return the length of the longest prefix that all `sequences` share."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))

"""Which knowledge neurons the character positions share."""

from collections.abc import Sequence
from itertools import product

import pandas as pd


def groups(positions: Sequence[int]) -> list[list[int]]:
    """Runs of three positions that share their ends: {1, 2, 3}, {3, 4, 5} and so on."""
    return [list(positions[start : start + 3]) for start in range(0, max(len(positions) - 1, 1), 2)]


def regions(knowledge: pd.DataFrame, positions: Sequence[int]) -> dict[str, int]:
    """Neurons in each region of a Venn diagram. "101" is the first and third position alone."""
    members = knowledge[knowledge.position.isin(positions)].groupby(["layer", "neuron"]).position
    found = ["".join(str(int(n in set(own))) for n in positions) for _, own in members]
    names = ["".join(bits) for bits in product("01", repeat=len(positions))][1:]
    return {name: found.count(name) for name in names}

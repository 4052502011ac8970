"""From per-word outcomes to accuracies. Position 0 stands for the whole word."""

from collections.abc import Sequence

import pandas as pd

from spellscope.analysis.intervals import accuracy

WHOLE_WORD = 0


def by_position(spelled: pd.DataFrame, positions: Sequence[int], column: str) -> pd.DataFrame:
    """A row for each word and position, from the lists in `column` (`free` or `forced`)."""
    rest = spelled.drop(columns=["free", "forced", "output"], errors="ignore")
    tables = [rest.assign(position=WHOLE_WORD)]
    for n in positions:
        long_enough = (spelled[column].map(len) >= n).to_numpy()
        right = [bool(outcomes[n - 1]) for outcomes in spelled[column][long_enough]]
        if right:
            tables.append(rest[long_enough].assign(position=n, correct=right))
    return pd.concat(tables, ignore_index=True)


def ablation_accuracy(words: pd.DataFrame, neurons: str) -> pd.DataFrame:
    """Accuracy with the `top` or `random` neurons ablated, beside the baseline."""
    keys = ["ablated_position", "position"]
    baseline = accuracy(words[words.neurons == "none"], keys).set_index(keys).accuracy
    table = accuracy(words[words.neurons == neurons], [*keys, "seed"])
    return table.join(baseline.rename("baseline"), on=keys)


def causal_outcomes(words: pd.DataFrame) -> pd.DataFrame:
    """`correct` for three outcomes: `blocked`, and after a swap `own` and `donor`."""
    block, swap = words[words.test == "block"], words[(words.test == "swap") & words.comparable]
    parts = [(block, "own", "blocked"), (swap, "own", "own"), (swap, "donor", "donor")]
    return pd.concat(
        table.filter(["layer", "position", "word", "question"]).assign(
            outcome=name, correct=table[column]
        )
        for table, column, name in parts
    )

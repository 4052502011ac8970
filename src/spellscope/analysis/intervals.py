"""95% intervals: Wilson's for a share of words, a bootstrap over words for everything else."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from spellscope.store import fingerprint

RESAMPLES = 500
MIN_WORDS = 20  # a bootstrap of fewer is too sure of itself
_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: np.ndarray) -> "Estimate":
        """From a statistic of the data itself, followed by those of its resamples."""
        low, high = np.nanquantile(samples[1:], [0.025, 0.975], method="nearest")
        return cls(float(samples[0]), float(low), float(high))

    def format(self, pattern: str) -> str:
        value, low, high = (format(number, pattern) for number in self)
        return f"{value} [{low}, {high}]"


def accuracy(table: pd.DataFrame, by: Sequence[str], column: str = "correct") -> pd.DataFrame:
    """The `accuracy` of each group of words, with `low`, `high` and their number."""
    groups = table.groupby(list(by), observed=True)[column].agg(accuracy="mean", words="size")
    share, count = groups.accuracy.astype(float), groups.words
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = (
        _Z * np.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2) / (1 + _Z**2 / count)
    )
    low, high = (centre - reach).clip(0, share), (centre + reach).clip(share, 1)
    return groups.assign(accuracy=share, low=low, high=high).reset_index()


def draws(words: Sequence[str], seed: int) -> np.ndarray:
    """[1 + RESAMPLES, words]: how often each word is drawn. Row 0 is the data itself.

    A Poisson bootstrap seeded by the word, so that stages with different samples stay paired.
    """
    counts = np.ones((1 + RESAMPLES, len(words)), np.float32)
    for column, word in enumerate(words):
        generator = np.random.default_rng(int(fingerprint(["bootstrap", seed, word]), 16))
        counts[1:, column] = generator.poisson(size=RESAMPLES)
    return counts


def resampled_means(table: pd.DataFrame, by: Sequence[str], column: str, seed: int) -> pd.DataFrame:
    """The mean over words of each group (columns), in the data (row 0) and in each resample."""
    wide = table.groupby(["word", *by], observed=True)[column].mean().astype("float32")
    wide = wide.unstack(list(by)).sort_index(axis=1)
    weights, values = draws(list(wide.index), seed), wide.to_numpy()
    sums = (weights @ np.nan_to_num(values)).astype(float)
    counts = weights @ (~np.isnan(values)).astype(np.float32)
    # A tiny group can be missed by a resample altogether; it then keeps its own mean.
    means = np.where(counts > 0, sums / np.maximum(counts, 1), sums[0] / counts[0])
    return pd.DataFrame(means, columns=wide.columns)


def curve_intervals(curve: pd.DataFrame, name: str) -> pd.DataFrame:
    """A row for each column of resampled means: its value as `name`, with `low` and `high`."""
    estimates = [Estimate.of(curve[column].to_numpy()) for column in curve]
    return pd.DataFrame(estimates, curve.columns, [name, "low", "high"]).reset_index()

"""What a stage needs of the words and the model. `check` asks, and so does each of its jobs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from spellscope.config import Config
from spellscope.errors import SpellscopeError
from spellscope.text.dataset import sample
from spellscope.text.folds import assign_folds
from spellscope.text.items import Words


def probe_folds(dataset: pd.DataFrame, config: Config, positions: Sequence[int]) -> np.ndarray:
    words, count, last = list(sample(dataset)), config.probes.folds, max(positions)
    folds = assign_folds(words, config.probes, config.seed)
    if len({fold for word, fold in zip(words, folds, strict=True) if len(word) >= last}) < count:
        raise SpellscopeError(
            f"positions: too few words have {last} letters for probes.folds ({count})."
        )
    return folds


def attribution_words(
    dataset: pd.DataFrame, config: Config, positions: Sequence[int], no_neurons: str | None
) -> Words:
    if no_neurons:
        raise SpellscopeError(no_neurons)
    words, last = sample(dataset, config.neurons.words), max(positions)
    if all(len(word) < last for word in words):
        raise SpellscopeError(f"positions: none of the neurons.words sample has {last} letters.")
    return words

"""Knowledge neurons: those that most words have among their top attributions.

Neurons are numbered across layers here: (layer - 1) * width + neuron, with the width of the widest
layer.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from spellscope.models.units import NONE, Units


def top_sets(scores: np.ndarray, fraction: float, neurons: np.ndarray | None = None) -> np.ndarray:
    """[words, k]: each word's highest signed scores, from [words, active neurons].

    `neurons` has the number of each score's neuron, if that is not its column.
    """
    size = math.ceil(round(fraction * scores.shape[1], 9))
    top = np.stack([np.argpartition(row, -size)[-size:].astype(np.int32) for row in scores])
    # Exact zeros tie, and ties break the same way for every word: that would fake a consensus.
    numbers = top if neurons is None else np.take_along_axis(neurons, top, 1)
    return np.where(np.take_along_axis(scores, top, 1) == 0, NONE, numbers)


def top_share(top: np.ndarray, neurons: int) -> np.ndarray:
    """The share of words that have each neuron in their top set."""
    return np.bincount(top[top != NONE], minlength=neurons) / len(top)


def neuron_table(
    top: np.ndarray, mean: np.ndarray, consensus: float, units: Sequence[Units] = ()
) -> pd.DataFrame:
    """A row for each neuron of `mean`, the mean attribution [layers, width]."""
    units = units or [Units(mean.shape[1])] * len(mean)
    share, tables = top_share(top, mean.size).reshape(mean.shape), []
    mixture = any(own.experts for own in units)
    for row, own in enumerate(units):
        neuron = np.arange(own.width, dtype=np.int32)
        columns = {
            "layer": np.int32(row + 1),
            "neuron": neuron,
            **({"expert": own.expert_of(neuron).astype(np.int16)} if mixture else {}),
            "mean_attribution": mean[row, : own.width],
            "top_share": share[row, : own.width],
            "is_knowledge": share[row, : own.width] >= consensus,
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def alphabet_neurons(
    top: np.ndarray, letters: Sequence[str], shape: tuple[int, int], consensus: float, enough: int
) -> pd.DataFrame:
    """Knowledge neurons by letter and layer, from top sets pooled by their gold `letters`."""
    tables, gold = [], np.array(letters)
    for letter in sorted(set(letters)):
        own = top[gold == letter]
        knows = top_share(own, math.prod(shape)).reshape(shape) >= consensus
        columns = {"letter": letter, "layer": range(1, shape[0] + 1), "neurons": knows.sum(1)}
        tables.append(pd.DataFrame(columns).assign(examples=len(own), few=len(own) < enough))
    return pd.concat(tables)


def resampled_counts(
    tops: Mapping[int, np.ndarray],
    draws: Mapping[int, np.ndarray],
    shape: tuple[int, int],
    consensus: float,
) -> pd.DataFrame:
    """Knowledge neurons by layer if word w were drawn `draws[position][resample, w]` times."""
    tables = []
    for position, top in tops.items():
        # Rarer neurons reach the consensus in a negligible share of resamples.
        floor = max(consensus - 2.5 / math.sqrt(len(top)), 1e-9)
        candidates = np.flatnonzero(top_share(top, math.prod(shape)) >= floor)
        member = np.stack([np.isin(candidates, own) for own in top]).astype(np.float32)
        weights = draws[position].astype(np.float32)
        total = np.maximum(weights.sum(1, keepdims=True, dtype=np.float64), 1)
        knows = (weights @ member) / total >= consensus
        counts = np.array(
            [np.bincount(candidates[k] // shape[1], minlength=shape[0]) for k in knows]
        )
        resample, layer = np.indices(counts.shape).reshape(2, -1)
        columns = {"resample": resample, "layer": layer + 1, "neurons": counts.ravel()}
        tables.append(pd.DataFrame({"position": position, **columns}))
    return pd.concat(tables)


def common_members(
    top: np.ndarray, words: Sequence[str], shape: tuple[int, int], least: float
) -> pd.DataFrame:
    """Which words have each neuron in their top set, for those that a share of `least` have."""
    common = top_share(top, math.prod(shape)) >= least
    row, column = np.nonzero(common[top] & (top != NONE))
    layer, neuron = np.divmod(top[row, column], shape[1])
    return pd.DataFrame({"word": pd.Series(words)[row].array, "layer": layer + 1, "neuron": neuron})

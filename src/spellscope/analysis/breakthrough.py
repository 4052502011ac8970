"""Where a curve over layers jumps, peaks or dips, and how sure that is.

A curve is a table with a column for each layer. Row 0 is the data, the rest its resamples.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from spellscope.analysis.intervals import Estimate, resampled_means

MIN_JUMP = 0.05
# Retraining a probe moves a layer's accuracy by more than one point.
MIN_DIP = MIN_STEP = 0.02


class Jump(NamedTuple):
    layers: np.ndarray  # the layer of the largest gain, in the data and in each resample
    gain: Estimate
    clear: bool

    @property
    def layer(self) -> int | None:
        return int(self.layers[0]) if self.clear else None


def later_letters(words: pd.DataFrame, seed: int, first: int = 2) -> pd.DataFrame | None:
    """The curve of accuracy averaged over N >= `first`."""
    later = words[words.position >= first]
    if later.empty:
        return None
    return (
        resampled_means(later, ["layer", "position"], "correct", seed).T.groupby("layer").mean().T
    )


def _with_band(differences: np.ndarray, chosen: int) -> Estimate:
    """An interval that holds for all the differences at once, as the largest was picked out."""
    reach = float(np.quantile(np.abs(differences[1:] - differences[0]).max(1), 0.95))
    value = float(differences[0, chosen])
    return Estimate(value, value - reach, value + reach)


def _get_background_gain(gains: np.ndarray, index: int) -> float:
    """Return twice the median absolute value of the `gains` other than the one at `index`."""
    others = np.delete(np.abs(gains), index)
    return 2 * float(np.median(others)) if len(others) else 0


def largest_jump(curve: pd.DataFrame) -> Jump | None:
    """The layer l >= 2 with the largest gain over l - 1.

    It is clear if even the low end of its interval exceeds both MIN_JUMP and twice the median
    step of the other layers. So neither noise nor a steady climb is a breakthrough.
    """
    gains = curve.loc[:, 1:].diff(axis=1).iloc[:, 1:]
    if gains.empty:
        return None
    values = gains.to_numpy()
    best = values.argmax(1)
    gain = _with_band(values, best[0])
    floor = max(MIN_JUMP, _get_background_gain(values[0], best[0]))
    return Jump(gains.columns.to_numpy()[best], gain, bool(gain.low > floor))


def find_clear_steps(curve: pd.DataFrame) -> dict[int, Estimate]:
    """Return the gain over l - 1 of every layer l >= 2 whose gain is clear.

    A gain is clear if the low end of its interval, which holds for all layers at once, exceeds
    both MIN_STEP and twice the median absolute gain of the other layers.
    """
    gains = curve.loc[:, 1:].diff(axis=1).iloc[:, 1:]
    values = gains.to_numpy()
    steps = {}
    for index, layer in enumerate(gains.columns):
        gain = _with_band(values, index)
        if gain.low > max(MIN_STEP, _get_background_gain(values[0], index)):
            steps[int(layer)] = gain
    return steps


def peak_layers(curve: pd.DataFrame) -> np.ndarray:
    return curve.idxmax(axis=1).to_numpy()


def deepest_dip(curve: pd.DataFrame, before: int) -> tuple[int, int, Estimate] | None:
    """The peak, the trough and the fall between them, among layers 1 to `before` - 1.

    The peak must be early: in the first half of those layers.
    """
    early = curve.loc[:, 1 : before - 1]
    peaks, troughs = np.triu_indices(early.shape[1], 1)
    soon = early.columns[peaks] <= before / 2
    peaks, troughs = peaks[soon], troughs[soon]
    if not len(peaks):
        return None
    falls = early.to_numpy()[:, peaks] - early.to_numpy()[:, troughs]
    best = int(falls[0].argmax())
    return (
        int(early.columns[peaks[best]]),
        int(early.columns[troughs[best]]),
        _with_band(falls, best),
    )

"""How accuracy changes with position, and how much of a fall is compounding errors."""

from typing import NamedTuple

import numpy as np

from spellscope.analysis.evidence import Undecidable, require_sample
from spellscope.analysis.intervals import Estimate, resampled_means
from spellscope.analysis.results import Results
from spellscope.analysis.tables import WHOLE_WORD


class Slopes(NamedTuple):
    """Least-squares slopes of accuracy against position, in the data and in each resample."""

    free: np.ndarray
    forced: np.ndarray


def compute_slopes(results: Results) -> Slopes:
    """Raise `Undecidable` if there are too few words or positions."""
    slopes = []
    for decoding in Slopes._fields:
        letters = results.spelled(decoding)
        letters = letters[letters.position != WHOLE_WORD]
        require_sample(letters, "spelling")
        curve = resampled_means(letters, ["position"], "correct", results.seed)
        if curve.shape[1] < 2:
            raise Undecidable("not run", "needs two positions")
        slopes.append(np.polyfit(curve.columns.to_numpy(float), curve.to_numpy().T, 1)[0].round(9))
    return Slopes(*slopes)


def describe_compounding(slopes: Slopes) -> str | None:
    """Return a clause on compounding errors, if free accuracy clearly falls faster than forced."""
    falls = Estimate.of(slopes.free).high < 0
    if not (falls and Estimate.of(slopes.free - slopes.forced).high < 0):
        return None
    forced = Estimate.of(slopes.forced)
    if forced.high < 0:
        return "the fall is partly compounding errors: teacher-forced accuracy falls more slowly"
    if forced.low < Estimate.of(slopes.free).value / 2:
        return "the fall is at least partly compounding errors: too few words bound the rest"
    return "the fall is only compounding errors: teacher-forced accuracy does not clearly fall"

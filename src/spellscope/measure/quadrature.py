"""The mean of a smooth function over k/m, k = 1..m, from a few of those points."""

import numpy as np
from numpy.polynomial.legendre import legint, legval, legvander

# Nested, so that refining wastes nothing. The first three are the points of k/20 that, with the
# end point, come closest to a Gauss rule. The end point is the clean pass and costs nothing.
_FRACTIONS = ((0.1, 0.4, 0.8, 1.0), (0.05, 0.25, 0.6, 0.95))


def rounds(steps: int, adaptive: bool) -> list[list[int]]:
    """The values of k that each round adds. The last round completes them."""
    added, have = [], set[int]()
    for fractions in _FRACTIONS if adaptive else ():
        new = {round(fraction * steps) for fraction in fractions} - have - {0}
        if len(new) == len(fractions) and len(have | new) < steps:
            added.append(sorted(new))
            have |= new
    return [*added, sorted(set(range(1, steps + 1)) - have)]


def weights(nodes: list[int], steps: int) -> np.ndarray:
    """[2, nodes]: weights for the mean, and for an indicator of that estimate's error.

    The estimate is the mean of the polynomial through the nodes. The indicator is that
    polynomial's highest Legendre coefficient, scaled to take up as much rounding noise as the
    estimate does. It is zero for any polynomial of lower degree.
    """
    if len(nodes) == steps:
        return np.stack([np.full(steps, 1 / steps), np.zeros(steps)])
    degree = len(nodes) - 1
    coefficients = np.linalg.inv(legvander(2 * np.array(nodes) / steps - 1, degree))
    mean = legvander(2 * np.arange(1, steps + 1) / steps - 1, degree).mean(0) @ coefficients
    highest = coefficients[-1]
    return np.stack([mean, highest * np.linalg.norm(mean) / np.linalg.norm(highest)])


def compute_interval_weights(nodes: list[int], steps: int) -> np.ndarray:
    """Return [intervals, nodes]: weights that integrate from 0 to each ascending node in turn.

    A subset of the steps is integrated through its interpolating polynomial. All the steps use the
    trapezoid rule, and a rectangle on the first interval, because scale 0 has no gradient.
    """
    if len(nodes) == steps:
        identity = np.eye(steps)
        left_ends = identity[np.maximum(np.arange(steps) - 1, 0)]
        return ((identity + left_ends) / (2 * steps))[:, np.array(nodes) - 1]
    coefficients = np.linalg.inv(legvander(2 * np.array(nodes) / steps - 1, len(nodes) - 1))
    edges = 2 * np.array([0, *sorted(nodes)]) / steps - 1
    return np.diff(legval(edges, legint(coefficients))).T / 2

"""Adaptive integration of the attributions for which the paper's sum has not converged.

The integrand's sum over neurons is the derivative of the target probability. So each interval has
an exact error: the integral of that derivative, less the interval's change in probability.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor

from spellscope.models.passes import require_finite
from spellscope.models.replay import Replay

MAX_EXTRA_NODES = 500
# An interval this narrow is not bisected: its error is a discontinuity, such as a router's.
_MIN_INTERVAL_WIDTH = 2**-14
# Each round bisects the worst intervals that together hold this share of the error.
_BISECTED_ERROR_SHARE = 0.6


@dataclass
class AdaptiveIntegral:
    """The integral of one (query, layer) pair over scales from 0 to 1."""

    query: int
    layer: int
    error_bound: float  # on the summed absolute error of the intervals
    max_degree: int  # of the interpolating spline
    scales: np.ndarray  # [nodes], in the order of evaluation
    probabilities: np.ndarray  # [nodes]
    derivatives: np.ndarray  # [nodes]: the integrand's sum over neurons
    integrands: list[Tensor]  # blocks of [nodes, neurons]
    converged: bool = False

    def __post_init__(self) -> None:
        self._node_limit = len(self.scales) + MAX_EXTRA_NODES

    def add_nodes(
        self,
        scales: np.ndarray,
        probabilities: np.ndarray,
        derivatives: np.ndarray,
        integrands: Tensor,
    ) -> None:
        self.scales = np.concatenate([self.scales, scales])
        self.probabilities = np.concatenate([self.probabilities, probabilities])
        self.derivatives = np.concatenate([self.derivatives, derivatives])
        self.integrands.append(integrands)

    def select_next_scales(self) -> np.ndarray:
        """Return the scales to evaluate next: none if it has converged, or if it cannot."""
        if self.scales.min() > 0:
            return np.zeros(1)
        order = self.scales.argsort()
        scales = self.scales[order]
        changes = np.diff(self.probabilities[order])
        errors = np.abs(self._integrate_intervals(self.derivatives) - changes)
        self.converged = bool(errors.sum() <= self.error_bound)
        is_divisible = np.diff(scales) > _MIN_INTERVAL_WIDTH
        if self.converged or errors[~is_divisible].sum() >= self.error_bound:
            return np.empty(0)

        errors = errors * is_divisible
        worst_first = np.argsort(-errors, kind="stable")
        cumulative_errors = errors[worst_first].cumsum()
        count = 1 + np.searchsorted(cumulative_errors, _BISECTED_ERROR_SHARE * errors.sum())
        intervals = worst_first[: min(count, self._node_limit - len(scales))]
        return (scales[intervals] + scales[intervals + 1]) / 2

    def compute_scores(self) -> Tensor:
        """Return [neurons]: the attributions, which are NaN unless the integral has converged."""
        integrands = torch.cat(self.integrands)
        if not self.converged:
            return torch.full_like(integrands[0], torch.nan)
        weights = self._integrate_intervals(np.eye(len(self.scales))).sum(0)
        return torch.from_numpy(weights).to(integrands) @ integrands

    def _integrate_intervals(self, values: np.ndarray) -> np.ndarray:
        """Return [intervals, ...]: integrals of the spline through `values` [nodes, ...]."""
        order = self.scales.argsort()
        degree = min(self.max_degree, len(order) // 2 * 2 - 1)  # odd, and below the node count
        spline = make_interp_spline(self.scales[order], values[order], degree)
        return np.diff(spline.antiderivative()(self.scales[order]), axis=0)


def refine_integrals(replay: Replay, integrals: Sequence[AdaptiveIntegral]) -> None:
    """Add nodes until each integral has converged or failed. `integrals` ascend by query."""
    while True:
        requests = [(integral, integral.select_next_scales()) for integral in integrals]
        requests = [(integral, scales) for integral, scales in requests if len(scales)]
        if not requests:
            return
        integrals = [integral for integral, _ in requests]
        counts = [len(scales) for _, scales in requests]
        pairs = torch.tensor([(integral.query, integral.layer) for integral in integrals])
        query, layer = pairs.repeat_interleave(torch.tensor(counts), 0).T
        all_scales = torch.from_numpy(np.concatenate([scales for _, scales in requests]))
        integrands, probabilities = replay.evaluate(query, layer, all_scales.float())
        derivatives = require_finite(integrands.sum(1), "attributions")
        scalars = torch.stack([probabilities, derivatives]).double().cpu().split(counts, 1)
        for (integral, scales), block, scalar_block in zip(
            requests, integrands.split(counts), scalars, strict=True
        ):
            integral.add_nodes(scales, scalar_block[0].numpy(), scalar_block[1].numpy(), block)

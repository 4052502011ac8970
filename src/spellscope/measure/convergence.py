"""The bound that an attribution's integration error must meet."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spellscope.models.replay import Replay

# The summed error may be this share of the query's largest change in probability over all layers.
_ERROR_SHARE = 0.1
# Float32 rounding of the probability alone can add up to this share of it.
_ROUNDING_SHARE = 1e-3


class ErrorBounds:
    """Each query's bound. It depends on all layers, so that tiles do not change a result.

    The largest change over `layers` gives a lower bound. The other layers are evaluated only for
    a query that has an error above it.
    """

    def __init__(self, replay: Replay, layers: Sequence[int], clean: Tensor) -> None:
        """`clean` [queries] is the target probability in the unmodified model."""
        self._replay = replay
        self._clean = clean
        self._other_layers = sorted(set(range(1, replay.model.depth + 1)) - set(layers))
        self._is_final = torch.full((len(clean),), not self._other_layers)
        # [queries, layers]: the probability, less that with the layer's neurons at 0.
        self.changes = self._compute_changes(torch.arange(len(clean)), layers)
        self.values = torch.maximum(
            _ERROR_SHARE * self.changes.abs().amax(1), _ROUNDING_SHARE * clean
        )

    def check_errors(self, queries: Tensor, errors: Tensor) -> Tensor:
        """Return whether each of `errors` is within the bound of its entry in `queries`."""
        undecided = queries[(errors > self.values[queries]) & ~self._is_final[queries]].unique()
        if len(undecided):
            largest = self._compute_changes(undecided, self._other_layers).abs().amax(1)
            self.values[undecided] = self.values[undecided].maximum(_ERROR_SHARE * largest)
            self._is_final[undecided] = True
        return errors <= self.values[queries]

    def _compute_changes(self, queries: Tensor, layers: Sequence[int]) -> Tensor:
        query, layer = torch.cartesian_prod(queries, torch.tensor(layers)).T
        zeroed = self._replay.probabilities(query, layer, torch.zeros(len(query)))
        return self._clean[queries, None] - zeroed.cpu().view(len(queries), -1)

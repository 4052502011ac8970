"""Integrated gradients of the target's probability, for the neurons at the query."""

from collections.abc import Sequence
from itertools import accumulate, batched
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from spellscope.config.fields import DEFAULT_TOLERANCE
from spellscope.measure import quadrature
from spellscope.measure.convergence import ErrorBounds
from spellscope.measure.refinement import MAX_EXTRA_NODES, AdaptiveIntegral, refine_integrals
from spellscope.models.devices import batch_bytes, in_batches
from spellscope.models.model import Model
from spellscope.models.passes import require_finite
from spellscope.models.replay import Replay
from spellscope.models.units import Units
from spellscope.text.alignment import Line, Prompt
from spellscope.text.items import Words

# Every row of a replay looks at the contexts of all its batch, so there must not be many.
_MAX_QUERIES = 80
# For the same bound, a cubic spline takes a sixth fewer nodes and has thrice the error.
_SPLINE_DEGREE = 5


class Attributions(NamedTuple):
    """Only the neurons that are active for a query have scores. All others score 0."""

    queries: list[tuple[str, int]]  # word and position
    # [queries, layers, active neurons], filled up with zeros to the layer that has the most.
    # In a dense layer the last index is the neuron. NaN where refinement did not converge.
    scores: Tensor
    steps: Tensor  # [queries, layers]: how many steps each score rests on
    experts: Tensor  # [queries, layers, routed]: where each query went, filled up with NONE
    units: dict[int, Units]  # by layer, in the order of the other fields
    converged: Tensor  # [queries, layers]: whether the integration error is within its bound
    # [queries, layers]: the target's probability, less that with the layer's neurons at 0.
    # An exact integral's attributions add up to it.
    changes: Tensor

    def of_layer(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """The active neurons' numbers and their scores, each [queries, active]."""
        index, units = list(self.units).index(layer), self.units[layer]
        neurons = units.active_neurons(self.experts[:, index].numpy())
        return neurons, self.scores[:, index, : units.active].numpy()

    def table(self, query: int) -> pd.DataFrame:
        """`attribution` by `layer` and `neuron`. A mixture also has `expert`: NONE if dense."""
        tables = []
        for layer, units in self.units.items():
            (active, scores), neuron = self.of_layer(layer), np.arange(units.width)
            every = np.zeros(units.width, np.float32)
            every[active[query]] = scores[query]
            if np.isnan(scores[query]).any():
                every[:] = np.nan
            columns = {"layer": layer, "neuron": neuron, "expert": units.expert_of(neuron)}
            tables.append(pd.DataFrame(columns).assign(attribution=every))
        table = pd.concat(tables, ignore_index=True)
        return table if self.experts.shape[2] else table.drop(columns="expert")


def attribute(
    model: Model,
    prompt: Prompt,
    words: Words,
    layers: Sequence[int],
    positions: Sequence[int],
    steps: int = 20,
    tolerance: float = DEFAULT_TOLERANCE,
) -> Attributions:
    """Attributions for each word at each of `positions` that it is long enough for.

    With `tolerance` 0 they are the paper's sum over `steps`, whether or not that has converged.
    Otherwise the sum is estimated from fewer steps where the error indicator is within `tolerance`,
    and is refined where it has not converged. No other word, and no choice of `layers`, affects
    a result.
    """
    queries, units = _queries(prompt, words, positions), model.anatomy.units
    width, routed = max(own.active for own in units), max(own.routed for own in units)
    shape = len(queries), len(layers)
    result = Attributions(
        queries=[(line.word, n) for line, n in queries],
        scores=torch.empty(*shape, width),
        steps=torch.empty(shape, dtype=torch.int32),
        experts=torch.empty(*shape, routed, dtype=torch.int32),
        units={layer: units[layer - 1] for layer in layers},
        converged=torch.empty(shape, dtype=torch.bool),
        changes=torch.empty(shape),
    )

    def process_batch(batch: Sequence[int]) -> None:
        rows = slice(batch[0], batch[-1] + 1)
        replay = Replay(model, prompt.prefix, queries[rows])
        integration = _Integration(replay, layers, steps, is_mixture=routed > 0)
        integration.sum_steps(tolerance)
        # In bfloat16 the probability's rounding error alone exceeds the bound.
        if tolerance and model.products != "bfloat16":
            integration.refine_pending()
        result.scores[rows] = integration.scores.view(len(batch), -1, width).cpu()
        result.steps[rows] = integration.node_counts.view(len(batch), -1)
        result.converged[rows] = integration.converged.view(len(batch), -1)
        result.changes[rows] = integration.bounds.changes
        result.experts[rows] = replay.experts[:, [layer - 1 for layer in layers]].cpu()

    first_round = quadrature.rounds(steps, tolerance > 0 and not routed)[0]
    query_bytes = 4 * width * len(layers) * (len(first_round) + 4)
    batch_size = min(batch_bytes(model.device) // (8 * query_bytes), _MAX_QUERIES)
    with model.attributing():
        list(in_batches(range(len(queries)), batch_size, process_batch))
    return result


class _Integration:
    """The integrals of a batch of queries. A pair is a (query, layer), in row-major order."""

    bounds: ErrorBounds

    def __init__(self, replay: Replay, layers: Sequence[int], steps: int, is_mixture: bool) -> None:
        self.replay = replay
        self.layers = layers
        self.steps = steps
        # A router that changes its choice makes the integrand jump, which no polynomial follows.
        self.is_smooth = not is_mixture
        self.pairs = torch.cartesian_prod(torch.arange(len(replay.spans)), torch.tensor(layers))
        pair_count = len(self.pairs)
        self.scores = torch.empty(pair_count, replay.width, device=replay.model.device)
        self.node_counts = torch.empty(pair_count, dtype=torch.int32)
        self.converged = torch.zeros(pair_count, dtype=torch.bool)
        # The pairs that are not finished, and their values at the scales `nodes` / `steps`.
        self.pending = torch.arange(pair_count)
        self.nodes: list[int] = []
        self.integrands = self.scores.new_empty(pair_count, 0, replay.width)
        self.probabilities = torch.empty(pair_count, 0)

    def sum_steps(self, tolerance: float) -> None:
        """Compute the paper's sum in rounds. The pairs that have not converged stay pending."""
        rounds = quadrature.rounds(self.steps, tolerance > 0 and self.is_smooth)
        order = [node for added in rounds for node in added]
        rows_worth_a_pass = self.replay.model.pass_tokens / self.replay.runner.fork_cost
        for node_count in accumulate(map(len, rounds)):
            if len(self.nodes) < node_count:
                # Where a pass costs more than the later rounds' rows, they are run in case of need.
                run_ahead = len(self.pending) * (self.steps - node_count) <= rows_worth_a_pass
                self._evaluate_nodes(order[len(self.nodes) : None if run_ahead else node_count])
            nodes = order[:node_count]
            weights = torch.from_numpy(quadrature.weights(nodes, self.steps)).to(self.scores)
            estimate, indicator = (weights @ self.integrands[:, :node_count]).unbind(1)
            self.scores[self.pending] = require_finite(estimate, "attributions")
            self.node_counts[self.pending] = node_count
            # In float64: the squares of tiny attributions would underflow.
            norms = estimate.double().norm(dim=1)
            is_smooth = (indicator.double().norm(dim=1) <= tolerance * norms).cpu()
            errors = self._compute_errors(nodes, estimate)
            queries = self.pairs[self.pending, 0]
            converged = is_smooth & self.bounds.check_errors(queries, errors * is_smooth)
            self.converged[self.pending] = converged
            self.pending = self.pending[~converged]
            self.integrands = self.integrands[~converged.to(self.integrands.device)]
            self.probabilities = self.probabilities[~converged]
            if not len(self.pending):
                return

    def refine_pending(self) -> None:
        """Replace the sums of the pending pairs by adaptive integrals."""
        derivatives = self.integrands.sum(2).double().cpu().numpy()
        integral_bytes = 4 * self.replay.width * (self.steps + MAX_EXTRA_NODES)
        group_size = max(batch_bytes(self.scores.device) // (4 * integral_bytes), 1)
        for rows in batched(range(len(self.pending)), group_size):
            integrals = [
                AdaptiveIntegral(
                    query=query,
                    layer=layer,
                    error_bound=float(self.bounds.values[query]),
                    max_degree=_SPLINE_DEGREE if self.is_smooth else 1,
                    scales=np.array(self.nodes) / self.steps,
                    probabilities=self.probabilities[row].double().numpy(),
                    derivatives=derivatives[row],
                    integrands=[self.integrands[row]],
                )
                for row in rows
                for query, layer in [self.pairs[self.pending[row]].tolist()]
            ]
            refine_integrals(self.replay, integrals)
            for pair, integral in zip(self.pending[list(rows)].tolist(), integrals, strict=True):
                self.scores[pair] = integral.compute_scores()
                self.node_counts[pair] = len(integral.scales)
                self.converged[pair] = integral.converged

    def _evaluate_nodes(self, nodes: list[int]) -> None:
        query, layer = self.pairs[self.pending].repeat_interleave(len(nodes), 0).T
        scale = (torch.tensor(nodes) / self.steps).repeat(len(self.pending))
        integrands, probabilities = self.replay.evaluate(query, layer, scale)
        integrands = integrands.unflatten(0, (-1, len(nodes)))
        probabilities = probabilities.cpu().view(-1, len(nodes))
        if self.nodes:
            integrands = torch.cat([self.integrands, integrands], 1)
        else:
            clean = probabilities[:: len(self.layers), nodes.index(self.steps)]
            self.bounds = ErrorBounds(self.replay, self.layers, clean)
        self.integrands = integrands
        self.probabilities = torch.cat([self.probabilities, probabilities], 1)
        self.nodes += nodes

    def _compute_errors(self, nodes: list[int], estimate: Tensor) -> Tensor:
        """Return [pending]: the intervals' summed error, or the completeness gap if larger."""
        changes = self.bounds.changes.flatten()[self.pending]
        ascending = self.probabilities[:, np.argsort(nodes).tolist()]
        interval_changes = ascending.diff(prepend=(ascending[:, -1] - changes)[:, None])
        weights = torch.from_numpy(quadrature.compute_interval_weights(nodes, self.steps))
        derivatives = self.integrands[:, : len(nodes)].sum(2).cpu()
        summed_error = (derivatives @ weights.T.float() - interval_changes).abs().sum(1)
        return summed_error.maximum((estimate.sum(1).cpu() - changes).abs())


def _queries(prompt: Prompt, words: Words, positions: Sequence[int]) -> list[tuple[Line, int]]:
    lines = prompt.lines(words, positions)
    return [(line, n) for line in lines for n in positions if n in line.slots]

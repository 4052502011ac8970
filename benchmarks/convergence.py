"""Compare the default attributions with converged integrals, on each layer that is refined.

python -m benchmarks.convergence HuggingFaceTB/SmolLM2-360M --words 10

The reference shares no node and no quadrature rule with the library. It bisects Gauss-Legendre
panels until each one's integral matches its change in probability, to two tolerances.
"""

import argparse
import time

import numpy as np
import pandas as pd
import torch

from benchmarks.words import fresh_words
from spellscope import Scope
from spellscope.analysis.consensus import top_sets
from spellscope.config import NeuronSettings
from spellscope.measure import attribute
from spellscope.models.replay import Replay

POSITIONS = [1, 2, 3, 4, 5]
SETTINGS = NeuronSettings()
# Of one panel's error, as shares of the query's largest change in probability.
COARSE_TOLERANCE, FINE_TOLERANCE = 5e-3, 5e-4
INITIAL_PANELS, PANEL_NODES, MAX_BISECTIONS = 16, 8, 8


def integrate_by_panels(replay, query, layer, largest_change):
    """Return the coarse and the fine integral [2, neurons], and the number of nodes."""
    nodes, weights = (torch.tensor(a) for a in np.polynomial.legendre.leggauss(PANEL_NODES))

    def build_requests(scales):
        indices = torch.ones(scales.numel(), dtype=torch.long)
        return query * indices, layer * indices, scales.flatten().float()

    starts = torch.arange(INITIAL_PANELS) / INITIAL_PANELS
    coarse_done = torch.zeros(INITIAL_PANELS, dtype=torch.bool)
    totals, node_count = torch.zeros(2, replay.width, dtype=torch.float64), 0
    for level in range(MAX_BISECTIONS + 1):
        width = 1 / (INITIAL_PANELS * 2**level)
        scales = starts[:, None] + width * (nodes + 1) / 2
        integrands = replay.evaluate(*build_requests(scales))[0].cpu().double()
        integrals = width / 2 * weights @ integrands.unflatten(0, scales.shape)
        edges, index = torch.stack([starts, starts + width], 1).unique(return_inverse=True)
        changes = replay.probabilities(*build_requests(edges)).cpu()[index].diff()[:, 0]
        errors = (integrals.sum(1) - changes).abs() / largest_change
        errors *= level < MAX_BISECTIONS
        totals[0] += integrals[~coarse_done & (errors <= COARSE_TOLERANCE)].sum(0)
        totals[1] += integrals[errors <= FINE_TOLERANCE].sum(0)
        node_count += scales.numel()
        bisected = errors > FINE_TOLERANCE
        if not bisected.any():
            break
        coarse_done = (coarse_done | (errors <= COARSE_TOLERANCE))[bisected].repeat(2)
        starts = torch.cat([starts[bisected], starts[bisected] + width / 2])
    return totals.float(), node_count


def get_membership(scores):
    """Return [queries, layers, neurons]: whether each neuron is in its query's top 1%."""
    top = top_sets(scores.flatten(1).numpy(), SETTINGS.top_fraction)
    members = np.zeros(scores.flatten(1).shape, bool)
    np.put_along_axis(members, top, True, 1)
    return members.reshape(scores.shape)


def compare_with_reference(scores, reference, refined):
    """Return a row for each refined layer, with the share of top neurons that both have."""
    actual, expected = get_membership(scores), get_membership(reference)
    errors = ((scores - reference).norm(dim=2) / reference.norm(dim=2)).numpy()
    rows = []
    for index in np.flatnonzero(refined.any(0)):
        cells = refined[:, index], index
        size = np.maximum(actual[cells].sum(1), expected[cells].sum(1)).sum()
        shared = (actual[cells] & expected[cells]).sum()
        agreement = shared / size if size else 1.0
        rows.append((index + 1, cells[0].sum(), size, agreement, errors[cells].max()))
    whole = (actual & expected).sum((1, 2)) / expected.sum((1, 2))
    table = pd.DataFrame(rows, columns=["layer", "queries", "neurons", "agreement", "worst error"])
    return table, whole


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--words", type=int, default=10)
    args = parser.parse_args()
    scope = Scope.load(args.model, dtype="float32")
    words = scope.tokens(fresh_words(scope, args.words), neurons=True)
    started = time.monotonic()
    result = attribute(
        scope.model, scope.prompt, words, scope.layers, POSITIONS, tolerance=SETTINGS.tolerance
    )
    seconds = time.monotonic() - started
    refined = (result.steps > SETTINGS.steps).numpy()
    # A node costs one pass through the blocks from its layer on.
    costs = (result.steps - 1) * torch.arange(scope.model.depth, 0, -1)
    extra = (result.steps - SETTINGS.steps).clamp(min=0) * torch.arange(scope.model.depth, 0, -1)
    print(
        f"{seconds:.0f} s. Refined {refined.sum()} of {refined.size} integrals, with "
        f"{result.steps[refined].float().mean():.0f} nodes on average and {result.steps.max()} at "
        f"most: {extra.sum() / costs.sum():.0%} of the block passes. "
        f"Excluded: {(~result.converged).sum()}.",
        flush=True,
    )

    lines = {line.word: line for line in scope.prompt.lines(words)}
    coarse, fine, paper = (result.scores.clone() for _ in range(3))
    node_counts, gaps = [], []
    paper_scales = torch.arange(1, SETTINGS.steps + 1) / SETTINGS.steps
    for row, index in np.argwhere(refined).tolist():
        word, position = result.queries[row]
        replay = Replay(scope.model, scope.prompt.prefix, [(lines[word], position)])
        largest = result.changes[row].abs().max()
        (coarse[row, index], fine[row, index]), count = integrate_by_panels(
            replay, 0, index + 1, largest
        )
        zeros = torch.zeros(SETTINGS.steps, dtype=torch.long)
        paper[row, index] = replay.evaluate(zeros, zeros + index + 1, paper_scales)[0].mean(0)
        node_counts.append(count)
        gaps.append(float((fine[row, index].sum() - result.changes[row, index]).abs() / largest))
    print(f"Reference: {np.mean(node_counts):.0f} nodes on average, largest gap {max(gaps):.2%}.")
    candidates = {"reference, coarse": coarse, "paper's sum": paper, "default": result.scores}
    for name, scores in candidates.items():
        table, whole = compare_with_reference(scores, fine, refined)
        print(f"\n{name}: whole top 1% agrees {whole.mean():.2%}, at worst {whole.min():.2%}")
        print(table.to_string(index=False, float_format="%.4f"))
    if table.agreement.min() < 0.99:
        raise SystemExit("The default agrees less than 99% in a refined layer.")


if __name__ == "__main__":
    main()

"""How two runs differ, on the words that both have. Each word is resampled for both at once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from spellscope.analysis.intervals import MIN_WORDS, RESAMPLES, Estimate, draws, resampled_means
from spellscope.analysis.results import Results
from spellscope.analysis.tables import WHOLE_WORD

TOP_HEADS = 8

# From word weights [resamples, words] to set membership [resamples, candidates].
type SetSelector = Callable[[np.ndarray], np.ndarray]


class Difference(NamedTuple):
    measure: str
    estimate: Estimate
    word_count: int
    noise_floor: float | None = None  # the same measure within one run, between disjoint words


def _shared(first: pd.DataFrame, second: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return first[keys].drop_duplicates().merge(second[keys].drop_duplicates())


def _accuracy(run: Results, base: Results) -> Iterator[Difference]:
    for name, column in (("Words right", "free"), ("Letters right (forced)", "forced")):
        tables = [own.spelled(column) for own in (run, base)]
        tables = [t[(t.position == WHOLE_WORD) == (column == "free")] for t in tables]
        keys = [key for key in ("word", "question", "position") if all(key in t for t in tables)]
        if len(both := _shared(tables[0], tables[1], keys)):
            ours, theirs = (
                resampled_means(t.merge(both).assign(all=0), ["all"], "correct", base.seed)[0]
                for t in tables
            )
            yield Difference(name, Estimate.of((ours - theirs).to_numpy()), both.word.nunique())


def _breakthrough(run: Results, base: Results) -> Iterator[Difference]:
    first = [("layer", "==", 0)]
    ours, theirs = (own.table("probe_words", filters=first) for own in (run, base))
    both = _shared(ours, theirs, ["word", "position"])
    a, b = (own.restricted(both).jump if len(both) else None for own in (run, base))
    if a and b and a.clear and b.clear:
        depths = a.layers / run.depth - b.layers / base.depth
        yield Difference("Breakthrough depth", Estimate.of(depths), both.word.nunique())


def _compute_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return 1 - Jaccard, from membership [resamples, candidates]. Two empty sets are equal."""
    return (first ^ second).sum(1) / np.maximum((first | second).sum(1), 1)


def _widen_to_value(samples: np.ndarray) -> Estimate:
    """Return an interval that holds the value, which resampling a set distance tends to bias."""
    value, low, high = Estimate.of(samples)
    return Estimate(value, min(low, value), max(high, value))


def _compare_sets(
    name: str, selectors: Sequence[SetSelector], words: list[str], seed: int
) -> Iterator[Difference]:
    """Yield two runs' distance on the same words, and their distance above the noise floor.

    The floor is the distance within a run, between two random halves of the words. It is
    subtracted from the distance across the runs between the same halves.
    """
    weights = draws(words, seed).astype(float)
    generator = np.random.default_rng(seed)
    alternating = np.tile(np.arange(len(words)) % 2 == 0, (RESAMPLES, 1))
    in_first_half = generator.permuted(alternating, axis=1)

    def compare_halves(word_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        run_a, run_b, base_a, base_b = (
            select(word_weights * half)
            for select in selectors
            for half in (in_first_half, ~in_first_half)
        )
        within = (_compute_distance(run_a, run_b) + _compute_distance(base_a, base_b)) / 2
        across = (_compute_distance(run_a, base_b) + _compute_distance(base_a, run_b)) / 2
        return within, across - within

    floors, excesses = compare_halves(weights[0])
    distances = _compute_distance(*(select(weights) for select in selectors))
    yield Difference(f"{name} not shared", _widen_to_value(distances), len(words), floors.mean())
    samples = np.concatenate([[excesses.mean()], compare_halves(weights[1:])[1]])
    yield Difference(
        f"{name} not shared, above the noise floor", _widen_to_value(samples), len(words)
    )


def _to_matrices(tables: Sequence[pd.DataFrame], words: list[str], by: list[str]) -> np.ndarray:
    """Return [tables, words, groups]: the sum of `value`, which is 0 where a row is absent."""
    joined = pd.concat(dict(enumerate(tables)), names=["side"]).reset_index(level=0)
    joined = joined[joined.word.isin(words)]
    if joined.empty:
        return np.zeros((len(tables), len(words), 0))
    sums = joined.pivot_table("value", ["side", "word"], by, "sum", fill_value=0)
    sums = sums.reindex(list(product(range(len(tables)), words)), fill_value=0)
    return sums.to_numpy(float).reshape(len(tables), len(words), -1)


def _neurons(run: Results, base: Results) -> Iterator[Difference]:
    runs = run, base
    positions = sorted(set(run.positions) & set(base.positions))
    item_counts = {n: [side.count_attributed(n) for side in runs] for n in positions}
    shared = {n: set(a.index) & set(b.index) for n, (a, b) in item_counts.items()}
    # The table leaves out neurons that could reach the consensus only in a smaller subset.
    if not positions or any(
        len(shared[n]) < max(MIN_WORDS, *(len(counts) / 3 for counts in item_counts[n]))
        for n in positions
    ):
        return
    words = sorted(shared[positions[0]])
    tables = [side.table("neuron_words").assign(value=1) for side in runs]
    members = {
        n: _to_matrices([t[t.position == n] for t in tables], words, ["layer", "neuron"])
        for n in positions
    }

    def create_selector(side: int) -> SetSelector:
        def select(weights: np.ndarray) -> np.ndarray:
            shares = []
            for n in positions:
                counts = item_counts[n][side].reindex(words, fill_value=0).to_numpy(float)
                shares.append(weights @ members[n][side] / np.maximum(weights @ counts, 1)[:, None])
            return np.hstack(shares) >= runs[side].settings["neurons"]["consensus"]

        return select

    yield from _compare_sets(
        "Knowledge neurons", [create_selector(0), create_selector(1)], words, base.seed
    )


def _select_top_heads(estimates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (weights @ estimates).argsort(1, kind="stable").argsort(1) < TOP_HEADS


def _heads(run: Results, base: Results) -> Iterator[Difference]:
    tables = [own.table("head_words").rename(columns={"estimate": "value"}) for own in (run, base)]
    if words := sorted(set(tables[0].word) & set(tables[1].word)):
        matrices = _to_matrices(tables, words, ["layer", "head"])
        selectors = [partial(_select_top_heads, estimates) for estimates in matrices]
        yield from _compare_sets(f"Top {TOP_HEADS} heads", selectors, words, base.seed)


def differences(run: Results, base: Results) -> list[Difference]:
    """`run` less `base`, in every measure for which they share enough words.

    Neurons and heads are compared only between models of one shape.
    """

    def both(stage: str) -> bool:
        return run.has(stage) and base.has(stage)

    rows: list[Difference] = []
    if both("spelling"):
        rows += _accuracy(run, base)
    if both("probes"):
        rows += _breakthrough(run, base)
    if run.shape and base.shape:
        if both("neuron_words") and run.shape.units == base.shape.units:
            rows += _neurons(run, base)
        if both("heads") and run.shape.heads == base.shape.heads:
            rows += _heads(run, base)
    return [row for row in rows if row.word_count >= MIN_WORDS]


def pairs(runs: Sequence[Results], baseline: str) -> Iterator[tuple[str, Results, Results]]:
    """Each model against the baseline, then each model's tasks against its first like one."""
    bases = {run.task: run for run in runs if run.model == baseline}
    others = [run for run in runs if run.model != baseline and run.task in bases]
    yield from ((run.model, run, bases[run.task]) for run in others)
    firsts: dict[tuple[str, str], Results] = {}
    for run in (run for run in runs if run.summary["stages"]):
        alike = "letters" if run.form.spells else run.form.task.form
        if (first := firsts.setdefault((run.model, alike), run)) is not run:
            yield f"{run.model}/{run.task}", run, first

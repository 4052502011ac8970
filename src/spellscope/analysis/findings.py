"""A verdict on each of the paper's claims, by a rule that is fixed in advance."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from spellscope.analysis.breakthrough import MIN_DIP, deepest_dip, peak_layers
from spellscope.analysis.compounding import compute_slopes, describe_compounding
from spellscope.analysis.damage import telling_size
from spellscope.analysis.evidence import (
    Lack,
    Undecidable,
    require_attributions,
    require_sample,
    require_speller,
    require_stages,
    too_few_for_a_breakthrough,
)
from spellscope.analysis.intervals import Estimate, resampled_means
from spellscope.analysis.results import Results
from spellscope.analysis.tables import WHOLE_WORD

Verdict = Literal["supported", "contradicted"] | Lack

_SAME_LAYER = 1.5  # layers that are at most one apart
_MIN_LETTERS = 5


class Finding(NamedTuple):
    verdict: Verdict
    evidence: str


def _judge(evidence: str, *margins: np.ndarray) -> Finding:
    """Supported if every margin's interval is above 0, contradicted if any is below it."""
    estimates = [Estimate.of(np.asarray(margin, float)) for margin in margins]
    if any(estimate.high < 0 for estimate in estimates):
        return Finding("contradicted", evidence)
    return Finding("supported" if all(e.low > 0 for e in estimates) else "inconclusive", evidence)


def _points(samples: np.ndarray) -> str:
    return Estimate.of(100 * np.asarray(samples)).format("+.1f")


def _whole(samples: np.ndarray) -> str:
    return Estimate.of(np.asarray(samples)).format(".0f")


def _split(table: pd.DataFrame, first_late: int) -> tuple[np.ndarray, np.ndarray]:
    """The means of the columns (positions) before `first_late`, and from it on."""
    early, late = table.loc[:, : first_late - 1], table.loc[:, first_late:]
    if early.empty or late.empty:
        raise Undecidable(
            "not run", f"needs a position below {first_late} and one from {first_late} on"
        )
    return early.mean(axis=1).to_numpy(), late.mean(axis=1).to_numpy()


def _breakthrough(results: Results) -> np.ndarray:
    require_stages(results, "probes")
    if results.jump is None:
        raise Undecidable("not run", "needs a position from 2 on, and two layers")
    require_sample(results.table("probe_words", filters=[("layer", "==", 0)]), "the probes")
    if not results.jump.clear:
        lack: Lack = "too few words" if too_few_for_a_breakthrough(results) else "inconclusive"
        raise Undecidable(lack, f"no clear breakthrough in task {results.task}")
    return results.jump.layers


def embedding(results: Results, _: Results | None) -> Finding:
    probe = results.get_embedding_words()
    if "majority_correct" not in probe:
        require_stages(results, "controls")
    if results.form.task.kind == "reverse":
        raise Undecidable("does not apply", "position 1 is the word's last letter here")
    if "tokens" in (words := results.table("dataset")):  # layer 0 has only a word's last token
        probe = probe[probe.word.isin(words.word[words.tokens == 1])]
    if probe.empty:
        raise Undecidable("does not apply", "no word is a single token")
    require_sample(probe, "the probes")
    leads = probe.assign(lead=probe.correct.astype(int) - probe.majority_correct.astype(int))
    first, later = _split(resampled_means(leads, ["position"], "lead", results.seed), 2)
    if not Estimate.of(first).low > 0:
        require_speller(results)  # an untrained model's embedding contradicts nothing
    evidence = (
        f"lead over the majority letter: {_points(first)} points at N = 1, {_points(later)} later"
    )
    return _judge(evidence, first, first - 2 * later)


def position(results: Results, _: Results | None) -> Finding:
    slopes = compute_slopes(results)
    evidence = (
        f"slope {_points(slopes.free)} points per position, and {_points(slopes.forced)} "
        "teacher-forced"
    )
    if compounding := describe_compounding(slopes):
        evidence += f"; {compounding}"
    return _judge(evidence, -slopes.free)


def shape(results: Results, _: Results | None) -> Finding:
    layers = _breakthrough(results)
    assert results.probe_curve is not None and results.jump is not None
    gain = Estimate(*(100 * number for number in results.jump.gain)).format("+.1f")
    evidence = f"gain of {gain} points at layer {_whole(layers)}"
    if (dip := deepest_dip(results.probe_curve, int(layers[0]))) is None:
        return Finding("contradicted", f"{evidence}, too early for a dip")
    peak, trough, fall = dip
    depth = Estimate(*(100 * number for number in fall)).format(".1f")
    fell = f"after a fall of {depth} from layer {peak} to {trough}"
    evidence += f", {fell if fall.value > 0 else 'with no fall after an early layer'}"
    if fall.low > MIN_DIP:
        return Finding("supported", evidence)
    return Finding("contradicted" if fall.high < MIN_DIP else "inconclusive", evidence)


def first_neurons(results: Results, _: Results | None) -> Finding:
    require_attributions(results)
    counts = results.table("neuron_resamples").pivot(
        index=["resample", "position"], columns="layer", values="neurons"
    )
    totals = counts.sum(axis=1).unstack("position")
    first, later = _split(totals, 2)
    if not first[0] and not later[0]:
        raise Undecidable("inconclusive", "no knowledge neurons")
    evidence = f"{_whole(first)} neurons against a mean of {_whole(later)}"
    # Where layers tie for the most neurons, the peak is their mean.
    tallest = counts.eq(counts.max(axis=1), axis=0) & (counts > 0)
    peaks = (tallest @ counts.columns.to_numpy() / tallest.sum(axis=1)).unstack("position")
    early, late = _split(peaks, 2)
    if np.isnan((late - early)[0]) or np.isnan(late - early)[1:].mean() > 0.5:
        return _judge(f"{evidence}; too few to place a peak", first - later, 0 * first)
    evidence += f"; peak at layer {_whole(early)} against {_whole(late)}"
    return _judge(evidence, first - later, late - early - 0.5)


def ablation(results: Results, _: Results | None) -> Finding:
    words = results.table("ablation_words")
    if not words.attrs["held_out"]:
        raise Undecidable("too few words", "every word was used to choose the neurons")
    require_sample(words, "the ablation")
    require_attributions(results)
    letters, evidence = words[words.position != WHOLE_WORD], ""
    sets, most = ["neurons", "ablated_position"], results.settings["ablation"]["neurons"]
    if results.has("ablation_curve"):
        curve = results.table("ablation_curve")
    else:
        curve = (
            letters.groupby(sets, as_index=False)
            .agg(accuracy=("correct", "mean"))
            .assign(size=most)
        )
    if (size := telling_size(curve)) is None:
        raise Undecidable("inconclusive", "every top set takes accuracy to the floor")
    if size < most:
        letters = results.table("ablation_curve_words").query(f"size in (0, {size})")
        evidence = f"every set of {most} takes accuracy to the floor; with {size} neurons, "
    scores = resampled_means(letters, sets, "correct", results.seed)
    early, late = _split(scores["top"] - scores["none"], 3)
    evidence += (
        f"a change of {_points(late)} points for N ≥ 3, {_points(early)} for N ≤ 2 "
        f"(on the same words, {_points(late - early)} apart)"
    )
    if "random" in scores:
        evidence += f", {_points((scores['random'] - scores['none']).mean(axis=1))} at random"
    return _judge(evidence, early - late)


def attention(results: Results, _: Results | None) -> Finding:
    if not results.applies("attention"):
        return Finding("does not apply", "the model has no attention")
    require_sample(results.table("attention_words"), "the attention stage")
    peaks, layers = peak_layers(results.attention_curve), _breakthrough(results)
    evidence = f"peak at layer {_whole(peaks)}, breakthrough at {_whole(layers)}"
    return _judge(evidence, _SAME_LAYER - np.abs(peaks - layers))


def slash(results: Results, other: Results | None) -> Finding:
    if other is None:
        raise Undecidable("not run", "needs a task with the separator /")
    ours, theirs = _breakthrough(results), _breakthrough(other)
    evidence = f"layer {_whole(theirs)} with slashes, {_whole(ours)} without"
    return _judge(evidence, _SAME_LAYER - np.abs(ours - theirs))


def alphabet(results: Results, _: Results | None) -> Finding:
    require_attributions(results)
    table = results.table("alphabet_neurons")
    if (common := table[~table.few].letter.nunique()) < _MIN_LETTERS:
        raise Undecidable(
            "too few words", f"needs enough examples of {_MIN_LETTERS} letters, and has {common}"
        )
    table = table[~table.few & (table.neurons > 0)]
    if table.letter.nunique() < _MIN_LETTERS:
        raise Undecidable("inconclusive", f"fewer than {_MIN_LETTERS} letters have any neuron")
    # Letters are resampled here, as words are elsewhere.
    late = table.neurons * (table.layer > 0.75 * results.depth)
    sums = table.assign(late=late).groupby("letter")[["late", "neurons"]].sum()
    shares = pd.DataFrame({"word": sums.index, "all": 0, "late": sums.late / sums.neurons})
    share = resampled_means(shares, ["all"], "late", results.seed)[0].to_numpy()
    evidence = (
        f"{Estimate.of(100 * share).format('.0f')}% in the last quarter, over {len(sums)} letters"
    )
    return _judge(evidence, share - 0.5)


class Claim(NamedTuple):
    text: str
    figure: str
    rule: str
    test: Callable[[Results, Results | None], Finding]
    stages: tuple[str, ...]
    tolerance: str = ""

    def judge(self, results: Results, with_slashes: Results | None = None) -> Finding:
        try:
            if not results.form.spells and self.test is not attention:
                raise Undecidable(
                    "does not apply", "it is about letters, and the task is a question"
                )
            if self.test is slash and not results.has_papers_wording(" "):
                raise Undecidable("does not apply", "it is judged on the task with spaces")
            require_stages(results, *self.stages)
            if self.test is not embedding:
                require_speller(results)
            return self.test(results, with_slashes)
        except Undecidable as lack:
            return Finding(lack.verdict, str(lack))


CLAIMS = (
    Claim(
        "The embedding knows the first letter and little beyond",
        "embedding_probes",
        "On words of one token, the probe's lead over the majority letter at N = 1 is positive, "
        "and more than twice its mean lead at later positions.",
        embedding,
        ("probes",),
    ),
    Claim(
        "Accuracy falls with position",
        "spelling",
        "The least-squares slope of free accuracy against N is negative.",
        position,
        ("spelling",),
    ),
    Claim(
        "An early peak, a dip, then a breakthrough",
        "layer_probes",
        "There is a clear breakthrough. Before it, accuracy over N ≥ 2 falls by more than "
        f"{100 * MIN_DIP:.0f} points from a peak in the first half of the layers that precede it. "
        "Contradicted if any such fall is surely smaller.",
        shape,
        ("probes",),
        f"a dip of over {100 * MIN_DIP:.0f} points",
    ),
    Claim(
        "N = 1 neurons peak earlier and are more numerous",
        "neuron_layers",
        "N = 1 has more knowledge neurons than the mean of later positions, and its fullest layer "
        "is more than half a layer before theirs.",
        first_neurons,
        ("neurons",),
        "over half a layer earlier",
    ),
    Claim(
        "Ablating N ≥ 3 neurons hurts more",
        "ablation",
        "Letter accuracy on held-out words falls more for the neurons of N ≥ 3 than of N ≤ 2. "
        "If every set takes it to the floor, the largest size that does not is compared.",
        ablation,
        ("ablation",),
    ),
    Claim(
        "Attention peaks at the breakthrough",
        "attention",
        "The attention peak is within one layer of a clear breakthrough.",
        attention,
        ("attention", "probes"),
        "±1 layer",
    ),
    Claim(
        "The slash format breaks through at the same layer",
        "layer_probes",
        "Both formats have a clear breakthrough, within one layer of each other.",
        slash,
        ("probes",),
        "±1 layer",
    ),
    Claim(
        "Alphabet neurons sit late",
        "alphabet_neurons",
        "On average over letters with enough examples, more than half of a letter's neurons are "
        "in the last quarter of the layers.",
        alphabet,
        ("neurons",),
        "over half in the last quarter",
    ),
)

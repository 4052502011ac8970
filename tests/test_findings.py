"""Each statistic and verdict: it must fire on planted data, and must not on null data."""

import copy

import numpy as np
import pandas as pd
import pytest
import tiny

from spellscope.analysis import consensus, findings, intervals, overlap
from spellscope.analysis.results import Results
from spellscope.measure.causal import intervene
from spellscope.models.model import Model
from spellscope.steps import STAGES

DEPTH, POSITIONS = 12, [1, 2, 3, 4, 5]
WORDS = [f"w{number:04}" for number in range(600)]


class Planted(Results):
    """Results whose tables are given. Unless they say otherwise, the model can spell."""

    def __init__(self, stages=STAGES, **tables):
        settings = {"model": {"name": "m"}, "task": {"name": "t"}, "probes": {"controls": True}}
        settings |= {"positions": POSITIONS, "seed": 0, "ablation": {"neurons": 100}}
        settings |= {"dataset": {"alphabet": "english"}, "neurons": {"words": 80}}
        summary = {"format_version": 1, "settings": settings, "layers": DEPTH, "stages": stages}
        summary["keys"] = {f"{name}.parquet": "" for name in tables}
        super().__init__("", summary)
        controls = outcomes(lambda t: 0.05, 9, control=["prefix", "majority"])
        self.tables = {"spelling": spelled(lambda t: 0.8), "probe_control_words": controls}
        self.tables |= {
            "dataset": pd.DataFrame({"word": WORDS, "tokens": 1, "used": True})
        } | tables

    def table(self, name, filters=()):
        table = self.tables[name]
        for column, _, value in filters:
            table = table[table[column] == value]
        return table


def spelled(chance, seed=0, words=WORDS):
    right = outcomes(chance, seed, word=words).correct.to_numpy().reshape(len(words), -1).tolist()
    return pd.DataFrame({"word": words, "free": right, "forced": right, "correct": False})


def outcomes(chance, seed=0, **axes):
    """A row for each word and each combination of `axes`, right with probability `chance`."""
    axes = {"word": WORDS, "position": POSITIONS, **axes}
    table = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
    return table.assign(correct=np.random.default_rng(seed).random(len(table)) < chance(table))


def probes(curve, seed=0):
    return outcomes(lambda t: np.array(curve)[t.layer], seed, layer=range(DEPTH + 1))


def step(layer):
    return [0.3] * layer + [0.7] * (DEPTH + 1 - layer)


def verdict(test, results, other=None):
    return (
        next(claim for claim in findings.CLAIMS if claim.test is test).judge(results, other).verdict
    )


def test_a_planted_breakthrough_is_found():
    curve = [0.0, 0.9, *step(7)[2:]]  # the step from the embedding does not count
    jump = Planted(probe_words=probes(curve)).jump
    assert jump.layer == 7 and set(jump.layers) == {7}
    assert jump.gain.low < 0.4 < jump.gain.high


def test_climbing_to_the_prefix_floor_is_no_breakthrough():
    words = probes([0.1, 0.1, *[0.4] * 5, *[0.55] * 6])
    prefix = outcomes(lambda t: 0.4, 1, control=["prefix"])
    assert Planted(probe_words=words).jump.layer == 2
    assert Planted(probe_words=words, probe_control_words=prefix).jump.layer == 7


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("curve", [[0.4] * 13, np.linspace(0.1, 0.95, 13)], ids=["flat", "ramp"])
def test_noise_and_a_steady_climb_are_no_breakthrough(curve, seed):
    assert Planted(probe_words=probes(curve, seed)).jump.layer is None


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([0.3, 0.3, 0.5, 0.5, 0.4, 0.3, 0.3] + [0.8] * 6, "supported"),
        (step(7), "inconclusive"),
        ([0.2, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.4, 0.4] + [0.9] * 3, "inconclusive"),  # late
        ([0.4] * 13, "inconclusive"),
        ([0.1, 0.1, 0.15, 0.2, 0.25, 0.3] + [0.9] * 7, "contradicted"),
    ],
)
def test_shape(curve, expected):
    assert verdict(findings.shape, Planted(probe_words=probes(curve))) == expected


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [(0.9, 0.2, "supported"), (0.1, 0.1, "inconclusive"), (0.9, 0.9, "contradicted")],
)
def test_embedding(first, later, expected):
    results = Planted(
        probe_words=outcomes(lambda t: np.where(t.position == 1, first, later), layer=[0]),
        probe_control_words=outcomes(lambda t: 0.1, 1, control=["majority", "prefix"]),
    )
    assert verdict(findings.embedding, results) == expected


@pytest.mark.parametrize(
    ("slope", "expected"), [(-0.05, "supported"), (0, "inconclusive"), (0.05, "contradicted")]
)
def test_position(slope, expected):
    results = Planted(spelling=spelled(lambda t: 0.5 + slope * t.position))
    assert verdict(findings.position, results) == expected


def top_sets(planted, seed):
    """Top sets of 20 among 12 × 50 neurons, in which each `planted` one is nearly always."""
    random = np.random.default_rng(seed)
    scores = random.random((80, DEPTH * 50))
    scores[:, planted] += random.random((80, len(planted))) < 0.95
    return consensus.top_sets(scores, 20 / 600)


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        (range(200, 210), range(550, 553), "supported"),
        (range(550, 560), range(550, 553), "contradicted"),
        (range(200, 203), range(550, 560), "contradicted"),
        (range(200, 210), [], "inconclusive"),
        ([], [], "inconclusive"),
    ],
)
def test_first_neurons(first, later, expected):
    tops = {n: top_sets(list(first if n == 1 else later), n) for n in POSITIONS}
    draws = dict.fromkeys(POSITIONS, intervals.draws(WORDS[:80], 0))
    table = consensus.resampled_counts(tops, draws, (DEPTH, 50), 0.75)
    assert table.query("resample == 0 & position == 1").neurons.sum() == len(first)
    assert verdict(findings.first_neurons, Planted(neuron_resamples=table)) == expected


@pytest.mark.parametrize(
    ("planted", "expected"),
    [([560, 590], "supported"), ([], "inconclusive"), ([10, 60], "contradicted")],
)
def test_alphabet(planted, expected):
    top = np.concatenate([top_sets([n + letter for n in planted], letter) for letter in range(5)])
    letters = [*np.repeat(list("abcde"), 80)[:-1], "z"]
    table = consensus.alphabet_neurons(top, letters, (DEPTH, 50), 0.75, 10)
    assert set(table.letter[table.few]) == {"z"}
    assert verdict(findings.alphabet, Planted(alphabet_neurons=table)) == expected


@pytest.mark.parametrize(
    ("early", "late", "held_out", "expected"),
    [
        (0.05, 0.2, True, "supported"),
        (0.1, 0.1, True, "inconclusive"),
        (0.2, 0.05, True, "contradicted"),
        (0.05, 0.2, False, "too few words"),
        (0.79, 0.8, True, "inconclusive"),  # both at the floor
    ],
)
def test_ablation(early, late, held_out, expected):
    def chance(table):
        return 0.8 - (table.neurons == "top") * np.where(table.ablated_position < 3, early, late)

    words = outcomes(chance, ablated_position=POSITIONS, neurons=["none", "top", "random"])
    words.attrs["held_out"] = held_out
    assert verdict(findings.ablation, Planted(ablation_words=words)) == expected


@pytest.mark.parametrize(
    ("peak", "expected"), [(8, "supported"), (None, "inconclusive"), (3, "contradicted")]
)
def test_attention(peak, expected):
    words = outcomes(lambda t: 0.2 + 0.2 * (t.layer == peak), 2, layer=range(1, DEPTH + 1))
    results = Planted(
        probe_words=probes(step(7)), attention_words=words.assign(weight=words.correct)
    )
    assert verdict(findings.attention, results) == expected


@pytest.mark.parametrize(
    ("curve", "expected"),
    [(step(7), "supported"), ([0.4] * 13, "inconclusive"), (step(10), "contradicted")],
)
def test_slash(curve, expected):
    ours, theirs = Planted(probe_words=probes(step(7))), Planted(probe_words=probes(curve, 1))
    assert verdict(findings.slash, ours, theirs) == expected


def test_ablations_are_compared_at_the_largest_size_that_leaves_something():
    def chance(table):
        harm = np.select([table["size"] == 100, table.ablated_position > 2], [0.8, 0.4], 0.1)
        return 0.8 - (table.neurons == "top") * harm * (table["size"] > 3)

    every = outcomes(
        chance, ablated_position=POSITIONS, neurons=["none", "top"], size=[0, 3, 30, 100]
    )
    every = every[(every.neurons == "none") == (every["size"] == 0)]
    curve = intervals.accuracy(every, ["ablated_position", "neurons", "size"])
    words = every[every["size"].isin([0, 100])]
    words.attrs["held_out"] = True
    results = Planted(ablation_words=words, ablation_curve=curve, ablation_curve_words=every)
    (claim,) = (claim for claim in findings.CLAIMS if claim.test is findings.ablation)
    assert claim.judge(results).verdict == "supported"
    assert "with 30 neurons, a change of -39.7" in claim.judge(results).evidence


def test_the_embedding_is_judged_only_where_it_is_the_whole_words_first_letter():
    tables = {"probe_words": outcomes(lambda t: 0.9, layer=[0])}
    assert verdict(findings.embedding, Planted(**tables)) == "contradicted"
    several = Planted(**tables, dataset=pd.DataFrame({"word": WORDS, "tokens": 2}))
    backwards = Planted(**tables)
    backwards.settings["task"]["kind"] = "reverse"
    assert {verdict(findings.embedding, run) for run in (several, backwards)} == {"does not apply"}


def test_what_was_not_run_or_has_too_few_words_gets_no_verdict():
    assert {claim.judge(Planted(stages=[])).verdict for claim in findings.CLAIMS} == {"not run"}
    falling = spelled(lambda t: t.position < 3, words=WORDS[:6])
    assert verdict(findings.position, Planted(spelling=falling)) == "too few words"
    few = probes([0.3] * 7 + [0.38] * 6).query("word < 'w0060'")
    assert verdict(findings.shape, Planted(probe_words=few)) == "too few words"


def null_results(seed, accuracy, words):
    """No layer, position or set of neurons differs from another."""
    own = {"word": WORDS[:words]}
    ablated = outcomes(
        lambda t: accuracy, seed, ablated_position=POSITIONS, neurons=["none", "top"], **own
    )
    ablated.attrs["held_out"] = True
    weights = outcomes(lambda t: 0.2, seed, layer=range(1, DEPTH + 1), **own)
    tops = {n: top_sets([], 10 * seed + n) for n in POSITIONS}
    draws = dict.fromkeys(POSITIONS, intervals.draws(WORDS[:80], 0)[:50])
    letters = np.repeat(list("abcde"), 80)
    return Planted(
        spelling=spelled(lambda t: accuracy, seed, own["word"]),
        probe_words=outcomes(lambda t: 0.3, seed + 100, layer=range(DEPTH + 1), **own),
        probe_control_words=outcomes(
            lambda t: 0.3, seed + 200, control=["prefix", "majority"], **own
        ),
        ablation_words=ablated,
        attention_words=weights.assign(weight=weights.correct),
        neuron_resamples=consensus.resampled_counts(tops, draws, (DEPTH, 50), 0.75),
        alphabet_neurons=consensus.alphabet_neurons(
            np.concatenate([*tops.values()]), letters, (DEPTH, 50), 0.75, 10
        ),
    )


@pytest.mark.parametrize(("accuracy", "words"), [(0.3, 100), (0.7, 100), (0.7, 20)])
def test_null_data_gets_no_more_verdicts_than_the_intervals_allow(accuracy, words):
    runs = [null_results(seed, accuracy, words) for seed in range(20)]
    verdicts = np.array(
        [[claim.judge(run, run).verdict for claim in findings.CLAIMS] for run in runs]
    )
    # At 5%, four or more of 20 have a chance of 1.6%.
    assert np.isin(verdicts, ["supported", "contradicted"]).sum(0).max() <= 3
    assert (np.mean(verdicts == "does not apply") > 0.85) == (accuracy == 0.3)


@pytest.mark.parametrize("planted", [True, False])
def test_causal_tests_find_where_the_word_is_read(speller, planted):
    tokens, blocks = speller.tokens(tiny.WORDS), speller.model.network.model.layers
    config = speller.model.network.config
    # Behind two idle blocks, the word can be read only from block 3 on. With all attention
    # silenced there is nothing to find.
    for _ in range(2):
        blocks.insert(0, copy.deepcopy(blocks[0], {id(config): config}))
        blocks[0].mlp.down_proj.weight.zero_()
    for block in blocks[:2] if planted else blocks:
        block.self_attn.o_proj.weight.zero_()
    config.num_hidden_layers = 5
    words = intervene(Model(speller.model.network), speller.prompt, tokens, range(1, 7))
    results = Planted(causal_words=words[words.position <= 5])
    for outcome in ("blocked", "own"):
        assert results.reading(outcome).layer in ({3, 4, 5} if planted else {None})


def test_wilson_interval():
    table = intervals.accuracy(
        pd.DataFrame({"all": 0, "correct": [True] * 81 + [False] * 182}), ["all"]
    )
    assert [table.low.item(), table.high.item()] == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_the_bootstrap_agrees_with_wilson():
    words = outcomes(lambda t: 0.3)
    curve = intervals.resampled_means(words, ["position"], "correct", 0)
    for row in intervals.accuracy(words, ["position"]).itertuples():
        estimate = intervals.Estimate.of(curve[row.position].to_numpy())
        assert estimate == pytest.approx((row.accuracy, row.low, row.high), abs=0.01)


def test_top_sets_are_signed_rounded_up_and_skip_ties_at_zero():
    scores = np.zeros((2, 250))
    scores[0, [3, 4, 5, 6]], scores[1, 7] = [-9, 1, 2, 3], 1
    top = consensus.top_sets(scores, 0.01)
    assert [sorted(own) for own in top] == [[4, 5, 6], [-1, -1, 7]]
    assert consensus.top_sets(np.ones((1, 700)), 0.07).shape == (1, 49)


def test_overlaps():
    assert overlap.groups(POSITIONS) == [[1, 2, 3], [3, 4, 5]]
    rows = [(1, 1, 0), (2, 1, 0), (1, 2, 0), (3, 2, 1), (4, 2, 1)]
    counts = overlap.regions(pd.DataFrame(rows, columns=["position", "layer", "neuron"]), [1, 2, 3])
    assert {name: n for name, n in counts.items() if n} == {"110": 1, "100": 1, "001": 1}

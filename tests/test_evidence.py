"""No verdict or headline says more than its evidence."""

import numpy as np
import pandas as pd
import pytest
from test_findings import DEPTH, POSITIONS, WORDS, Planted, outcomes, probes, verdict

from spellscope.analysis import comparisons, damage, findings
from spellscope.analysis.compounding import Slopes, compute_slopes, describe_compounding
from spellscope.analysis.readers import knockout_curve, reading_heads
from spellscope.analysis.results import Results
from spellscope.config import ReportSettings
from spellscope.report import figures, prose, style, tables


def create_ablation(**extra_tables):
    def get_accuracy(table):
        return 0.8 - (table.neurons == "top") * np.where(table.ablated_position < 3, 0.3, 0.05)

    words = outcomes(get_accuracy, ablated_position=POSITIONS, neurons=["none", "top"])
    words.attrs["held_out"] = True
    return Planted(ablation_words=words, **extra_tables)


def test_ablation_verdict_needs_enough_attributed_words():
    results = create_ablation()
    assert verdict(findings.ablation, results) == "contradicted"
    results.settings["neurons"]["words"] = 6
    assert verdict(findings.ablation, results) == "too few words"


def test_attributed_words_are_counted_at_each_position():
    words = [word[: 4 if index % 8 else 5] for index, word in enumerate(WORDS)]
    results = create_ablation(dataset=pd.DataFrame({"word": words, "used": True}))
    assert verdict(findings.ablation, results) == "too few words"


@pytest.mark.parametrize(("excluded", "expected"), [(4, "contradicted"), (5, "inconclusive")])
def test_neuron_verdicts_need_scores_in_every_layer(excluded, expected):
    cell = {"layer": 1, "position": 2, "words": 80, "unconverged": excluded, "excluded": excluded}
    results = create_ablation(completeness=pd.DataFrame([cell]))
    assert verdict(findings.ablation, results) == expected


def test_no_breakthrough_from_too_few_words():
    words = probes([0.0] * 7 + [1.0] * 6)
    assert Planted(probe_words=words.query("word < 'w0020'")).jump.layer == 7
    assert Planted(probe_words=words.query("word < 'w0019'")).jump.layer is None


def test_every_planted_step_is_found_at_its_position():
    def get_accuracy(table):
        second_step = (table.layer >= 10) & (table.position == 3)
        return 0.2 + 0.3 * (table.layer >= 5) + 0.2 * second_step

    results = Planted(probe_words=outcomes(get_accuracy, layer=range(DEPTH + 1)))
    layers = {position: list(steps) for position, steps in results.probe_steps.items()}
    assert layers == {1: [5], 2: [5], 3: [5, 10], 4: [5], 5: [5]}
    assert results.probe_steps[3][10].low < 0.2 < results.probe_steps[3][10].high
    results.summary["breakthrough_layer"] = 5
    assert "layers 5, 10 for N = 3" in next(prose._describe_steps(results))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("curve", [[0.4] * 13, np.linspace(0.1, 0.95, 13)], ids=["flat", "ramp"])
def test_noise_and_a_steady_climb_have_no_steps(curve, seed):
    assert Planted(probe_words=probes(curve, seed)).probe_steps == dict.fromkeys(POSITIONS, {})


@pytest.mark.parametrize(
    ("forced_slope", "compounds", "expected"),
    [(0, True, "only compounding"), (-0.05, True, "partly compounding"), (-0.05, False, None)],
)
def test_compounding_errors(forced_slope, compounds, expected):
    table = outcomes(lambda t: 0.9 + forced_slope * t.position)
    forced = table.correct.to_numpy().reshape(len(WORDS), -1)
    free = np.logical_and.accumulate(forced, 1) if compounds else forced
    columns = {"word": WORDS, "free": free.tolist(), "forced": forced.tolist(), "correct": False}
    results = Planted(spelling=pd.DataFrame(columns))
    assert verdict(findings.position, results) == "supported"
    clause = describe_compounding(compute_slopes(results))
    assert clause is None if expected is None else expected in clause


def test_a_wide_interval_does_not_attribute_the_whole_fall_to_compounding():
    noise = np.linspace(-0.04, 0.04, 501)
    slopes = Slopes(free=np.roll(noise - 0.1, 251), forced=np.roll(noise - 0.03, 251))
    assert "at least partly" in describe_compounding(slopes)


def test_embedding_verdict_uses_the_table_of_every_word():
    sample = outcomes(lambda t: 0.1, layer=[0])
    every_word = outcomes(lambda t: np.where(t.position == 1, 0.9, 0.2))
    every_word["majority_correct"] = outcomes(lambda t: 0.1, 1).correct
    results = Planted(probe_words=sample, embedding_probe_words=every_word)
    assert verdict(findings.embedding, results) == "supported"


def test_heads_are_reported_in_nats_even_above_the_effect_of_all():
    effects = {("top", 1): -1.0, ("top", 2): -5.5, ("random", 2): 0.0, ("all", 12): -5.0}
    rows = [(word, *key, effect) for word in WORDS[:30] for key, effect in effects.items()]
    words = pd.DataFrame(rows, columns=["word", "set", "size", "effect"])
    heads = pd.DataFrame({"layer": [3, 2], "head": [0, 1], "rank": [1, 2]})
    results = Planted(
        heads=heads, head_knockout_words=words, head_knockouts=knockout_curve(words, 0)
    )
    results.summary["reading_heads"] = reading_heads(results)
    (sentence,) = prose._about_heads(results)
    assert "by -5.5 [-5.5, -5.5] nats" in sentence and "all heads by -5.0" in sentence
    assert "%" not in sentence


@pytest.mark.parametrize("text_count", [1, 20])
def test_loss_on_text_is_reported_only_with_an_interval(text_count):
    generator = np.random.default_rng(0)
    baseline = generator.normal(3, 1, text_count)
    losses = {("none", 0): baseline, ("top", 9): baseline + generator.normal(0.5, 0.1, text_count)}
    rows = [(*key, *row) for key, values in losses.items() for row in enumerate(values)]
    texts = pd.DataFrame(rows, columns=["neurons", "size", "text", "loss"])
    changes = damage.estimate_loss_changes(Planted(ablation_texts=texts))
    assert bool(changes) == (text_count == 20)
    assert not changes or 0.4 < changes["top"].low < changes["top"].high < 0.6


@pytest.mark.parametrize("is_different", [False, True])
def test_neuron_differences_are_judged_against_a_noise_floor(is_different):
    def create_run(seed, first_neuron):
        # Every neuron is near the consensus, so which of them pass depends on the words.
        neurons = range(first_neuron, first_neuron + 40)
        rows = outcomes(lambda t: 0.72, seed, word=WORDS[:24], layer=[1], neuron=neurons)
        results = Planted(neuron_words=rows[rows.correct])
        results.settings["neurons"] = {"words": 24, "consensus": 0.75}
        return results

    raw, excess = comparisons._neurons(create_run(0, 0), create_run(1, 30 * is_different))
    assert raw.estimate.value > 0.5 and raw.noise_floor > 0.5
    assert (excess.estimate.low > 0) == is_different


def test_few_attributed_words_give_no_neuron_headline(finished):
    results = Results(finished / "results/tiny/space")
    description = prose.describe(results)
    assert "6 attributed words are too few" in description and "Zeroing" not in description
    few_words = results.restricted(results.table("dataset")[["word"]][:10])
    headlines = tables.headlines([few_words]).iloc[0]
    assert {headlines["Attention peak"], headlines["Word read (blocking)"]} == {"too few words"}
    assert "Attention to the word peaks" not in prose.describe(few_words)


@pytest.mark.parametrize("stage", ["spelling", "probes"])
@pytest.mark.parametrize("name", ["training", "by_column"])
def test_no_panel_for_a_stage_that_did_not_run(finished, stage, name):
    results = Results(finished / "results/tiny/space")
    results.summary["stages"] = [stage]
    if stage == "spelling":
        results.summary["largest_gain"] = None
    results.step = 1
    settings = ReportSettings(group_by="tokens_of_file")
    read_table = results.table
    results.table = lambda table_name, **options: read_table(table_name, **options).assign(
        **{settings.group_by: "a"} if table_name == "dataset" else {}
    )
    with style.styled(settings):
        figure, _ = figures.draw(name, [results], settings)
    assert figure.axes and all(axes.has_data() for axes in figure.axes)

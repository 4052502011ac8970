"""The values that the whole workflow gives for a tiny model, and how it refuses bad input."""

import json
import shutil
import subprocess
import sys

import literal
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from studies import MODEL, ROOT, SPACE, changed, prepare, snakemake, spellscope
from transformers import T5Config

from spellscope import Scope
from spellscope.analysis.results import Results
from spellscope.config import ProbeSettings
from spellscope.measure.training import Fit
from spellscope.report import catalog
from spellscope.text.dataset import held_out, sample


@pytest.fixture(scope="module")
def results(finished):
    return Results(finished / "results/tiny/space")


@pytest.fixture(scope="module")
def scope(finished):
    return Scope.load(finished / "model", dtype="float32", device="cpu")


def test_dataset(results):
    dataset = results.table("dataset")
    assert set(dataset.word[dataset.used]) == set(tiny.WORDS)
    assert list(dataset.word[~dataset.used]) == ["hello"]
    assert dict(pd.read_csv(results.folder / "dropped.csv").to_numpy()) == {
        "hello": "shown as a demonstration",
        "zzzzzz": "not a single token",
        "'=1+1": "has characters outside the alphabet",
        tiny.WORDS[0]: "duplicate",
    }
    assert results.summary["vocabulary"] == 448


def test_spelling(results, scope):
    table = results.table("spelling")
    lines = scope.prompt.lines(sample(results.table("dataset"), 25))
    assert list(table.output[:25]) == [literal.generate(scope, x, len(x.word) + 4) for x in lines]
    right = table.output == table.word.str.join(" ")
    assert 0 < right.mean() == results.summary["spelling_accuracy"] < 1


@pytest.mark.parametrize("layer", [0, 3])
def test_probes(results, scope, layer):
    lines, start = scope.prompt.lines(sample(results.table("dataset"))), len(scope.prompt.prefix)
    network, words = (
        scope.model.network,
        results.table("probe_words").query("layer == 0 & position == 2"),
    )
    if layer:
        features = [
            literal.states(network, scope.prompt.prefix + x.tokens)[2, start + 2] for x in lines
        ]
    else:
        features = [network.model.embed_tokens.weight[x.tokens[0]] for x in lines]
    labels, tested = (
        torch.tensor([ord(x.word[1]) - ord("a") for x in lines]),
        words.fold.to_numpy() == 1,
    )
    known, unknown = (torch.tensor(np.flatnonzero(rows)) for rows in (~tested, tested))
    settings = ProbeSettings(**results.settings["probes"])
    predicted, _ = literal.probe(
        Fit(torch.stack(features), labels, known, unknown, 1), 26, settings
    )
    table = results.table("probes").set_index(["layer", "position", "fold"])
    assert len(table) == 4 * 3 * 3
    assert table.accuracy[layer, 2, 1] == pytest.approx(
        np.mean(predicted == labels[unknown].numpy())
    )


def test_embedding_probe_uses_every_eligible_word(study, results):
    config = changed(tasks=[SPACE], dataset={"max_words": 30})
    snakemake(study, config, "probes")
    sampled = pd.read_parquet(study / "results/tiny/space/probe_words.parquet")
    actual = pd.read_parquet(study / "results/tiny/space/embedding_probes.parquet")
    assert sampled.word.nunique() == 30 and list(actual.words) == [120] * 3
    # Without max_words, the layer probes' sample is every word too.
    expected = results.table("probe_words").query("layer == 0").groupby("position").correct.mean()
    assert list(actual.accuracy) == pytest.approx(list(expected))
    majority = results.table("probe_control_words").query("control == 'majority'")
    assert list(actual.majority) == pytest.approx(list(majority.groupby("position").correct.mean()))


def test_neurons(results, scope):
    lines = scope.prompt.lines(sample(results.table("dataset"), 6))
    scores = np.array(
        [[literal.attribution(scope, x, 2, n) for n in (1, 2, 3)] for x in lines]
    ).reshape(6, -1)
    share = (scores >= np.sort(scores)[:, [-15]]).mean(0)  # 10% of 144, rounded up
    table = results.table("neurons").query("position == 2")
    assert list(table.layer) == [1] * 48 + [2] * 48 + [3] * 48
    assert list(table.neuron) == list(range(48)) * 3
    np.testing.assert_allclose(table.mean_attribution, scores.mean(0), atol=1e-4, rtol=1e-3)
    np.testing.assert_allclose(table.top_share, share)
    assert list(table.is_knowledge) == list(share >= 0.75)


def test_ablation(results, scope):
    words = held_out(results.table("dataset"), 6, 30)
    assert not set(words) & set(sample(results.table("dataset"), 6))
    top = results.table("neurons").query("position == 2").nlargest(10, "mean_attribution")
    neurons = np.zeros((3, 48), bool)
    neurons[top.layer - 1, top.neuron] = True
    table = results.table("ablation").query("ablated_position == 2").set_index("position")
    assert (table.accuracy != table.baseline).any()
    for column, zeroed in (("accuracy", neurons), ("baseline", neurons & False)):
        with literal.ablated(scope.model.network, zeroed, len(scope.prompt.prefix) + 1):
            said = {
                x.word: literal.generate(scope, x, len(x.word) + 1)
                for x in scope.prompt.lines(words)
            }
        assert table[column][0] == pytest.approx(np.mean([said[w] == " ".join(w) for w in words]))
        assert table[column][3] == pytest.approx(
            np.mean([said[w].split()[2:3] == [w[2]] for w in words])
        )
    assert set(results.table("ablation_controls").seed) == {0, 1}


def test_attention(results, scope):
    lines = scope.prompt.lines(sample(results.table("dataset")))
    plain = torch.stack([literal.attention(scope, line) for line in lines]).mean(0)
    np.testing.assert_allclose(
        results.table("attention")[["weight", "raw_weight"]], plain, rtol=1e-3
    )
    assert results.summary["attention_peak_layer"] == plain[:, 0].argmax() + 1


def test_heads(results, scope):
    lines, heads = scope.prompt.lines(sample(results.table("dataset"), 30)), results.table("heads")
    best = heads[heads["rank"] == 1].iloc[0]
    own = [(best.layer, best["head"])]
    effects = [
        literal.gold_log_probability(scope, x, own) - literal.gold_log_probability(scope, x)
        for x in lines
    ]
    assert best.effect == pytest.approx(np.mean(effects), rel=1e-3) and best.effect < -0.1
    found, curve = (
        results.summary["reading_heads"],
        results.table("head_knockouts").query("set == 'top'"),
    )
    assert found["heads"][0] == list(own[0]) and found["share"] >= 0.5
    assert (curve[curve["size"] < len(found["heads"])].share < 0.5).all()
    assert curve.share.iloc[-1] == pytest.approx(1)


def test_how_far_to_trust_it(results):
    assert results.table("probes").epochs.between(4, 40).all()
    gaps = results.table("completeness").set_index(["layer", "position"])
    sums = results.table("neurons").groupby(["layer", "position"]).mean_attribution.sum()
    np.testing.assert_allclose(gaps.attributed[sums.index], sums, atol=1e-5)
    assert 0 < results.summary["completeness_gap"] < 0.3
    curve = results.table("ablation_curve").query("ablated_position == 2")
    assert sorted(zip(curve.neurons, curve["size"], strict=True)) == [
        ("as active", 10),
        ("none", 0),
        ("random", 10),
        ("top", 3),
        ("top", 10),
        ("top to mean", 10),
    ]
    letters = results.table("ablation").query("ablated_position == 2 & position > 0")
    assert curve.query("neurons == 'top' & size == 10").accuracy.item() == pytest.approx(
        letters.accuracy.mean()
    )


def test_lens_and_causal_tests_end_at_the_untouched_model(results):
    forced = results.spelled("forced").set_index(["position", "word"]).correct
    lens = results.table("lens").query("layer == 3 & position == 2")
    assert lens.accuracy.item() == pytest.approx(
        forced[2][list(sample(results.table("dataset"), 100))].mean()
    )
    blocked = (
        results.table("causal").query("outcome == 'blocked' & position == 1").set_index("layer")
    )
    assert blocked.accuracy[4] == pytest.approx(
        forced[1][list(sample(results.table("dataset"), 40))].mean()
    )
    assert blocked.accuracy[1] < 0.35 < 0.7 < blocked.accuracy[4]


def test_report_has_every_figure_and_needs_nothing_else(finished, results):
    page = (finished / "results/report.html").read_text()
    assert all(f"(Figure {number} of the paper)" in page for number in range(2, 14))
    assert f"gets {results.summary['spelling_accuracy']:.1%} of 120 words" in page
    assert "http" not in page.replace("http-equiv", "").replace("base64", "").split("<img")[0]
    assert page.count("<img") == page.count('src="data:image/png')
    for kind in (
        kind
        for kind in catalog.KINDS
        if kind.needs not in ("series", "experts", "answers") and not kind.name.startswith("by_")
    ):
        stem = finished / f"results/figures/{kind.name}-space"
        assert len(pd.read_csv(stem.with_suffix(".csv"))) > 0
        widths = b"/MediaBox [ 0 0 218.16 ", b"/MediaBox [ 0 0 453.6 "
        assert any(width in stem.with_suffix(".pdf").read_bytes() for width in widths)


def test_redrawing_needs_only_the_results_and_keeps_text_as_text(finished, tmp_path):
    folder = shutil.copytree(finished / "results", tmp_path / "results")
    run, hostile = Results(folder / "tiny/space"), "=<script>\\input{x}$%\x00\r"
    run.table("spelling").assign(output=hostile, correct=False).to_parquet(
        run.folder / "spelling.parquet"
    )
    for name, nothing in (
        ("neurons", {"is_knowledge": False}),
        ("neuron_resamples", {"neurons": 0}),
        ("alphabet_neurons", {"neurons": 0}),
    ):
        run.table(name).assign(**nothing).to_parquet(run.folder / f"{name}.parquet")
    run.summary |= {"spelling_accuracy": 0, "knowledge_neurons": {"1": 0, "2": 0, "3": 0}}
    run.settings["model"]["source"] = "LLM360/Amber"
    run.settings["neurons"]["words"] = 20
    gaps = run.table("completeness")
    gaps.assign(unconverged=(gaps.layer == 2) * 2).to_parquet(run.folder / "completeness.parquet")
    (run.folder / "summary.json").write_text(json.dumps(run.summary))
    code = "import sys; from spellscope.cli import main; main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "report", folder], check=True)

    page = (folder / "report.html").read_text()
    assert "cannot spell" in page and "It has no knowledge neurons." in page
    assert "20 steps did not converge for 6 integrals, in layer 2." in page
    assert "<script" not in page and "=&lt;script&gt;" in page
    assert pd.read_csv(folder / "tables/outputs.csv").Output[0] == r"'=<script>\input{x}$%\x00\r"
    assert r"\textbackslash{}input\{x\}\$\%" in (folder / "tables/outputs.tex").read_text()
    published = pd.read_csv(folder / "tables/published.csv").set_index("Quantity")
    assert list(published.loc["Whole word right"]) == ["tiny", "58.86%", "0.00%"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probes": {"fold": 3}}, "probes.fold: unknown key"),
        ({"models": [MODEL | {"source": "./absent"}]}, "no folder ./absent"),
        ({"dataset": {"words_file": "absent.txt"}}, "dataset.words_file: there is no file"),
    ],
)
def test_a_bad_config_starts_no_job(study, change, message):
    printed = snakemake(study, changed(**change), succeeds=False)
    assert message in printed and "Traceback" not in printed and "rule " not in printed


def test_check_and_plan_need_no_weights(study):
    (study / "model/model.safetensors").unlink()
    printed = snakemake(study, changed(tasks=[SPACE]), "check", "plan")
    assert "121 eligible words, 120 used" in printed
    assert "'<s>' 'hello' ' :' ' h' ' e'" in printed
    assert "with GPUs" in printed and "fetch_weights" not in printed
    assert "forecast_h100" in printed and "a peak of at most" in printed


def test_check_names_what_each_model_cannot_do(trained_folder, tmp_path):
    prepare(tmp_path, trained_folder)
    T5Config(num_layers=2).save_pretrained(tmp_path / "t5")
    weights = shutil.copytree(trained_folder, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    models = [
        {"name": "cut", "source": "cut"},
        {"name": "t5", "source": "t5", "tokenizer": "model"},
    ]
    config = changed(models=[*models, MODEL | {"layers": 4}], tasks=[SPACE])
    printed = snakemake(tmp_path, config, "check", succeeds=False)
    assert "encoder-decoder" in printed and "cut/model.safetensors" in printed
    assert "tiny has 3 layers, but `layers` says 4" in printed
    assert "Traceback" not in printed


def test_a_position_that_no_word_has_is_refused_for_the_stages_that_need_it(study):
    printed = snakemake(study, changed(positions=[1, 30]), "check", succeeds=False)
    assert "REFUSED for probes: positions: too few words have 30 letters" in printed
    assert "REFUSED for neurons and ablation: positions: none of" in printed
    assert "check failed: tiny, task space, is refused for probes" in printed
    assert "killed" not in printed


def test_a_key_that_is_given_twice_is_refused_by_snakemake_and_by_the_command(study):
    (study / "twice.yaml").write_text("seed: 1\npositions: [1]\nseed: 2\n")
    start = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "-n", "-d", study]
    done = subprocess.run([*start, "--configfile", study / "twice.yaml"], capture_output=True)
    assert done.returncode and b"line 3: the key `seed` is given twice" in done.stderr
    (study / "twice.yaml").write_text("seed: 1\n\tpositions: [1]\n")
    arguments = "run", "-d", study, "--configfile", study / "twice.yaml"
    assert "twice.yaml, line 2" in spellscope(*arguments, succeeds=False)


def test_a_series_on_shared_words_reaches_a_report(trained_folder, tmp_path):
    prepare(tmp_path, trained_folder)
    tiny.network().save_pretrained(tmp_path / "start")
    tiny.tokenizer(words=tiny.WORDS[:50]).save_pretrained(tmp_path / "start")
    shutil.copytree(trained_folder, tmp_path / "again")
    steps = [{"step": 0, "source": "start"}, {"step": 250}, {"step": 300, "source": "again"}]
    series = MODEL | {"checkpoints": steps}
    task = SPACE | {"stages": ["spelling"]}
    printed = snakemake(tmp_path, changed(models=[series], tasks=[task], dataset={"shared": True}))
    page = (tmp_path / "results/report.html").read_text()
    for text in (printed, page):
        assert text.count("same weights") == text.count("tiny-step250 and tiny-step300 have") == 1
        assert "70 not a single token of every model" in text
    assert "BOS: &lt;s&gt; (as the tokenizer has it)" in page
    for step in (0, 250):
        words = Results(tmp_path / f"results/tiny-step{step}/space").table("spelling").word
        assert set(words) == set(tiny.WORDS[:50])
    curve = pd.read_csv(tmp_path / "results/figures/training-space.csv")
    assert list(curve.step) == [0, 250, 300] and curve.value[0] == 0 < curve.value[1]

"""Comparisons, repeats, labels, and figures to restyle."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from studies import MODEL, SPELLING, changed, pending, prepare, snakemake

from spellscope.analysis.results import Results
from spellscope.config import ReportSettings
from spellscope.report import across, figures, style


def twin(finished, folder, name="copy", step=None):
    """The finished run under another name."""
    shutil.copytree(finished / "results/tiny/space", folder / name)
    summary = json.loads((folder / name / "summary.json").read_text())
    summary["settings"]["model"] |= {
        "name": name,
        "checkpoints": [{"step": step}] * (step is not None),
    }
    return Results(folder / name, summary)


def compared(finished, run):
    table = across.comparisons([Results(finished / "results/tiny/space"), run], "tiny")
    return table.set_index("Measure")[["Difference", "Low", "High"]]


@pytest.fixture
def six_words_suffice(monkeypatch):
    monkeypatch.setattr("spellscope.analysis.comparisons.MIN_WORDS", 6)


def test_a_comparison_needs_enough_shared_words(finished, tmp_path):
    measures = set(compared(finished, twin(finished, tmp_path)).index)
    assert "Words right" in measures and not any("neurons" in name for name in measures)


def test_a_copy_differs_by_exactly_zero(finished, tmp_path, six_words_suffice):
    table = compared(finished, twin(finished, tmp_path))
    assert len(table) == 7 and (table == 0).all(axis=None)


def test_planted_differences_are_found_on_the_shared_words(finished, tmp_path, six_words_suffice):
    run = twin(finished, tmp_path)
    spelled = run.table("spelling")[:100]
    lost = spelled.index[spelled.correct][:25]
    planted = {
        "spelling": spelled.assign(correct=spelled.correct & ~spelled.index.isin(lost)),
        "probe_words": run.table("probe_words").replace({"layer": {2: 3, 3: 2}}),
        "head_words": run.table("head_words").eval("estimate = -estimate"),
        "neuron_words": run.table("neuron_words").assign(layer=1, neuron=0).drop_duplicates(),
    }
    for name, table in planted.items():
        table.to_parquet(run.folder / f"{name}.parquet")
    table = compared(finished, run)
    assert table.Difference["Words right"] == -0.25 and -0.4 < table.Low["Words right"] < -0.3
    assert (table.loc["Letters right (forced)"] == 0).all()
    assert table.Difference["Top 8 heads not shared"] == pytest.approx(1 - 4 / 12)
    assert table.Difference["Knowledge neurons not shared"] == 1

    steep = pd.concat(
        [
            words.assign(correct=layer >= 2)
            for layer, words in planted["probe_words"].groupby("layer")
        ]
    )
    steep.to_parquet(run.folder / "probe_words.parquet")
    assert list(compared(finished, run).loc["Breakthrough depth"]) == pytest.approx(
        [-1 / 3] * 3, abs=1e-5
    )


def test_repeats_labels_and_a_baseline_through_the_workflow(trained_folder, tmp_path):
    config = changed(
        models=[MODEL | {"label": "Tiny & <b>"}, MODEL | {"name": "copy"}],
        tasks=[SPELLING | {"label": "Spaces"}],
        repeats=2,
        spelling={"words": 60},
        report={"baseline": "tiny", "dpi": 50},
    )
    snakemake(prepare(tmp_path, trained_folder), config)
    first, second = (
        Results(tmp_path / "results/tiny" / task) for task in ("space", "space-repeat2")
    )
    assert (first.seed, second.seed) == (0, 1)
    assert not set(first.form.shown) & set(second.form.shown)
    tables = tmp_path / "results/tables"
    rows = pd.read_csv(tables / "repeats.csv").query("Model == 'tiny'").set_index("What")
    (low, high), again = first.summary["spelling_interval"], second.summary["spelling_accuracy"]
    assert rows["Holds in"]["Words right"] == 1 + (low <= again <= high)
    assert rows.Each["Words right"].endswith(f"{again:.1%}")
    differences = pd.read_csv(tables / "comparisons.csv")
    assert set(differences.Model) == {"copy"} and set(differences.Difference) == {0}
    assert r"Tiny \& \textless{}b" in (tables / "headlines.tex").read_text()
    page = (tmp_path / "results/report.html").read_text()
    assert "Tiny &amp; &lt;b&gt;" in page and "“Spaces”" in page and "repeat2" not in page
    relabelled = config | {"models": [MODEL | {"label": "New"}, config["models"][1]]}
    assert {job.split()[0] for job in pending(tmp_path, relabelled)} == {"summarize", "draw_report"}


def test_every_figure_comes_back_to_restyle_with_each_style_of_line_in_its_legend(finished):
    for path in sorted(finished.glob("results/figures/*-space.pdf")):
        figure = figures.figure(finished / "results", path.name.removesuffix("-space.pdf"))
        assert isinstance(figure, Figure)
        lines = [line for axes in figure.axes for line in axes.lines if len(line.get_xdata()) > 1]
        styles = {line.get_linestyle() for line in lines if line.get_linewidth() > 0.5} - {"None"}
        keys = (
            {
                line.get_linestyle()
                for legend in figure.legends
                for line in legend.findobj(type(lines[0]))
            }
            if lines
            else set()
        )
        assert styles <= keys, path.name


@pytest.mark.parametrize(
    ("count", "axis"), [(1, "Layer"), (2, "Depth (3 layers)"), (9, "Depth (3 layers)")]
)
def test_one_model_is_drawn_by_layer_and_a_long_series_by_a_few_steps(
    finished, tmp_path, count, axis
):
    runs = [twin(finished, tmp_path, f"step{n}", n) for n in range(count)]
    with style.styled(ReportSettings()):
        figure, data = figures.draw("layer_probes", runs, ReportSettings())
        over_time, _ = figures.draw("training", runs, ReportSettings())
    titles = [axes.get_title() for axes in figure.axes]
    assert (len(titles), titles[0], titles[-1]) == (min(count, 4), "step0", f"step{count - 1}")
    assert figure.axes[0].get_xlabel() == axis and figure.axes[0].texts[0].get_text() == "layer 3 "
    assert data.model.nunique() == count
    assert np.shape(over_time.axes[2].collections[0].get_array()) == (4, count)

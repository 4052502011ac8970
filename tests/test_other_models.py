"""A mixture of experts, a hybrid and a state-space model through the whole workflow."""

import numpy as np
import pandas as pd
import pytest
import tiny
import zoo
from safetensors.numpy import load_file
from studies import SPACE, changed, prepare, snakemake, up_to_date

from spellscope import Scope
from spellscope.analysis.results import Results
from spellscope.text.dataset import sample

LIGHT = ["spelling", "neurons", "attention", "heads", "causal"]
MODELS = [
    {"name": "mixture", "source": "deepseek_v3", "dtype": "float32"},
    {"name": "hybrid", "source": "lfm2", "dtype": "float32", "stages": LIGHT},
    {"name": "mamba", "source": "mamba2", "dtype": "float32", "stages": LIGHT[1:]},
]
SMALL = {
    stage: {"words": 6}
    for stage in ("spelling", "ablation", "attention", "heads", "lens", "causal")
}
STUDY = changed(
    models=MODELS,
    tasks=[SPACE],
    positions=[1, 2],
    neurons={"words": 4, "steps": 3, "consensus": 0.5},
    probes={"max_epochs": 2, "controls": False},
    jobs={"layers_per_job": None, "words_per_chunk": 3},
    report={"dpi": 100},
    **SMALL,
)


@pytest.fixture(scope="module")
def folder(trained_folder, tmp_path_factory):
    folder = prepare(tmp_path_factory.mktemp("others"), trained_folder)
    for model in MODELS:
        tiny.save(folder / model["source"], zoo.network(model["source"]))
    snakemake(folder, STUDY)
    return folder


def test_a_mixtures_tables_are_those_of_ranking_every_neuron(folder):
    run, scope = Results(folder / "results/mixture/space"), Scope.load(folder / "deepseek_v3")
    words, units = list(sample(run.table("dataset"), 4)), scope.model.anatomy.units
    assert len({own.width for own in units}) > 1  # it has dense layers too
    literal = [scope.attribute(word, 2, steps=3, tolerance=0) for word in words]
    scores = np.stack([table.attribution for table in literal])
    size = int(np.ceil(0.1 * sum(own.active for own in units)))
    table = run.table("neurons").query("position == 2")
    columns = ["layer", "neuron", "expert"]
    np.testing.assert_array_equal(table[columns], literal[0][columns])
    np.testing.assert_allclose(table.mean_attribution, scores.mean(0), rtol=1e-3, atol=1e-8)
    np.testing.assert_allclose(table.top_share, (scores >= np.sort(scores)[:, [-size]]).mean(0))

    went = pd.concat(
        own[(own.attribution != 0) & (own.expert >= 0)][["layer", "expert"]]
        .drop_duplicates()
        .assign(letter=word[1])
        for word, own in zip(words, literal, strict=True)
    )
    routing = run.table("expert_routing").query("position == 2")
    assert routing.set_index(list(went)).routed.to_dict() == went.value_counts().to_dict()


def test_only_active_neurons_are_stored(folder):
    units = Results(folder / "results/mixture/space").shape.units[-1]
    chunk = load_file(next(folder.glob("work/mixture/space/chunks-*/L4_N1/*")))
    assert chunk["scores"].shape[1] == units.active < units.width


def test_the_report_shows_experts_and_what_does_not_apply(folder):
    page = (folder / "results/report.html").read_text()
    assert "Where the queries go" in page and "an input of the mixer" in page
    figure = folder / "results/figures/expert_routing-space.csv"
    assert set(pd.read_csv(figure).model) == {"mixture"}
    rows = pd.read_csv(folder / "results/tables/headlines.csv", index_col="Model")
    meaningless = rows[["Attention peak", "Word read (blocking)"]] == "does not apply"
    assert meaningless.to_numpy().tolist() == [[False, False], [False, True], [True, True]]
    runs = {
        model["name"]: Results(folder / "results" / model["name"] / "space") for model in MODELS
    }
    assert [run.summary["engine"][:5] for run in runs.values()] == ["fast", "plain", "plain"]
    heads = runs["hybrid"].shape.heads
    assert list(runs["hybrid"].table("attention").layer) == list(np.flatnonzero(heads) + 1)
    assert 0 in heads and up_to_date(folder, STUDY)
    figure.unlink()
    assert not up_to_date(folder, STUDY)

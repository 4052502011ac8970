"""SmolLM2-135M in float32 against a separate, literal implementation of the method."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from spellscope import Scope
from spellscope.analysis.consensus import neuron_table, top_sets
from spellscope.measure.attribution import attribute

REFERENCE = json.loads(Path(__file__).with_name("smollm2-135m.json").read_text())


@pytest.fixture(scope="module")
def scope():
    return Scope.load(REFERENCE["model"], dtype="float32")


def test_spelling(scope):
    for row in scope.spell(REFERENCE["words"]).itertuples():
        assert (
            row.output.split()[: len(row.word) + 1] == REFERENCE["output_start"][row.word].split()
        )


def test_attention(scope):
    weights = scope.attention(REFERENCE["words"]).groupby("layer").weight.mean()
    np.testing.assert_allclose(weights, REFERENCE["attention_by_layer"], rtol=1e-3)


@pytest.mark.parametrize("tolerance", [0, 0.04])
def test_attributions(scope, tolerance):
    words, position = scope.tokens(REFERENCE["words"], neurons=True), REFERENCE["position"]
    result = attribute(scope.model, scope.prompt, words, range(1, 31), [position], 20, tolerance)
    top = top_sets(result.scores.flatten(1).numpy(), 0.01)
    table = neuron_table(top, result.scores.mean(0).numpy(), 0.75)
    assert table.is_knowledge.sum() == REFERENCE["knowledge_neurons"]
    mean = table.set_index(["layer", "neuron"]).mean_attribution
    refined = sorted(set(((result.steps > 20).nonzero()[:, 1] + 1).tolist()))
    assert bool(refined) == bool(tolerance) and len(refined) <= 2
    for neuron in REFERENCE["top_neurons"]:
        if neuron["layer"] not in refined:
            ours = mean[neuron["layer"], neuron["neuron"]]
            assert ours == pytest.approx(neuron["mean_attribution"], rel=0.005)
    # The reference is a sum over 20 steps, so a refined layer is compared with one over 400.
    for layer in refined:
        coarse, fine = (
            attribute(scope.model, scope.prompt, words, [layer], [position], steps, 0).scores[:, 0]
            for steps in (20, 400)
        )
        error = (result.scores[:, layer - 1] - fine).norm()
        assert error < 0.05 * fine.norm() and error < (coarse - fine).norm() / 2
    if not tolerance:
        sums = mean.groupby("layer").sum()
        np.testing.assert_allclose(sums, REFERENCE["mean_attribution_summed_by_layer"], rtol=0.005)


def test_the_notebook_page_runs(finished, tmp_path, monkeypatch):
    page, names = (Path(__file__).parents[1] / "docs/library.md").read_text(), {}
    shutil.copytree(finished / "results", tmp_path / "results")
    (tmp_path / "results/smollm2-360m").symlink_to("tiny")
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    best = names["scores"].nlargest(1, "attribution").iloc[0]
    assert len(names["scores"]) == 30 * 1536 and best.attribution > 0.01
    assert (tmp_path / "garden.html").exists() and (tmp_path / "probes.pdf").exists()
    for call in re.findall(r"^\| `scope\.(\w+)", page, re.MULTILINE):
        assert hasattr(names["scope"], call)

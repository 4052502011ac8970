"""Attributions converge by default, or are excluded and counted."""

import literal
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import zoo
from studies import MODEL, changed, prepare, snakemake
from torch.testing import assert_close

from spellscope import Scope
from spellscope.analysis.results import Results
from spellscope.measure import attribute, quadrature
from spellscope.models.engines import ENGINES
from spellscope.models.model import Model
from spellscope.text.dataset import sample

WORD, POSITION, LAYERS = tiny.WORDS[0], 1, [1, 2, 3]


def create_sharp_network():
    """Return a GPT-2 in which the target's probability rises within 1% of layer 1's scale 0.23."""
    network = tiny.network("gpt2", tie_word_embeddings=False).requires_grad_(False).eval()
    scope = Scope(Model(network), tiny.tokenizer())
    (line,) = scope.prompt.lines(scope.tokens([WORD]))
    token_ids = scope.prompt.prefix + line.tokens[: line.slots[POSITION].query + 1]
    first, second = (block.mlp for block in network.transformer.h[:2])
    inputs = []
    for scale in (0.225, 0.23, 0.235):
        with literal.hooks(
            first.act.register_forward_hook(
                lambda _, args, out, s=scale: torch.cat([out[:, :-1], s * out[:, -1:]], 1)
            ),
            second.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0, -1])),
        ):
            literal.forward(network, token_ids)
    # The difference of two ReLU-like neurons is a step. It writes the target.
    direction = inputs[2] - inputs[0]
    direction *= 2 / direction.square().sum()
    target = network.lm_head.weight[line.target(POSITION)[0]]
    for neuron, sign in ((0, 1), (1, -1)):
        second.c_fc.weight[:, neuron] = direction
        second.c_fc.bias[neuron] = sign - direction @ inputs[1]
        second.c_proj.weight[neuron] = sign * 10 * target
    target *= 2
    return network


def get_relative_error(actual, expected):
    return float((actual.cpu() - expected.cpu()).norm() / expected.norm())


@pytest.fixture(scope="module")
def converged_scores():
    """Layer 1's attributions by the literal loop, at enough steps to resolve the transition."""
    scope = Scope(Model(create_sharp_network()), tiny.tokenizer())
    (line,) = scope.prompt.lines(scope.tokens([WORD]))
    return literal.attribution(scope, line, POSITION, layer=1, steps=1000)


@pytest.mark.parametrize("engine", ENGINES)
def test_sharp_transition_is_refined(engine, device, converged_scores):
    scope = Scope(Model(create_sharp_network().to(device)).use(engine), tiny.tokenizer())
    arguments = scope.model, scope.prompt, scope.tokens([WORD], neurons=True), LAYERS, [POSITION]
    paper, default = attribute(*arguments, tolerance=0), attribute(*arguments)
    assert paper.changes[0, 0] > 0.9 and not paper.converged[0, 0] and (paper.steps == 20).all()
    assert get_relative_error(paper.scores[0, 0], converged_scores) > 0.5
    assert default.converged.all() and 20 < default.steps[0, 0] < 80
    assert get_relative_error(default.scores[0, 0], converged_scores) < 0.02
    table = scope.attribute(WORD, POSITION).query("layer == 1")
    assert_close(torch.tensor(table.attribution.tolist()), default.scores[0, 0], atol=1e-4, rtol=0)


def test_node_limit_excludes_the_layer(monkeypatch):
    monkeypatch.setattr("spellscope.measure.refinement.MAX_EXTRA_NODES", 2)
    scope = Scope(Model(create_sharp_network()), tiny.tokenizer())
    table = scope.attribute(WORD, POSITION)
    assert table.attribution[table.layer == 1].isna().all()
    assert table.attribution[table.layer == 3].notna().all()
    page = scope.explain(WORD)
    assert 1 not in set(page.neurons.query(f"position == {POSITION}").layer)
    assert "cannot converge in layer 1" in page.html


def test_convergence_is_independent_of_layer_tiles(speller):
    arguments = speller.model, speller.prompt, speller.tokens(tiny.WORDS[:12], neurons=True)
    whole = attribute(*arguments, LAYERS, [1, 2, 3], tolerance=0.04)
    assert (whole.steps > 20).any()
    for index, layer in enumerate(LAYERS):
        tile = attribute(*arguments, [layer], [1, 2, 3], tolerance=0.04)
        assert torch.equal(tile.steps[:, 0], whole.steps[:, index])
        assert_close(tile.scores[:, 0], whole.scores[:, index], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("nodes", [[2, 8, 16, 20], [2, 8, 16, 20, 1, 5, 12, 19]])
def test_interval_weights_are_exact_on_polynomials(nodes):
    function = np.polynomial.Polynomial(np.random.default_rng(0).normal(size=len(nodes)))
    actual = quadrature.compute_interval_weights(nodes, 20) @ function(np.array(nodes) / 20)
    expected = np.diff(function.integ()(np.array([0, *sorted(nodes)]) / 20))
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_mixture_scores_are_complete_or_excluded(device):
    scope = Scope(Model(zoo.network("mixtral").to(device)), tiny.tokenizer())
    words = scope.tokens(tiny.WORDS[:6], neurons=True)
    result = attribute(scope.model, scope.prompt, words, [1, 2, 3, 4], [1, 2], tolerance=0.04)
    assert 0 < result.converged.float().mean() < 1
    assert torch.equal(result.scores.isnan().all(2), ~result.converged)
    relative_gaps = (result.scores.sum(2) - result.changes).abs() / result.changes.abs().amax(
        1, True
    )
    assert relative_gaps[result.converged].max() <= 0.1


def test_workflow_counts_and_names_unconverged_layers(trained_folder, tmp_path):
    prepare(tmp_path, trained_folder)
    tiny.save(tmp_path / "mixture", zoo.network("mixtral"))
    config = changed(
        models=[MODEL | {"source": "mixture"}],
        tasks=[{"name": "space", "stages": ["neurons"]}],
        positions=[1],
        neurons={"tolerance": 0.04},
        report={"dpi": 50},
    )
    assert "cannot converge" in snakemake(tmp_path, config)
    results = Results(tmp_path / "results/tiny/space")
    scope = Scope.load(tmp_path / "mixture", dtype="float32", device="cpu")
    scores = pd.concat(scope.attribute(word, 1) for word in sample(results.table("dataset"), 6))
    excluded = scores.query("neuron == 0").attribution.isna()
    completeness = results.table("completeness")
    assert 0 < excluded.sum() == completeness.excluded.sum() == completeness.unconverged.sum()
    assert results.summary["unconverged_layers"] == list(completeness.query("excluded > 0").layer)
    expected = scores.groupby(["layer", "neuron"]).attribution.mean().fillna(0)
    actual = results.table("neurons").set_index(["layer", "neuron"]).mean_attribution
    np.testing.assert_allclose(actual, expected, atol=1e-6)

"""Measurements on a tiny model that has learnt to spell some words."""

import literal
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from torch.testing import assert_close

from spellscope import Scope
from spellscope.analysis.consensus import top_sets, top_share
from spellscope.errors import SpellscopeError
from spellscope.measure import quadrature
from spellscope.measure.ablation import ablate, matched_neurons, top_neurons
from spellscope.measure.attention import attention_to_word
from spellscope.measure.attribution import attribute
from spellscope.measure.causal import intervene
from spellscope.measure.lens import logit_lens
from spellscope.measure.spelling import Attempt, score, spell
from spellscope.measure.states import hidden_states
from spellscope.models import devices
from spellscope.models.engines import ENGINES
from spellscope.models.model import Model
from spellscope.models.replay import Replay
from spellscope.text.sequences import count_common_prefix

LAYERS = [1, 2, 3]


@pytest.fixture(params=ENGINES)
def speller(speller, request):
    speller.model.use(request.param)
    return speller


def test_spelling_matches_generate(speller):
    words = speller.tokens(tiny.WORDS[:40])
    speller.model.pass_tokens = 5  # so that a batch is begun in parts of different lengths
    table = spell(speller.model, speller.prompt, words)
    assert 0 < table.correct.mean() < 1
    for line, row in zip(speller.prompt.lines(words), table.itertuples(), strict=True):
        plain = literal.generate(speller, line, len(line.word) + 4)
        assert (row.word, row.output) == (line.word, plain)
        assert row.correct == (plain == " ".join(line.word))
        assert row.forced == [t == line.target(n) for n, t in literal.forced(speller, line).items()]


@pytest.mark.parametrize(
    ("output", "correct", "free"),
    [
        ("f a l s e", True, "11111"),
        ("f a l s e s", False, "11111"),
        ("f a l", False, "11100"),
        ("f al s e", False, "10000"),
        ("", False, "00000"),
    ],
)
def test_scoring(output, correct, free):
    scope = tiny.scope()
    (line,) = scope.prompt.lines(scope.tokens(["false"]))
    (row,) = score(scope.prompt, [Attempt(0, line, [], output)]).itertuples()
    assert (row.correct, row.free) == (correct, [mark == "1" for mark in free])


def test_a_generation_config_cannot_turn_on_sampling(speller):
    before = speller.spell(tiny.WORDS[:20])
    speller.model.network.generation_config.update(do_sample=True, repetition_penalty=5.0)
    pd.testing.assert_frame_equal(speller.spell(tiny.WORDS[:20]), before)


def test_no_result_depends_on_batch_or_tile(speller):
    model, prompt, words = speller.model, speller.prompt, speller.tokens(tiny.WORDS[:6])

    def measure(layers, positions):
        scores = attribute(model, prompt, words, layers, positions, tolerance=0.04)
        own = [row for row, (_, n) in enumerate(scores.queries) if n == 3], layers.index(2)
        tensors = scores.scores[own], hidden_states(model, prompt, words, layers, positions)[2, 3]
        return tensors, [
            spell(model, prompt, words),
            attention_to_word(model, prompt, words),
            logit_lens(model, prompt, words, layers, positions).query("layer == 2 & position == 3"),
            intervene(model, prompt, words, layers).query("layer == 2"),
        ]

    tensors, tables = measure(LAYERS, [1, 2, 3, 4, 5])
    model.max_tokens = 7
    small_tensors, small_tables = measure([2], [3])
    assert_close(small_tensors, tensors, atol=1e-4, rtol=1e-3)
    for small, table in zip(small_tables, tables, strict=True):
        pd.testing.assert_frame_equal(
            *(t.reset_index(drop=True) for t in (small, table)), rtol=1e-4
        )


def test_batches_shrink_when_memory_runs_out():
    def work(batch):
        if len(batch) > 3:
            raise torch.OutOfMemoryError
        return list(batch)

    assert sum(devices.in_batches(range(50), 40, work), []) == list(range(50))
    with pytest.raises(SpellscopeError, match="batch of one"):
        list(devices.in_batches(range(50), 40, lambda batch: work(range(4))))


def test_a_pass_that_ran_out_of_memory_leaves_no_trace(speller):
    words = speller.tokens(tiny.WORDS[:4], neurons=True)
    expected = attribute(speller.model, speller.prompt, words, LAYERS, [2]).scores

    def limit(_, args):
        if len(args[0]) > 20:
            raise torch.OutOfMemoryError

    speller.model.network.model.layers[2].mlp.register_forward_pre_hook(limit)
    squeezed = attribute(speller.model, speller.prompt, words, LAYERS, [2]).scores
    assert_close(squeezed, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_attributions_match_captum(kind):
    captum = pytest.importorskip("captum.attr")
    scope, word = tiny.scope(kind), tiny.WORDS[0]
    network, (line,) = scope.model.network, scope.prompt.lines(scope.tokens([word]))
    ids = torch.tensor([scope.prompt.prefix + line.tokens[: line.slots[3].query + 1]])
    fast = scope.attribute(word, 3, tolerance=0)
    for layer in LAYERS:
        module, clean = literal.activation(network, layer), []
        with module.register_forward_hook(lambda _, a, out, clean=clean: clean.append(out)):
            network(ids)

        def probability(neurons, module=module):
            def replace(_, args, out):
                return torch.cat([out[:, :-1], neurons[:, None]], 1)

            with module.register_forward_hook(replace):
                return network(ids.expand(len(neurons), -1)).logits[:, -1].softmax(-1)

        theirs = (
            captum.IntegratedGradients(probability)
            .attribute(
                clean[0][:, -1], target=line.target(3)[0], n_steps=20, method="riemann_right"
            )[0]
            .detach()
            .numpy()
        )
        ours = fast[fast.layer == layer].attribution.to_numpy()
        assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize("steps", [1, 2, 4, 5, 9, 20, 50])
def test_quadrature_is_exact_on_polynomials(steps):
    nodes, random = [], np.random.default_rng(steps)
    for added in quadrature.rounds(steps, adaptive=True):
        nodes += added
        function = np.polynomial.Polynomial(random.normal(size=max(len(nodes) - 1, 1)))
        mean, indicator = quadrature.weights(nodes, steps) @ function(np.array(nodes) / steps)
        assert mean == pytest.approx(function(np.arange(1, steps + 1) / steps).mean())
        assert indicator == pytest.approx(0, abs=1e-9)
    assert sorted(nodes) == list(range(1, steps + 1))


def test_error_control_refines_where_it_must(speller):
    arguments = speller.model, speller.prompt, speller.tokens(tiny.WORDS[:8]), LAYERS, [1, 2, 3]
    exact, rough, tight = (attribute(*arguments, tolerance=t) for t in (0, 0.04, 1e-12))
    kept = exact.converged
    assert set(rough.steps[kept].tolist()) == {4, 8, 20}
    assert (exact.steps == 20).all() and torch.equal(tight.steps == 20, kept)
    assert_close(tight.scores[kept], exact.scores[kept], atol=1e-4, rtol=1e-3)
    error = ((rough.scores - exact.scores).norm(dim=2) / exact.scores.norm(dim=2))[kept]
    assert error.mean() < 0.01 and error.max() < 0.1


def test_steps_that_are_run_ahead_count_only_where_they_are_needed(speller, monkeypatch):
    arguments = speller.model, speller.prompt, speller.tokens(tiny.WORDS[:8]), LAYERS, [1, 2, 3]
    evaluate, found, calls = Replay.evaluate, [], []
    monkeypatch.setattr("spellscope.measure.attribution.refine_integrals", lambda *_: None)
    monkeypatch.setattr(Replay, "evaluate", lambda *given: calls.append(1) or evaluate(*given))
    for pass_tokens, passes in ((0, 3), (10**6, 1)):
        monkeypatch.setattr(speller.model, "pass_tokens", pass_tokens)
        calls.clear()
        found.append(attribute(*arguments, tolerance=0.04))
        assert len(calls) == passes
    assert set(found[0].steps.flatten().tolist()) == {4, 8, 20}
    assert torch.equal(found[0].steps, found[1].steps)
    assert_close(found[0].scores, found[1].scores, atol=1e-4, rtol=1e-3, equal_nan=True)


def test_a_planted_neuron_is_found_and_matters():
    network = tiny.network("gpt2", tie_word_embeddings=False)
    scope = Scope(Model(network), tiny.tokenizer())
    words = scope.tokens([word for word in tiny.WORDS if word[0] == "a"])
    letter, mlp = scope.prompt.lines(words)[0].target(1)[0], network.transformer.h[1].mlp

    def measure():
        scores = attribute(
            scope.model, scope.prompt, words, LAYERS, [1], tolerance=0
        ).scores.numpy()
        share = top_share(top_sets(scores.reshape(len(words), -1), 1 / 384), 384).reshape(3, 128)
        return scores.mean(0), share

    assert measure()[1][1, 7] == 0
    # Neuron 7 of layer 2 is always on, and writes " a".
    mlp.c_fc.weight[:, 7], mlp.c_fc.bias[7] = 0, 5
    mlp.c_proj.weight[7] = 20 * network.lm_head.weight[letter]
    network.lm_head.weight[letter] *= 2
    scope.model.forget()
    mean, share = measure()
    assert share[1, 7] == 1
    planted = top_neurons(mean, 1)
    assert np.argwhere(planted).tolist() == [[1, 7]]
    sets = [planted & False, planted, matched_neurons(planted, [0])]
    first_right = [t.free.str[0].mean() for t in ablate(scope.model, scope.prompt, words, sets)]
    assert first_right[0] == first_right[2] == 1 and first_right[1] < 0.3


def test_the_measurements_can_be_imported_from_their_package():
    from spellscope import measure
    from spellscope.measure.probes import Prober

    assert all(getattr(measure, name).__name__ == name for name in measure.__all__)
    assert (measure.attribute, measure.Prober) == (attribute, Prober)


def test_random_neurons_match_by_layer():
    chosen = np.random.default_rng(0).random((6, 50)) < np.linspace(0, 0.4, 6)[:, None]
    first, second = (matched_neurons(chosen, [seed]) for seed in (1, 2))
    assert (first.sum(1) == chosen.sum(1)).all()
    assert not (first & chosen).any() and (first != second).any()


def test_lens_normalizes_each_layer_by_its_own_statistics(speller):
    words, network = speller.tokens(tiny.WORDS[:20]), speller.model.network
    table = logit_lens(speller.model, speller.prompt, words, LAYERS, [1, 4])
    assert table.query("layer == 1").correct.mean() < table.query("layer == 3").correct.mean()
    table = table.set_index(["layer", "position", "word"]).correct
    for line in speller.prompt.lines(words):
        states = literal.states(network, speller.prompt.prefix + line.tokens)
        best = network.lm_head(network.model.norm(states)).argmax(-1)[
            :, len(speller.prompt.prefix) :
        ]
        for layer in LAYERS:
            for n in (1, 4):
                right = best[layer - 1, line.slots[n].query] == line.target(n)[0]
                assert table[layer, n, line.word] == bool(right)


def test_causal_tests_match_their_literal_versions(speller):
    network, prefix, everyone = (
        speller.model.network,
        speller.prompt.prefix,
        speller.tokens(tiny.WORDS),
    )
    words, word = speller.tokens(tiny.WORDS[::15]), [len(prefix)]
    table = intervene(speller.model, speller.prompt, words, [1, 2, 3, 4], [1, 2, 3], everyone)
    assert table.donor.any() and table.own.any()
    lines = {line.word: line for line in speller.prompt.lines(everyone)}
    for (test, layer, name, other), rows in table.groupby(["test", "layer", "word", "donor_word"]):
        line, donor = lines[name], lines.get(other)
        if test == "block":
            edit = literal.word_hidden(network, word, layer)
        else:
            edit = literal.word_swapped(network, word, layer, prefix + donor.tokens)
        with edit:
            said = literal.forced(speller, line)
        for row in rows[rows.position > 0].itertuples():
            assert row.own == (said[row.position] == line.target(row.position))
            assert row.donor == bool(donor and said[row.position] == donor.target(row.position))


def test_swapping_from_the_first_layer_equals_running_the_donor_at_every_position(speller):
    words = speller.tokens(tiny.WORDS)
    table = intervene(speller.model, speller.prompt, words, [1], [1, 2, 3, 4]).query(
        "test == 'swap'"
    )
    assert set(table.position) == {1, 2, 3, 4} and 0 < table.donor.mean() < 1
    forced = speller.spell(tiny.WORDS).set_index("word").forced
    for row in table.itertuples():
        assert count_common_prefix(row.word, row.donor_word) == row.position - 1
        assert row.donor == forced[row.donor_word][row.position - 1]

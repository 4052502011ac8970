"""Single heads, and the controls of an ablation, against their literal versions."""

from dataclasses import replace

import literal
import literal_any
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import zoo

from spellscope import Scope
from spellscope.analysis.gathering import ablation_tables
from spellscope.analysis.readers import knockout_curve
from spellscope.config import AblationSettings, HeadSettings, Task
from spellscope.measure import attention_to_word, attribute
from spellscope.measure.ablation import compute_text_losses, size_matched_neurons
from spellscope.measure.activations import typical_activations, visit_neurons
from spellscope.measure.attention import attention_by_head
from spellscope.measure.heads import all_heads, estimate_effects, knock_out
from spellscope.measure.reading import find_readers
from spellscope.measure.specificity import ablation_trials
from spellscope.models.model import Model


def alone(model, *heads):
    chosen = np.zeros_like(all_heads(model))
    for layer, head in heads:
        chosen[layer - 1, head] = True
    return chosen


@pytest.mark.parametrize("engine", ["fast", "plain", "plain uncached"])
@pytest.mark.parametrize("task", [Task(), Task(kind="nth", shots=1), Task(kind="count", shots=1)])
def test_weights_and_knockouts(engine, task, device):
    model = Model(tiny.network().to(device)).use(engine)  # 4 heads share 2 keys
    scope = Scope(model, tiny.trained_tokenizer("byte-level"), task)
    words, prompt = scope.tokens([*tiny.WORDS[:2], "stone"]), scope.prompt
    chosen = [[(3, 1)], [(1, 2)], [(2, 0), (2, 3), (3, 1)]]
    effects = knock_out(model, prompt, words, [alone(model, *heads) for heads in chosen])
    weights = attention_by_head(model, prompt, words)
    for row, (item, tokens) in enumerate(words.items()):
        lines = prompt.lines({item: tokens})
        untouched, *hidden = (
            sum(literal.gold_log_probability(scope, line, heads) for line in lines)
            for heads in [[], *chosen]
        )
        np.testing.assert_allclose(effects[row], np.array(hidden) - untouched, atol=2e-4)
        plain = torch.stack([literal.head_attention(scope, line) for line in lines]).mean(0)
        ours = weights[weights.word == item.split()[0]][["weight", "raw_weight"]]
        np.testing.assert_allclose(ours, plain.flatten(0, 1).cpu(), rtol=1e-3, atol=1e-7)
    assert abs(effects).max() > 0.05
    layers = attention_to_word(model, prompt, words).weight
    np.testing.assert_allclose(weights.groupby(["word", "layer"]).weight.mean(), layers, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "engine"),
    [("llama", "fast"), ("llama", "plain"), ("gpt_oss", "fast"), ("lfm2", "plain")],
)
def test_the_estimate_is_exact_where_the_rest_of_the_model_is_linear(kind, engine):
    network = zoo.network(kind)
    for name, weight in network.named_parameters():
        if "self_attn" in name and name.endswith(("o_proj.weight", "out_proj.weight")):
            weight.data *= 0.02  # a head then moves so little that all after it is linear
    scope = Scope(Model(network).use(engine), tiny.tokenizer())
    words, every = scope.tokens(tiny.WORDS[:3]), np.argwhere(all_heads(scope.model))
    scope.spell(words)  # what it remembers must also serve a backward pass
    sets = [alone(scope.model, (layer + 1, head)) for layer, head in every]
    real = knock_out(scope.model, scope.prompt, words, sets)
    estimates = estimate_effects(scope.model, scope.prompt, words)[:, *every.T]
    assert np.linalg.norm(estimates - real) < 0.05 * np.linalg.norm(real)


def test_a_planted_head_is_found_and_spelling_needs_it():
    network = tiny.network(num_hidden_layers=2)
    keep = torch.zeros(2, 4, 8)
    keep[1, 2] = 1  # only head 2 of layer 2 can write anything
    handles = [
        block.self_attn.o_proj.register_forward_pre_hook(lambda _, a, own=own: a[0] * own.flatten())
        for block, own in zip(network.model.layers, keep, strict=True)
    ]
    with literal.hooks(*handles):
        tiny.train(network, 400)
    for block, own in zip(network.model.layers, keep, strict=True):
        block.self_attn.o_proj.weight *= own.flatten() + 0.01
    scope = Scope(Model(network), tiny.tokenizer())
    words, unseen = scope.tokens(tiny.WORDS[::2]), scope.tokens(tiny.WORDS[1::2])
    heads, _, knockouts = find_readers(
        scope.model, scope.prompt, words, unseen, HeadSettings(measured=3), 0
    )
    best = heads[heads["rank"] == 1].iloc[0]
    assert (best.layer, best["head"], best.measured) == (2, 2, True) and not heads.measured.all()
    assert best.estimate == heads.estimate.min()
    shares = knockout_curve(knockouts, 0).query("size == 1").set_index("set").share
    assert shares["top"] > 0.95 and abs(shares["random"]) < 0.05

    def first_letters_right(hidden):
        right = []
        for line in scope.prompt.lines(unseen):
            first = replace(line, slots={1: line.slots[1]})
            right.append(literal.gold_log_probability(scope, first, hidden) > np.log(0.5))
        return np.mean(right)

    assert first_letters_right([]) > 0.7 and first_letters_right([(2, 2)]) < 0.25


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_the_loss_on_text_and_the_mean_that_replaces_a_neuron(kind):
    scope = Scope(Model(zoo.network(kind)), tiny.tokenizer())
    model, network, text = scope.model, scope.model.network, list(range(40, 70))
    chosen = np.random.default_rng(0).random((model.depth, model.anatomy.neurons)) < 0.3
    texts = [text, text[:9], text[3:]]
    untouched, zeroed = compute_text_losses(model, texts, [chosen & False, chosen])
    for tokens, actual in zip(texts, zeroed, strict=True):
        with literal_any.ablated(model.anatomy.blocks, chosen, 1):
            logits = literal.forward(network, tokens).logits[0, 1:-1]
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[2:]))
        assert actual == pytest.approx(float(expected), rel=1e-4)
    assert abs(zeroed - untouched).min() > 1e-3

    scope = Scope(
        model, tiny.tokenizer(), Task(kind="contains", template="{letter} {word}{answer},", shots=0)
    )
    words = scope.tokens([("false", "a")])
    (line,) = scope.prompt.lines(words)
    typical = typical_activations(model, scope.prompt, words)
    seen = []
    with literal_any.parts(model.anatomy.blocks[0])[1].register_forward_pre_hook(
        lambda _, a: seen.append(a[0])
    ):
        literal.forward(network, scope.prompt.prefix + line.tokens)
    after = seen[0][0, len(scope.prompt.prefix) + line.span.stop : -1]
    np.testing.assert_allclose(typical.mean[0, : after.shape[1]], after.mean(0), atol=1e-5)
    np.testing.assert_allclose(typical.size[0, : after.shape[1]], after.abs().mean(0), atol=1e-5)

    # Where each neuron is set to its own value at a text's one token, nothing changes.
    own = np.zeros(chosen.shape, np.float32)

    def keep(layer, _, numbers, values):
        own[layer - 1, numbers[0]] = values[0]

    visit_neurons(model, scope.prompt, [line], lambda _: [0], keep)
    short = [*scope.prompt.prefix, *line.tokens[:2]]
    same, changed = (
        compute_text_losses(model, [short], [chosen & False, chosen], own * k)[:, 0] for k in (1, 2)
    )
    assert same[0] == pytest.approx(same[1], abs=1e-5) and abs(changed[1] - changed[0]) > 1e-3


def test_the_control_matches_in_size():
    sizes = np.array([[1, 9, 8.5, 2, 7, 1.2], [5, 5, 1, 1, 1, 1]])
    chosen = np.array([[1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0]], bool)
    matched = size_matched_neurons(chosen, sizes)
    assert list(np.flatnonzero(matched[0])) == [2, 5]
    assert matched[1].sum() == 4 and matched[1, 4:].all()


def test_attributions_add_up_to_the_change_in_probability_as_steps_grow(speller):
    arguments = speller.model, speller.prompt, speller.tokens(tiny.WORDS[:2]), [1, 3], [1, 2]
    change = attribute(*arguments, 1, tolerance=0).changes
    rough, fine = (
        (attribute(*arguments, n, tolerance=0).scores.sum(2) - change).abs().sum() for n in (5, 200)
    )
    assert fine < 0.02 * change.abs().sum() and fine < rough / 10


def test_the_curve_compares_all_its_sets_on_the_same_few_words(speller):
    model, words = speller.model, speller.tokens(tiny.WORDS[:12], neurons=True)
    means = {1: np.random.default_rng(0).random((model.depth, model.anatomy.neurons))}

    def tables(some, few):
        settings = AblationSettings(neurons=6, sizes=[2], control_seeds=1, curve_words=few)
        trials = ablation_trials(model, speller.prompt, means, words, some, settings, 0)
        return ablation_tables(trials.reset_index(drop=True), [1, 2], 0)

    ours, first_five = tables(words, 5), tables(dict(list(words.items())[:5]), None)
    pd.testing.assert_frame_equal(ours.ablation, tables(words, None).ablation)
    pd.testing.assert_frame_equal(ours.ablation_curve, first_five.ablation_curve)
    assert ours.ablation_curve_words.word.nunique() == 5 < ours.ablation_words.word.nunique()

"""The neurons of routed experts."""

import literal
import literal_any
import numpy as np
import pytest
import tiny
import torch
import zoo

from spellscope import Scope
from spellscope.errors import SpellscopeError
from spellscope.measure import ablate, attribute
from spellscope.measure.ablation import matched_neurons, top_neurons
from spellscope.models.engines import ENGINES
from spellscope.models.model import Model
from spellscope.models.replay import Replay
from spellscope.models.units import NONE, Units

LAYERS = [1, 2, 3, 4]


def scope_of(kind, engine="fast", device="cpu", **changes):
    return Scope(Model(zoo.network(kind, **changes).to(device)).use(engine), tiny.tokenizer())


def routes(scope, ids, layer=1, scale=1.0):
    """The last token's experts in each routed layer, when `layer` is scaled there."""
    blocks, seen = scope.model.anatomy.blocks, {}
    routed = {literal_any.parts(block)[0]: number for number, block in enumerate(blocks, 1)}
    routed.pop(None, None)

    def keep(module, args):
        seen[routed[module]] = sorted(args[1][-1].tolist())

    factors = torch.full((literal_any.width(blocks[layer - 1]),), scale, device=scope.model.device)
    with (
        literal.hooks(*(module.register_forward_pre_hook(keep) for module in routed)),
        literal_any.scaled(blocks[layer - 1], factors, slice(-1, None)),
    ):
        literal.forward(scope.model.network, ids)
    return seen


@pytest.mark.parametrize(
    ("kind", "engine"),
    [(kind, "fast") for kind in ("qwen3_moe", "olmoe", "granitemoe", "gpt_oss", "mixtral")]
    + [("deepseek_v3", engine) for engine in ENGINES],
)
def test_attributions_match_the_loop_where_a_later_router_changes_its_choice(kind, engine, device):
    scope = scope_of(kind, engine, device)
    words = scope.tokens(tiny.WORDS[:4], neurons=True)
    result = attribute(scope.model, scope.prompt, words, [2, 3], [1, 3], steps=9, tolerance=0)
    assert (result.steps == 9).all()
    lines, changed = {line.word: line for line in scope.prompt.lines(words)}, 0
    for query, (word, n) in enumerate(result.queries):
        ids = scope.prompt.prefix + lines[word].tokens[: lines[word].slots[n].query + 1]
        clean = routes(scope, ids)
        assert result.experts[query].tolist() == [clean[2], clean[3]]
        changed += routes(scope, ids, 2, 1 / 9) != clean
        ours = result.table(query).query("layer == 2").attribution.to_numpy()
        plain = literal_any.attribution(scope, lines[word], n, 2, 9).cpu().numpy()
        assert np.linalg.norm(ours - plain) < 1e-3 * np.linalg.norm(plain)
    assert changed


def test_only_active_neurons_are_kept_and_tables_name_the_expert():
    scope = scope_of("deepseek_v3", n_routed_experts=16)
    dense, mixed = Units(48), Units(24, 16, 2, 24)
    assert scope.model.anatomy.units == [dense, mixed, mixed, mixed]
    words = scope.tokens(tiny.WORDS[:1], neurons=True)
    result = attribute(scope.model, scope.prompt, words, [1, 3], [2], steps=2, tolerance=0)
    assert result.scores.shape == (1, 2, 72) and not result.scores[0, 0, 48:].any()
    assert result.experts[0, 0].tolist() == [NONE, NONE]
    neurons, scores = result.of_layer(3)
    table = scope.attribute(tiny.WORDS[0], 2, steps=2, tolerance=0).query("layer == 3")
    assert list(table.expert) == [*np.repeat(range(16), 24), *[NONE] * 24]
    active = table[table.attribution != 0]
    assert set(active.expert) == {*result.experts[0, 1].tolist(), NONE}
    assert list(active.neuron) == list(neurons[0])
    np.testing.assert_allclose(active.attribution, scores[0], rtol=1e-3, atol=1e-9)


def test_a_tie_that_rounding_settles_otherwise_moves_no_score_to_another_expert():
    scope = scope_of("mixtral")
    (line,) = scope.prompt.lines(scope.tokens(tiny.WORDS[:1], neurons=True))
    replay = Replay(scope.model, scope.prompt.prefix, [(line, 2)])
    request = torch.tensor([0]), torch.tensor([2]), torch.tensor([0.5])
    scores = replay.evaluate(*request)[0].view(2, 48)
    first, second = replay.experts[0, 1].tolist()
    other = min({0, 1, 2, 3} - {first, second})
    replay.experts[0, 1] = torch.tensor([second, other])  # as if an earlier row had gone there
    again = replay.evaluate(*request)[0].view(2, 48)
    assert torch.equal(again[0], scores[1]) and not again[1].any()


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_a_neuron_planted_in_one_expert_is_found_and_matters(engine):
    scope = scope_of("gpt_oss", engine, tie_word_embeddings=False)
    network, units = scope.model.network, scope.model.anatomy.units
    words = scope.tokens([word for word in tiny.WORDS if word[0] == "a"], neurons=True)
    letter, mlp = scope.prompt.lines(words)[0].target(1)[0], network.model.layers[1].mlp

    def strongest():
        result = attribute(scope.model, scope.prompt, words, LAYERS, [1], steps=8, tolerance=0)
        tables = [result.table(query).attribution for query in range(len(words))]
        return top_neurons(np.mean(tables, 0).reshape(4, -1), 1, units)

    mlp.router.bias[3] = 20  # every token goes to expert 3
    scope.model.forget()
    assert not strongest()[1, 3 * 48 + 7]
    # Its neuron 7 is always on, and writes " a".
    mlp.experts.gate_up_proj[3, :, 14:16], mlp.experts.gate_up_proj_bias[3, 14:16] = 0, 3
    mlp.experts.down_proj[3, 7] = 10 * network.lm_head.weight[letter]
    network.lm_head.weight[letter] *= 2
    scope.model.forget()
    planted = strongest()
    assert np.argwhere(planted).tolist() == [[1, 3 * 48 + 7]]
    same_unit_elsewhere = np.roll(planted, -48, 1)
    sets = [planted & False, planted, matched_neurons(planted, [0], units), same_unit_elsewhere]
    right = [table.free.str[0].mean() for table in ablate(scope.model, scope.prompt, words, sets)]
    assert right[0] == right[2] == right[3] == 1 and right[1] < 0.3


def test_sets_keep_to_real_neurons_and_controls_to_the_same_experts():
    units = [Units(10), Units(8, 4, 2, 10)]
    mean = -np.random.default_rng(0).random((2, 48))
    mean[0, 10:] = 0  # the first layer has no such neurons
    top = top_neurons(mean, 9, units)
    assert top.sum() == 9 and not top[0, 10:].any()
    control = matched_neurons(top, [0], units)
    for own, ours, theirs in zip(units, top, control, strict=True):
        experts = [own.expert_of(np.flatnonzero(row)).tolist() for row in (ours, theirs)]
        assert experts[0] == experts[1] and not theirs[own.width :].any()
    assert not (top & control).any()


def test_a_set_of_another_shape_is_refused():
    scope = scope_of("mixtral")
    with pytest.raises(SpellscopeError, match=r"shape \(4, 192\), not \(4, 48\)"):
        ablate(scope.model, scope.prompt, scope.tokens(tiny.WORDS[:1]), [np.zeros((4, 48), bool)])

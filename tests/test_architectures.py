"""Every fast path against its literal version, on a tiny random model of each architecture."""

import literal
import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close

from spellscope import Scope
from spellscope.config import AnatomyOverride, Task
from spellscope.errors import SpellscopeError, Unsupported
from spellscope.measure.ablation import ablate
from spellscope.measure.attention import attention_to_word
from spellscope.measure.attribution import attribute
from spellscope.measure.spelling import Decoder
from spellscope.measure.states import hidden_states
from spellscope.models.model import Model

LAYERS = [1, 2, 3]
# Beside the architectures: other tasks, and letters that take several tokens.
CASES = {kind: {"kind": kind} for kind in tiny.ARCHITECTURES} | {
    "slash": {"task": Task(separator="/")},
    "reverse": {"task": Task(kind="reverse")},
    "nth": {"task": Task(kind="nth")},
    "german": {"alphabet": "german"},
    "kana": {"alphabet": "kana", "kind": "mistral"},
    "no bos": {"text": tiny.tokenizer(bos=False)},
    "plain, kana": {"alphabet": "kana", "kind": "mistral", "engine": "plain"},
    "plain, nth": {"task": Task(kind="nth"), "kind": "gemma2", "engine": "plain"},
    "uncached, german": {"alphabet": "german", "engine": "plain uncached"},
}


@pytest.fixture(params=CASES)
def case(request, device):
    settings = CASES[request.param]
    scope = tiny.scope(**{"engine": "fast"} | settings, device=device)
    words = {"german": tiny.GERMAN[:3], "kana": tiny.KANA}.get(settings.get("alphabet"))
    words = words or tiny.WORDS[:3]
    return scope, scope.tokens(words, neurons=True)


def test_states(case):
    scope, words = case
    prompt, network = scope.prompt, scope.model.network
    states = hidden_states(scope.model, prompt, words, [0, *LAYERS], [1, 3, 5])
    for line in prompt.lines(words):
        plain = literal.states(network, prompt.prefix + line.tokens).cpu()
        for n in {1, 3, 5} & set(line.slots):
            row = [word for word in words if len(word) >= n].index(line.word)
            fast = torch.stack([states[layer, n][row] for layer in LAYERS])
            assert_close(
                fast, plain[:, len(prompt.prefix) + line.slots[n].query], atol=2e-4, rtol=1e-4
            )
            embedded = network.get_input_embeddings()(scope.model.tensor(words[line.word]))
            assert_close(states[0, n][row], embedded.cpu())


@pytest.mark.parametrize("draft", [True, False])
def test_spelling(case, draft):
    scope, words = case
    lines = scope.prompt.lines(words)[:3]
    for line, attempt in zip(
        lines, Decoder(scope.model, scope.prompt).decode(lines, draft), strict=True
    ):
        written = len(attempt.tokens) - line.start - 1
        assert attempt.output == scope.prompt.form.read(literal.generate(scope, line, written))


def test_attributions(case):
    scope, words = case
    words = dict(list(words.items())[:2])
    result = attribute(scope.model, scope.prompt, words, LAYERS, [1, 3], steps=4, tolerance=0)
    lines = {(line.word, n): line for line in scope.prompt.lines(words) for n in line.slots}
    assert result.queries == [(word, n) for word in words for n in (1, 3)]
    for (word, n), scores in zip(result.queries, result.scores, strict=True):
        for layer in LAYERS:
            plain = literal.attribution(scope, lines[word, n], n, layer, steps=4).cpu()
            assert (scores[layer - 1] - plain).norm() < 1e-3 * plain.norm()


def test_ablation(case, monkeypatch):
    scope, words = case
    words = dict(list(words.items())[:1])
    shape = (3, scope.model.anatomy.neurons)
    sets = [np.random.default_rng(seed).random(shape) < 0.4 for seed in (0, 1)]
    attempts, decode = [], Decoder.decode
    monkeypatch.setattr(
        Decoder, "decode", lambda *a, **k: attempts.extend(decode(*a, **k)) or attempts
    )
    ablate(scope.model, scope.prompt, words, sets)
    for neurons, attempt in zip(sets, attempts[:: len(attempts) // 2], strict=True):
        line, prefix = attempt.line, scope.prompt.prefix
        with literal.ablated(scope.model.network, neurons, len(prefix) + 1):
            logits = literal.forward(
                scope.model.network, prefix + tuple(attempt.tokens[:-1])
            ).logits
        greedy = logits[0, len(prefix) + line.start :].argmax(-1).tolist()
        assert attempt.tokens[line.start + 1 :] == greedy


def test_attention(case):
    scope, words = case
    table = attention_to_word(scope.model, scope.prompt, words)
    for word, token in words.items():
        plain = [literal.attention(scope, line) for line in scope.prompt.lines({word: token})]
        fast = table[table.word == word][["weight", "raw_weight"]].to_numpy()
        np.testing.assert_allclose(fast, torch.stack(plain).mean(0).cpu(), rtol=1e-3, atol=1e-7)


def test_bfloat16_passes_the_self_check_and_keeps_its_weights(device):
    network = tiny.network("gemma2").to(device, torch.bfloat16)
    Scope(Model(network), tiny.tokenizer()).tokens(tiny.WORDS[:1], neurons=True)
    assert {weight.dtype for weight in network.parameters()} == {torch.bfloat16}


def test_an_override_names_the_blocks_and_the_neurons():
    network = tiny.network(intermediate_size=32)  # as wide as the residual stream
    override = AnatomyOverride(blocks="model.layers", ffn_output="mlp.down_proj")
    for model in (Model(network), Model(network, override)):
        scope = Scope(model, tiny.tokenizer())
        fast = scope.attribute(tiny.WORDS[0], 2, tolerance=0).query("layer == 2").attribution
        (line,) = scope.prompt.lines(scope.tokens(tiny.WORDS[:1]))
        plain = literal.attribution(scope, line, 2, 2)
        np.testing.assert_allclose(fast, plain, rtol=1e-2, atol=1e-9)
    other = Model(network, AnatomyOverride(ffn_output="self_attn.o_proj")).anatomy
    assert other.sites[1].projection is network.model.layers[1].self_attn.o_proj
    for wrong in ({"blocks": "model.norm"}, {"ffn_output": "mlp.out"}, {"ffn_output": "mlp"}):
        with pytest.raises(Unsupported, match=f"anatomy.{next(iter(wrong))}"):
            Model(network, AnatomyOverride(**wrong)).anatomy.neurons  # noqa: B018


@pytest.mark.parametrize("stage", ["spell", "attention", "states", "attribute"])
def test_non_finite_values_fail(stage):
    scope, word = tiny.scope(), tiny.WORDS[1]
    token = scope.tokens([word], neurons=True)[word]
    scope.model.network.get_input_embeddings().weight[token] = torch.nan
    arguments = {"states": ([word], 2, 1), "attribute": (word, 1)}.get(stage, ([word],))
    with pytest.raises(SpellscopeError, match="non-finite"):
        getattr(scope, stage)(*arguments)

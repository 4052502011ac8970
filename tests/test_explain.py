"""One word: the notebook's calls, and the page that is built from them."""

import re

import literal
import numpy as np
import pytest
import tiny
import torch
import zoo
from studies import spellscope

from spellscope import Scope
from spellscope.analysis.results import Results
from spellscope.errors import SpellscopeError
from spellscope.models.model import Model
from spellscope.text.dataset import sample

WORD = tiny.WORDS[0]


def test_lens_probabilities_and_activations(speller):
    network, start = speller.model.network, len(speller.prompt.prefix)
    (line,) = speller.prompt.lines(speller.tokens([WORD]))
    ids, queries = speller.prompt.prefix + line.tokens, [start + q for q, _ in line.slots.values()]
    seen = []
    with network.model.layers[1].mlp.down_proj.register_forward_pre_hook(
        lambda _, a: seen.append(a[0])
    ):
        states = literal.states(network, ids)[:, queries]
    probabilities = network.lm_head(network.model.norm(states)).softmax(-1)
    plain = probabilities[:, range(len(WORD)), [ids[query + 1] for query in queries]]
    np.testing.assert_allclose(speller.lens([WORD]).probability, plain.flatten().cpu(), rtol=1e-3)
    ours = speller.activations([WORD], [(2, 7)])
    assert list(ours.position) == list(line.slots)
    np.testing.assert_allclose(ours.activation, seen[0][0, queries, 7].cpu(), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_a_neuron_promotes_the_token_that_it_was_made_to_write(kind):
    network = zoo.network(kind, tie_word_embeddings=False)
    mlp, written = literal.blocks(network)[1].mlp, network.lm_head.weight.data[300]
    if kind == "qwen3_moe":
        neuron = 2 * mlp.experts.down_proj.shape[2] + 5
        mlp.experts.down_proj.data[2, :, 5] = written
    else:
        neuron = 5
        (mlp.c_proj.weight.data if kind == "gpt2" else mlp.down_proj.weight.data.T)[5] = written
    written *= 3
    scope = Scope(Model(network), tiny.tokenizer())
    assert scope.promoted(2, neuron).token_id[0] == 300
    assert 300 not in set(scope.promoted(2, neuron, sign=-1).token_id)


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_spelling_with_neurons_zeroed_and_heads_blind(speller, engine):
    speller.model.use(engine)
    network, start = speller.model.network, len(speller.prompt.prefix)
    words, neurons = [*tiny.WORDS[:6], "tlnosa"], np.zeros((3, 48), bool)
    neurons[0, :20] = True
    table = speller.spell(words, np.argwhere(neurons) + [1, 0], [(3, head) for head in range(4)])
    assert list(table.output) != list(speller.spell(words).output)
    for line, output in zip(speller.prompt.lines(speller.tokens(words)), table.output, strict=True):
        word = [start + index for index in line.span]
        with literal.ablated(network, neurons, word[-1] + 1), literal.word_hidden(network, word, 3):
            assert output == literal.generate(speller, line, len(line.word) + 4)
    with pytest.raises(SpellscopeError, match="no head 4 in layer 1"):
        speller.spell(words, heads=[(1, 4)])


def test_a_swap_with_a_chosen_donor(speller):
    spelled = speller.spell(tiny.WORDS).query("correct").word
    word, donor = next((a, b) for a in spelled for b in spelled if a[0] == b[0] and a[1] != b[1])
    table = speller.swap(word, donor).query("word == @word").set_index("layer")
    assert set(table.position) == {2} and table.donor[1] and table.own[4]
    with pytest.raises(SpellscopeError, match="as many tokens"):
        speller.swap(word, "tlnosa")


def test_the_pages_numbers_are_the_workflows(finished):
    run, scope = Results(finished / "results/tiny/space"), Scope.load(finished / "model")
    words = list(sample(run.table("dataset"), 6))
    pages = [scope.explain(word) for word in words]
    stored = run.table("head_words").query("word == @words[0]")
    for column in ("weight", "estimate"):
        np.testing.assert_allclose(pages[0].heads[column], stored[column], rtol=1e-3, atol=1e-5)
    assert [page.trials.output.iloc[0] for page in pages] == list(run.table("spelling").output[:6])
    members = run.table("neuron_words").query("word == @words[0]")
    common = run.table("neurons").query("top_share >= 0.25")[["position", "layer", "neuron"]]
    shown = pages[0].neurons.merge(common)
    assert len(shown) and len(shown.merge(members)) == len(shown)


@pytest.mark.parametrize("kind", ["mamba2", "llama4_text"])
def test_a_page_says_what_does_not_apply(kind):
    page = Scope(Model(zoo.network(kind)), tiny.tokenizer()).explain("Stone")
    assert page.html.count("This does not apply") == 1
    assert page._repr_html_().startswith("<iframe sandbox") and "<h1" not in page._repr_html_()


def test_the_command_writes_one_offline_page_in_which_text_stays_text(tmp_path):
    torch.manual_seed(0)
    tiny.network().save_pretrained(tmp_path)
    tiny.trained_tokenizer("byte-level").save_pretrained(tmp_path)
    task = ["--chat", "--system", "<b>Hi</b>", "--kind", "count", "--letter", "r", "--shots", "1"]
    spellscope("explain", tmp_path, "strawberry", *task, "--output", tmp_path / "out/page.html")
    page = (tmp_path / "out/page.html").read_text()
    assert "<b>" not in page and "&lt;" in page and not re.search("src=|href=|<script", page)
    assert "<tr><th>3</th>" in page
    assert "not a word" in spellscope("explain", "absent/model", "<b>x", succeeds=False)
    assert "unknown field" in spellscope("explain", "m", "w", "--template", "{x}", succeeds=False)

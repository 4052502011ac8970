"""Which engine a model gets, and that what it then measures is right."""

import every_type
import literal
import pytest
import tiny
import torch
import transformers
import zoo
from transformers import AutoConfig, AutoModelForCausalLM

from spellscope import Scope
from spellscope.config import AnatomyOverride
from spellscope.errors import SpellscopeError, Unsupported
from spellscope.measure import attention_to_word, intervene
from spellscope.models import edits, products
from spellscope.models.anatomy import Anatomy
from spellscope.models.fast import FastPass
from spellscope.models.model import Model
from spellscope.models.units import Units

PLAIN = ("plain", "plain uncached")  # which of them depends on the version of transformers
FAMILIES = {
    "llama": ("fast",),
    "mixtral": ("fast",),
    "deepseek_v3": ("fast",),  # latent attention, a dense layer and shared experts
    "gpt_oss": ("fast",),  # sinks, and transposed experts with biases
    "gemma4_text": ("fast",),  # an embedding for each layer, and shared keys and values
    "gemma3n_text": PLAIN,  # several residual streams
    "gpt_bigcode": PLAIN,
    "bloom": PLAIN,  # attention in its own code
    "deepseek_v4": PLAIN,  # compressed keys after the tokens' own
    "mamba": PLAIN,
    "jamba": PLAIN,
    "qwen3_next": PLAIN,
    "lfm2": PLAIN,
    "nemotron_h": PLAIN,  # blocks that are only a mixer, or only an FFN
    "rwkv": PLAIN,
}


def scope_of(network):
    return Scope(Model(network), tiny.tokenizer())


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_matches_the_literal_versions(kind):
    row = every_type.examine(kind)
    assert row["result"] == "works" and row["engine"] in FAMILIES[kind], row


@pytest.mark.parametrize(
    ("kind", "result", "cause"),
    [
        ("xlnet", "refused", "xlnet"),
        ("cpmant", "refused", "one state for each token"),
        ("llama4_text", "no neurons", "code of its own"),
    ],
)
def test_what_cannot_be_measured_is_known_without_weights(kind, result, cause):
    row = every_type.examine(kind)
    assert row["result"] == result and cause in row["cause"]


def test_an_encoder_is_refused():
    with pytest.raises(Unsupported, match="not causal"):
        Model(tiny.network("bert"))


def test_the_anatomy_of_a_full_size_mixture_needs_no_weights():
    shape = {"num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 768}
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **shape))
    anatomy = Anatomy(network, AnatomyOverride())
    assert anatomy.units == [Units(0, 128, 8, 768)] * 48 and anatomy.engine == "fast"
    assert all(weight.is_meta for weight in network.parameters())


def test_what_has_no_meaning_has_no_rows():
    for kind, layers in {"mamba2": [], "lfm2": [2, 4]}.items():
        scope = scope_of(zoo.network(kind))
        arguments = scope.model, scope.prompt, scope.tokens(tiny.WORDS[:2])
        assert sorted(set(attention_to_word(*arguments).layer)) == layers
        assert set(intervene(*arguments, [1, 5]).test) == {"swap"}
        assert {units.kind for units in scope.model.anatomy.units} == {"ffn" if layers else "mixer"}


def test_the_network_is_left_as_it_was():
    network = AutoModelForCausalLM.from_config(zoo.config("mixtral"), attn_implementation="sdpa")
    scope, ids = scope_of(network.bfloat16()), list(range(300, 320))
    before = literal.forward(network, ids).logits
    scope.attribute(tiny.WORDS[0], 1, steps=2)
    assert network.config._attn_implementation == "sdpa"
    assert not any(m._forward_hooks or "forward" in vars(m) for m in network.model.layers.modules())
    assert torch.equal(literal.forward(network, ids).logits, before)


def mix_tokens(network, shift):
    def hook(_, args, output):
        return output + 0.02 * torch.nn.functional.pad(output, (0, 0, shift, -shift))

    network.model.layers[1].mlp.register_forward_hook(hook)
    return network


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_slight_mixing_of_tokens_outside_attention_fails_the_self_check(dtype):
    # No mask hides the word from it, and nothing in the model's structure shows that.
    with pytest.raises(Unsupported, match="word hidden"):
        scope_of(mix_tokens(tiny.network().to(dtype), 1)).spell(tiny.WORDS[:1])
    with pytest.raises(Unsupported, match="failed the self-check"):
        scope_of(mix_tokens(tiny.network().to(dtype), -1)).spell(tiny.WORDS[:1])


def test_a_model_that_fails_on_the_fast_engine_goes_to_the_plain_one():
    # Llama 4 attends within chunks, of which the fast engine knows nothing.
    scope = scope_of(zoo.network("llama4_text"))
    assert scope.model.engine == "fast"
    scope.spell(tiny.WORDS[:1])
    assert scope.model.provenance()["engine"] in PLAIN and "differ" in scope.model.faults["fast"]

    with pytest.raises(Unsupported, match="on the fast engine"):
        Scope(scope.model.use("fast"), tiny.tokenizer()).spell(tiny.WORDS[:1])
    with pytest.raises(SpellscopeError, match="must be auto or one of"):
        scope.model.use("quick")


def test_a_swap_of_the_states_alone_fails_the_self_check(monkeypatch):
    def add_copies(step, *arguments):
        edits.add_causal_copies(step, *arguments)
        swap = step.on_input
        step.on_input = lambda layer, carried: swap(layer, carried[:1])

    monkeypatch.setattr("spellscope.models.selfcheck.add_causal_copies", add_copies)
    scope_of(zoo.network("llama")).tokens(tiny.WORDS[:1])
    with pytest.raises(Unsupported, match="word swapped"):
        scope_of(zoo.network("gemma4_text")).tokens(tiny.WORDS[:1])


def test_a_wrong_gradient_fails_the_self_check(monkeypatch):
    attention = FastPass.attention

    def without_gradient(self, query, *arguments, **options):
        return attention(self, query.detach(), *arguments, **options)

    monkeypatch.setattr(FastPass, "attention", without_gradient)
    scope = tiny.scope()
    scope.tokens(tiny.WORDS[:1], neurons=True)
    assert scope.model.engine == "plain" and "attributions" in scope.model.faults["fast"]


def test_a_mixture_keeps_its_engine_when_one_try_is_upset(monkeypatch):
    scope, attention = scope_of(zoo.network("mixtral")), FastPass.attention

    def upset(self, *arguments, **options):  # as by a tie among the prefix's first tokens
        output, _ = attention(self, *arguments, **options)
        return output * (2 if self.tokens[0, 0] == scope.prompt.prefix[0] else 1), None

    monkeypatch.setattr(FastPass, "attention", upset)
    scope.tokens(tiny.WORDS[:1])
    assert scope.model.engine == "fast"
    monkeypatch.setattr("spellscope.models.selfcheck._MIXTURE_TRIES", 1)
    scope.tokens(tiny.WORDS[:1], neurons=True)
    assert scope.model.engine == "plain"


def test_inexact_split_products_fail_the_self_check(monkeypatch):
    monkeypatch.setattr(products, "_bfloat16_product", lambda a, b: (a @ b).float())
    model = Model(tiny.network().bfloat16(), products="split bfloat16")
    with pytest.raises(SpellscopeError, match="Split bfloat16 products are off"):
        Scope(model, tiny.tokenizer()).attribute(tiny.WORDS[0], 1)


def test_the_zoo_has_every_type():
    listed = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    types = set(zoo.types())
    assert set(FAMILIES) <= types and not {"bert", "bart", "gemma3"} & types
    assert len(types) > len(listed) / 2

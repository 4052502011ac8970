"""PEFT adapters: by `adapter`, as the `source`, and in a series."""

import shutil

import peft
import pytest
import tiny
import torch
from folders import assert_loads_as, assert_refused, edit_json, edit_tensors, load, truncate

from spellscope import Scope
from spellscope.config import ModelEntry, parse_config
from spellscope.models.digest import weights_digest
from spellscope.models.loading import load_model
from spellscope.study.survey import survey

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"]} | changes)


def tune(root, config=None, network=None, name="adapter", seed=0, rows=None):
    """Save `base` and an adapter with random weights, and return the unmerged model."""
    network = network or tiny.network()
    network.name_or_path = str(tiny.save(root / "base", network))
    if rows:
        network.resize_token_embeddings(rows)
    model = peft.get_peft_model(network, config or lora())
    torch.manual_seed(seed)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(root / name, save_embedding_layers=bool(rows))
    return model


def test_an_adapters_results_equal_its_merged_copys(tmp_path):
    tiny.save(tmp_path / "merged", tune(tmp_path).merge_and_unload())
    merged, base = load(tmp_path / "merged"), load(tmp_path / "base")
    wanted = merged.attribute("false", 2, steps=3)
    assert not base.attribute("false", 2, steps=3).equals(wanted)
    for scope in (
        load(tmp_path / "adapter"),
        load(tmp_path / "base", adapter=tmp_path / "adapter"),
    ):
        assert weights_digest(scope.model.network) == weights_digest(merged.model.network)
        assert scope.attribute("false", 2, steps=3).equals(wanted)


TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (lora(use_dora=True, use_rslora=True, lora_dropout=0.5), {}),
        (lora(init_lora_weights="pissa"), {}),
        (lora(target_modules=["lm_head"]), TIED),
        (lora(target_modules=["embed_tokens"]), TIED),
        (lora(modules_to_save=["lm_head", "norm"]), TIED),
        (lora(modules_to_save=["embed_tokens"]), TIED),
        (lora(trainable_token_indices=[3, 4]), TIED),
        (lora(target_modules=["c_attn"], fan_in_fan_out=True), {"kind": "gpt2"}),
        (
            lora(target_modules=["q_proj"], target_parameters=["experts.down_proj"]),
            {"kind": "mixtral"},
        ),
        (
            peft.IA3Config(
                target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]
            ),
            {},
        ),
    ],
)
def test_merging_keeps_what_the_adapter_computes(tmp_path, config, shape):
    model = tune(tmp_path, config, tiny.network(**shape))
    assert_loads_as(tmp_path / "adapter", model, tolerance=2e-4)


@pytest.mark.parametrize("shape", [{}, TIED])
def test_an_adapter_with_added_tokens_brings_its_tokenizer(tmp_path, shape):
    model = tune(tmp_path, network=tiny.network(**shape), rows=456)
    tiny.tokenizer(extra=[" added"]).save_pretrained(tmp_path / "adapter")
    assert "added" in assert_loads_as(tmp_path / "adapter", model, tolerance=2e-4).vocabulary


def test_a_bfloat16_base_does_not_round_the_adapter_away(tmp_path, monkeypatch):
    tune(tmp_path, network=tiny.network().bfloat16())
    wanted = weights_digest(load(tmp_path / "adapter").model.network)
    monkeypatch.setattr("spellscope.models.loading.choose_dtype", lambda *_: torch.bfloat16)
    assert weights_digest(Scope.load(tmp_path / "adapter", device="cpu").model.network) == wanted
    # Passes in bfloat16 get the merged weights rounded once, as a merged copy's would be.
    entry = ModelEntry(name="tuned", source=str(tmp_path / "adapter"))
    model = load_model(
        tmp_path / "base", entry, None, "cpu", "forward", "bfloat16", tmp_path / "adapter"
    )
    rounded = load(tmp_path / "adapter").model.network.bfloat16()
    assert weights_digest(model.network) == weights_digest(rounded)


def test_beside_full_weights_the_setting_decides(tmp_path):
    model, base = tune(tmp_path), tmp_path / "base"
    shutil.copy(base / "config.json", tmp_path / "adapter")
    assert_loads_as(tmp_path / "adapter", model, tolerance=2e-4)
    shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)
    assert_refused(base, "ambiguous.*`adapter: false`")
    assert_loads_as(base, tiny.network(), adapter=False)
    assert_loads_as(base, model, tolerance=2e-4, adapter=str(base))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda at: edit_tensors(at / WEIGHTS, drop=f"{QUERY}.lora_B"), "lacks .*q_proj.lora_B"),
        (lambda at: edit_json(at / CONFIG, target_modules=["q_proj"]), "no use for .*down_proj"),
        (lambda at: edit_json(at / CONFIG, target_modules=["c_attn"]), "does not fit.*c_attn"),
        (lambda at: edit_json(at / CONFIG, modules_to_save=["lm_head"]), "lacks .*lm_head"),
        (lambda at: edit_json(at / CONFIG, r=4), "lora_A.* of another shape"),
        (lambda at: edit_json(at / CONFIG, use_future=True), "would ignore use_future"),
        (lambda at: edit_json(at / CONFIG, peft_type="NEW"), "newer peft"),
        (lambda at: edit_json(at / CONFIG, task_type="SEQ_CLS"), "not one for a causal"),
        (lambda at: edit_json(at / CONFIG, init_lora_weights="pissa_niter_4"), "changed its base"),
        (lambda at: edit_json(at / CONFIG, base_model_name_or_path="/gone"), "folder /gone"),
        (lambda at: edit_json(at / CONFIG, base_model_name_or_path=None), "not name its base"),
        (lambda at: truncate(at / WEIGHTS), f"{WEIGHTS} is truncated"),
        (lambda at: (at / WEIGHTS).unlink(), "no adapter weights"),
        (lambda at: torch.save({"a": torch.ones(1)}, at / "adapter_model.bin"), "ambiguous"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, spoil, cause):
    tune(tmp_path)
    spoil(tmp_path / "adapter")
    assert_refused(tmp_path / "adapter", cause)


def test_what_cannot_be_merged_is_refused(tmp_path):
    tune(tmp_path, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert_refused(tmp_path / "adapter", "PROMPT_TUNING.* cannot be merged")
    assert_refused(tmp_path / "adapter", "itself an adapter", adapter=str(tmp_path / "adapter"))


def test_an_adapter_cannot_be_forgotten(tmp_path):
    tune(tmp_path)
    entry = ModelEntry(name="tuned", source=str(tmp_path / "adapter"))
    with pytest.raises(TypeError, match="has an adapter"):
        load_model(tmp_path / "base", entry, tiny.tokenizer())


def test_each_step_of_a_series_is_known_by_its_adapter_and_its_base(tmp_path, monkeypatch):
    def identities():
        facts = survey(parse_config({"models": [model]})).facts.values()
        assert [one.depth for one in facts] == [3] * 3
        return [one.weights for one in facts]

    monkeypatch.chdir(tmp_path)
    tune(tmp_path, name="one"), tune(tmp_path, name="two", seed=1)
    steps = [{"step": 0}, {"step": 1, "adapter": "one"}, {"step": 2, "source": "two"}]
    model = {"name": "tuned", "source": "base", "checkpoints": steps}
    first = identities()
    assert len(set(first)) == 3
    edit_json(tmp_path / "one" / CONFIG, lora_alpha=1)
    second = identities()
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, True]
    tiny.save(tmp_path / "base", tiny.network(seed=1))
    assert not set(identities()) & set(second)


def test_a_hub_adapter_and_its_base_are_pinned(tmp_path, hub_server):
    model = tune(tmp_path)
    edit_json(tmp_path / "adapter" / CONFIG, base_model_name_or_path="hub/base", revision="v2")
    base_commit = hub_server.publish("hub/base", tmp_path / "base", "v2")
    adapter_commit = hub_server.publish("hub/adapter", tmp_path / "adapter")
    config = parse_config({"models": [{"name": "tuned", "source": "hub/adapter"}]})
    places = survey(config, tmp_path).facts["tuned"].places
    assert places["weights"] == ("hub/base", base_commit)
    assert places["adapter"] == ("hub/adapter", adapter_commit)
    hub_server.requests.clear()
    assert survey(config, tmp_path).facts["tuned"].places == places and not hub_server.requests
    assert weights_digest(load("hub/adapter").model.network) == weights_digest(
        model.merge_and_unload()
    )


@pytest.mark.parametrize("shape", [{}, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [450, 451]},
    ],
    ids=str,
)
def test_trained_added_tokens_are_merged(tmp_path, options, shape):
    model = tune(tmp_path, lora(**options), tiny.network(**shape), rows=456)
    scope = assert_loads_as(tmp_path / "adapter", model, tolerance=2e-4)
    added = torch.tensor([[450, 451, 455]])
    torch.testing.assert_close(scope.model.network(added).logits, model(added).logits)


@pytest.mark.parametrize("has_bias", [False, True])
def test_lora_bias_is_merged(tmp_path, has_bias):
    network = tiny.network(attention_bias=has_bias, mlp_bias=has_bias)
    model = tune(tmp_path, lora(lora_bias=True), network)
    scope = assert_loads_as(tmp_path / "adapter", model, tolerance=2e-4)
    assert len(scope.attribute("false", 2, steps=2, tolerance=0)) == 3 * 48  # passes the self-check


# What each type needs to fit the tiny model, besides its defaults.
TYPE_OPTIONS = {
    "ADALORA": {"total_step": 10, "r": 8},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 8},
    "OFT": {"r": 0, "oft_block_size": 8},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"token_indices": [3, 4], "target_modules": ["embed_tokens"]},
    "VBLORA": {"vector_length": 8},
    "WAVEFT": {"n_frequency": 20},
}
UNMERGEABLE = {"ADAPTION_PROMPT", "CARTRIDGE", "CPT", "LILY", "POLY", "SHADOW", "XLORA"}
UNMERGEABLE |= {"MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "PROMPT_TUNING"}


@pytest.mark.parametrize("name", [kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING])
def test_every_peft_type_equals_its_forward_pass_or_is_rejected(tmp_path, name):
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[name]
    common = {"target_modules": ["q_proj", "down_proj"], "num_virtual_tokens": 2, "r": 4}
    options = {
        key: value for key, value in common.items() if key in config_class.__dataclass_fields__
    }
    config = config_class(task_type="CAUSAL_LM", **options | TYPE_OPTIONS.get(name, {}))
    model = tune(tmp_path, config, tiny.network(use_cache=False))
    torch.manual_seed(1)  # loading must not depend on repeating training's random numbers
    if name not in UNMERGEABLE:
        assert_loads_as(tmp_path / "adapter", model, tolerance=2e-4)
        return
    assert_refused(tmp_path / "adapter", "cannot be merged")
    if name != "XLORA":  # it has no experts here, so peft finds nothing to merge
        with pytest.raises((AttributeError, NotImplementedError, TypeError, ValueError)):
            model.base_model.merge_and_unload()

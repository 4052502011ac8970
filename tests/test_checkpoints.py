"""The model that is measured is the model in the folder, or it is refused by name."""

import shutil

import pytest
import tiny
import torch
from folders import (
    POINTER,
    assert_loads_as,
    assert_refused,
    check,
    edit_json,
    edit_tensors,
    load,
    sharded,
    truncate,
)
from safetensors.torch import load_file, save_file

from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.models import hub
from spellscope.models.checkpoint import check_checkpoint
from spellscope.models.digest import weights_digest

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tmp_path / "model")


@pytest.mark.parametrize(
    ("add", "drop", "cause"),
    [
        ({f"{UP}.lora_A.weight": torch.ones(2, 32)}, None, f"{UP}.lora_A.*merge_and_unload"),
        ({f"{UP}.bias": torch.ones(48)}, None, f"not use: {UP}.bias"),
        ({"model.layers.3.mlp.up_proj.weight": torch.ones(48, 32)}, None, "not use: .*layers.3"),
        ({f"{UP}.weight_scale": torch.ones(1)}, None, "weight_scale.*quantized"),
        ({f"{UP}.weight": torch.ones(48, 32).to(torch.float8_e4m3fn)}, None, f"float8.*{UP}"),
        ({f"{UP}.weight": torch.ones(48, 32).to(torch.int8)}, None, f"int8.*{UP}"),
        ({f"{UP}.weight": torch.ones(40, 32)}, None, rf"{UP}.weight \(\[40, 32\], not \[48, 32"),
        ({"model.embed_tokens.weight": torch.ones(450, 32)}, None, "embed_tokens.*vocab_size"),
        ({}, UP, f"lacks weights, which would be random: {UP}"),
        ({}, "lm_head", "lm_head.weight.*tie_word_embeddings"),
    ],
)
def test_tensors_that_do_not_fit_are_named(folder, add, drop, cause):
    edit_tensors(folder / WEIGHTS, add, drop)
    assert_refused(folder, cause)


def test_a_model_saved_inside_a_wrapper(folder):
    wrapped = {f"_orig_mod.{name}": t for name, t in tiny.network().state_dict().items()}
    save_file(wrapped, folder / WEIGHTS)
    assert_refused(folder, "_orig_mod.*wrapper")


@pytest.mark.parametrize("lost", ["experts.3.w1", "experts.3."])
def test_experts_are_fused_and_a_lost_one_is_noticed(tmp_path, lost):
    network = tiny.network("mixtral", **EXPERTS)
    assert_loads_as(tiny.save(tmp_path, network), network)
    edit_tensors(tmp_path / WEIGHTS, drop=f"layers.1.block_sparse_moe.{lost}")
    assert_refused(tmp_path, r"layers\.1\.mlp\.experts")


@pytest.mark.parametrize(
    ("kind", "buffers"),
    [
        ("gpt2", ["h.0.attn.bias", "h.0.attn.masked_bias"]),
        ("gpt_neox", ["gpt_neox.layers.0.attention." + n for n in ("bias", "rotary_emb.inv_freq")]),
        ("llama", ["model.layers.0.self_attn.rotary_emb.cos_cached", "mtp.fc.weight"]),
    ],
)
def test_old_buffers_and_names_pass(tmp_path, kind, buffers):
    network = tiny.network(kind)
    path = tiny.save(tmp_path, network) / WEIGHTS
    bare = {name.removeprefix("transformer."): t.clone() for name, t in load_file(path).items()}
    save_file(bare | {name: torch.ones(2) for name in buffers}, path)
    assert_loads_as(tmp_path, network)


def test_layers_for_later_tokens_pass_as_far_as_the_config_counts_them(folder):
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    edit_tensors(folder / WEIGHTS, {"model.layers.3.eh_proj.weight": torch.ones(2)})
    assert_loads_as(folder, tiny.network())
    edit_tensors(folder / WEIGHTS, {"model.layers.4.eh_proj.weight": torch.ones(2)})
    assert_refused(folder, "not use: model.layers.4")


def test_a_stored_head_is_used_although_the_config_ties_it(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_loads_as(folder, tiny.network())


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "compressed-tensors", "new"])
def test_other_quantized_formats_are_refused_by_the_config_alone(folder, method):
    edit_json(folder / "config.json", quantization_config={"quant_method": method, "bits": 4})
    (folder / WEIGHTS).unlink()
    assert_refused(folder, f"quantized with {method}")


def test_an_adapter_config_alone_beside_full_weights_is_a_leftover(folder):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "/gone"}')
    assert_loads_as(folder, tiny.network())
    save_file({"lora_A": torch.ones(1)}, folder / "adapter_model.safetensors")
    assert_refused(folder, "ambiguous.*adapter_model.safetensors")


def test_one_file_beside_shards(tmp_path):
    shards = sharded(tmp_path)
    assert_loads_as(tmp_path, tiny.network())
    save_file(tiny.network(seed=1).state_dict(), tmp_path / WEIGHTS)
    assert_refused(tmp_path, "ambiguous: there is model.safetensors, and there are shards")
    for shard in shards:
        shard.unlink()
    assert_loads_as(tmp_path, tiny.network(seed=1))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda s: s[1].unlink(), "names shards that are not there: model-00002"),
        (lambda s: (s[0].parent / INDEX).unlink(), f"no {INDEX}"),
        (lambda s: truncate(s[0].parent / INDEX), f"{INDEX} is truncated"),
        (lambda s: truncate(s[1]), r"model-00002-of-\d+.safetensors is truncated"),
        (lambda s: shutil.copy(s[0], s[1]), "model-00002.* two saves"),
        (lambda s: shutil.copy(s[0], s[0].with_stem("model-00001-of-00099")), "00099.* two saves"),
    ],
)
def test_spoilt_shards(tmp_path, spoil, cause):
    spoil(sharded(tmp_path))
    assert_refused(tmp_path, cause)


def test_two_formats_must_hold_the_same_weights(tmp_path):
    rounded, pickled = tiny.network().bfloat16(), tmp_path / "pytorch_model.bin"
    tiny.save(tmp_path, rounded)
    torch.save(tiny.network().state_dict(), pickled)
    assert check(tmp_path).tensors == "shapes"
    torch.save(tiny.network(seed=1).state_dict(), pickled)
    assert_refused(tmp_path, "ambiguous: pytorch_model.bin")
    (tmp_path / WEIGHTS).unlink()
    assert_loads_as(tmp_path, tiny.network(seed=1))
    truncate(pickled)
    assert_refused(tmp_path, "pytorch_model.bin is truncated")
    pickled.write_text(POINTER)
    assert_refused(tmp_path, "pytorch_model.bin is a Git LFS pointer")
    torch.save({"model": {}, "step": 1}, pickled)
    assert_refused(tmp_path, "pytorch_model.bin holds other things")


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (truncate, " is truncated"),
        (lambda path: path.write_bytes(b""), " is truncated"),
        (lambda path: path.write_text(POINTER), " is a Git LFS pointer.*git lfs pull"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), ".* link to a file that is gone"),
    ],
)
def test_a_damaged_file_is_named(folder, name, spoil, cause):
    spoil(folder / name)
    assert_refused(folder, name + cause)


def test_a_folder_without_weights(folder):
    (folder / WEIGHTS).unlink()
    assert check(folder).tensors == "not inspected"
    with pytest.raises(SpellscopeError, match="has no weights"):
        load(folder)
    (folder / "model.gguf").touch()
    assert_refused(folder, "model.gguf, which cannot be read")


@pytest.mark.parametrize(
    "flags",
    [
        {"gradient_checkpointing": True, "use_cache": False},
        {"return_dict": False, "torchscript": True},
        {"output_attentions": True, "output_hidden_states": True},
        {"_attn_implementation": "flash_attention_2", "output_attentions": True},
        {"attn_implementation": "flash_attention_2", "use_cache": None},
        {"pad_token_id": 448, "dtype": "float16", "attention_dropout": 0.5},
        {"pad_token_id": -1, "do_sample": False, "temperature": 0.6, "max_length": 3},
    ],
    ids=str,
)
def test_flags_left_by_training_change_nothing(folder, flags):
    edit_json(folder / "config.json", **flags)
    (folder / "generation_config.json").write_text('{"max_new_tokens": -1, "num_beams": ')
    scope = assert_loads_as(folder, tiny.network())
    assert scope.attribute("false", 1, steps=2).equals(tiny.scope().attribute("false", 1, steps=2))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "llama9"}, "llama9.* newer transformers"),
        ({"architectures": ["BertForMaskedLM"]}, "masked language model"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"hidden_size": "wide"}, "config.json.*hidden_size"),
        ({"hidden_act": "none"}, "architecture.*none"),
        ({"transformers_weights": "new.safetensors"}, "new.safetensors"),
    ],
)
def test_a_config_that_cannot_be_used(folder, change, cause):
    edit_json(folder / "config.json", **change)
    assert_refused(folder, cause)


def test_gemma_gets_the_gelu_it_was_trained_with(tmp_path):
    network = tiny.network("gemma")
    edit_json(tiny.save(tmp_path, network) / "config.json", hidden_act="gelu")
    assert_loads_as(tmp_path, network)


def test_the_digest_follows_the_values_alone(tmp_path):
    network = tiny.network(vocab_size=9000).bfloat16()  # embeddings of more than one chunk
    digest = weights_digest(network)
    sharded(tmp_path, network)
    assert weights_digest(load(tmp_path).model.network) == digest
    seen, weight = {digest}, network.get_input_embeddings().weight.data
    weight.view(torch.int16)[-1, -1] ^= 1
    seen.add(weights_digest(network))
    weight[[0, 2]] = weight[[2, 0]]
    seen.add(weights_digest(network))
    weight[5, :2] *= -1
    assert len(seen | {weights_digest(network)}) == 4


@pytest.mark.parametrize(
    "name",
    [INDEX, "pytorch_model.bin", "adapter_model.bin", "x.safetensors", "chat_template.jinja"],
)
def test_identity_covers_what_is_loaded(folder, name):
    def identity():
        location = hub.Location(str(folder))
        return [hub.identity(location, weights, hub.hash_file) for weights in (False, True)]

    before = identity()
    (folder / "optimizer.pt").write_text("1")
    assert identity() == before
    (folder / name).write_text("1")
    assert identity() != before


def check_remote(hub_server, repository):
    """Publish `repository` as a new commit, and check it. Return its location and the result."""
    hub_server.publish("a/b", repository)
    pinned = hub.pin(hub.Location("a/b", "main"))
    return pinned, check_checkpoint(pinned, ModelEntry(name="b", source="a/b"))


def test_a_hub_model_is_checked_without_its_weights(hub_server, tmp_path):
    sharded(repository := tmp_path / "repository")
    assert check_remote(hub_server, repository)[1].tensors == "shapes"
    edit_json(repository / "config.json", intermediate_size=40)
    with pytest.raises(SpellscopeError, match="another shape"):
        check_remote(hub_server, repository)
    (repository / WEIGHTS).write_text("1")
    with pytest.raises(SpellscopeError, match="ambiguous"):
        check_remote(hub_server, repository)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_without_headers_the_index_gives_the_names(hub_server, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.parse_safetensors_file_metadata", fail)
    sharded(repository := tmp_path / "repository")
    pinned, checked = check_remote(hub_server, repository)
    assert checked.tensors == "names"
    edit_json(repository / "config.json", num_hidden_layers=4)
    with pytest.raises(SpellscopeError, match="lacks weights.*layers.3"):
        check_remote(hub_server, repository)
    hub.fetch_weights(pinned)
    assert check_checkpoint(pinned, ModelEntry(name="b", source="a/b")).tensors == "shapes"

"""Quantized and vision-language checkpoints, against the plain models that they stand for."""

import pytest
import tiny
import torch
import transformers
from folders import assert_loads_as, assert_refused, check, edit_json, edit_tensors
from safetensors.torch import load_file, save_file

WEIGHTS, UP = "model.safetensors", "model.layers.1.mlp.up_proj.weight"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def save_fp8(folder, network, side=16):
    """Quantize the blocks' matrices, and return the model that they then stand for."""
    plain = tiny.save(folder / "plain", network) / WEIGHTS
    exact, stored = {name: t.clone() for name, t in load_file(plain).items()}, {}
    for name, weight in exact.items():
        stored[name] = weight
        if ".layers." in name and weight.ndim == 2 and not name.endswith("gate.weight"):
            scales = torch.rand([-(-size // side) for size in weight.shape]) / 100 + 0.005
            spread = scales.kron(torch.ones(side, side))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"], exact[name] = scales, stored[name].float() * spread
    save_file(exact, plain, metadata={"format": "pt"})
    save_file(stored, tiny.save(folder, network) / WEIGHTS)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [side, side]}
    edit_json(folder / "config.json", quantization_config=settings)
    return type(network).from_pretrained(plain.parent, attn_implementation="eager")


@pytest.mark.parametrize("shape", [{}, {"kind": "mixtral", **EXPERTS}])
def test_fp8_is_loaded_with_its_scales(tmp_path, shape):
    assert_loads_as(tmp_path, save_fp8(tmp_path, tiny.network(**shape)))
    assert check(tmp_path).quantization == "fp8"


def test_fp8_that_transformers_would_get_wrong_is_refused(tmp_path):
    save_fp8(tmp_path, tiny.network(), side=32)
    assert_refused(tmp_path, "part of a block")
    save_fp8(tmp_path, tiny.network())
    edit_tensors(tmp_path / WEIGHTS, {f"{UP}_scale": torch.ones(1)}, drop=f"{UP}_scale_inv")
    assert_refused(tmp_path, f"{UP}.* scales are missing")


def test_mxfp4_is_loaded_with_its_scales(tmp_path):
    network, packed = tiny.network("gpt_oss", intermediate_size=64, **EXPERTS), {}
    for name, weight in network.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            powers = torch.randint(-6, -2, codes.shape[:-1])
            weight.data = (FP4[codes] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
            packed[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            packed[f"{name}_scales"] = (powers + 127).byte()
    tiny.save(tmp_path, network)
    rest = {k: t for k, t in network.state_dict().items() if f"{k}_blocks" not in packed}
    save_file(rest | packed, tmp_path / WEIGHTS)
    assert_refused(tmp_path, "down_proj_blocks")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_loads_as(tmp_path, network)
    assert check(tmp_path).quantization == "mxfp4"
    edit_tensors(tmp_path / WEIGHTS, drop="1.mlp.experts.down_proj_scales")
    assert_refused(tmp_path, "layers.1.mlp.experts.down_proj")


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN |= {"out_hidden_size": 32}
SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
}
WITH_VISION = {
    "llava": ("llama", {}, VISION),
    "idefics3": ("llama", {}, VISION),
    "mistral3": ("mistral", {}, VISION),
    "gemma3": ("gemma3_text", {}, VISION),
    "qwen2_5_vl": ("qwen2_5_vl_text", SECTIONS, QWEN),
    "qwen3_vl": ("qwen3_vl_text", SECTIONS, QWEN),
    "qwen3_5": (
        "qwen3_5_text",
        {"layer_types": ["full_attention"] * 3, "head_dim": 32} | SECTIONS,
        QWEN,
    ),
    "llama4": ("llama4_text", {"intermediate_size_mlp": 48, "moe_layers": []}, VISION),
}


@pytest.mark.parametrize("kind", WITH_VISION)
def test_the_text_model_of_a_vision_language_checkpoint(tmp_path, kind):
    text, changes, vision = WITH_VISION[kind]
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny.config(text, **changes).to_dict(), vision_config=dict(vision)
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config)
    scope = assert_loads_as(tiny.save(tmp_path, network), network, tolerance=1e-4)
    assert scope.model.depth == 3 and len(scope.attribute("false", 2, steps=2)) == 3 * 48
    edit_tensors(tmp_path / WEIGHTS, drop="layers.2.self_attn.q_proj")
    assert_refused(tmp_path, "lacks weights.*layers.2.self_attn.q_proj")

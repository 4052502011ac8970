"""Attributions are as good as float32's, whatever the weights are stored and held in."""

import copy

import literal
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from spellscope import Scope
from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.measure import attribute
from spellscope.models import loading, precision, products
from spellscope.models.model import Model
from spellscope.models.selfcheck import rounding_shift

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def native_bfloat16(monkeypatch):
    for module in ("devices", "precision"):
        monkeypatch.setattr(f"spellscope.models.{module}.has_bfloat16", lambda _: True)


def scores(scope):
    words = scope.tokens(tiny.WORDS[:2], neurons=True)
    return attribute(
        scope.model, scope.prompt, words, [1, 2, 3], [1, 3], steps=4, tolerance=0
    ).scores


def error(ours, exact):
    return float(((ours - exact).norm(dim=2) / exact.norm(dim=2)).max())


def load(folder, *arguments):
    entry, tokenizer = ModelEntry(name="tiny", source=str(folder)), tiny.tokenizer()
    return Scope(loading.load_model(folder, entry, tokenizer, "cpu", *arguments), tokenizer)


# Gemma's embedding scale is a buffer, which loading in bfloat16 rounds.
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("stored", [BF16, F16, F32])
def test_the_default_attributes_as_float32_does(tmp_path, kind, stored, device):
    folder = tiny.save(tmp_path, tiny.network(kind).to(stored))
    exact = scores(Scope.load(folder, dtype="float32", device=device))
    default = Scope.load(folder, device=device)
    default.spell(tiny.WORDS[:1])  # its memory of the demonstrations must not be reused
    assert error(scores(default), exact) < 5e-4
    assert (default.model.dtype == BF16) == (stored == BF16)

    rough = Scope.load(folder, dtype="bfloat16", device=device)
    assert error(scores(rough), exact) > 5e-3
    assert rough.model.provenance()["attribution_products"] == "bfloat16"


def test_a_few_float32_tensors_among_bfloat16_ones_are_not_rounded(tmp_path):
    path = tiny.save(tmp_path, tiny.network().bfloat16()) / "model.safetensors"
    tensors = load_file(path)
    tensors |= {name: 1 + torch.randn(32) / 5 for name in tensors if "norm" in name}
    save_file(tensors, path, metadata={"format": "pt"})
    default = Scope.load(tmp_path, device="cpu")
    assert default.model.dtype == BF16
    assert error(scores(default), scores(Scope.load(tmp_path, dtype="float32"))) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("held", [BF16, F16, F32])
def test_split_products_through_a_whole_replay(kind, held, device, monkeypatch):
    network = tiny.network(kind).to(device, held)
    exact = scores(Scope(Model(copy.deepcopy(network).float()), tiny.tokenizer()))
    split = Scope(Model(network, products="split bfloat16"), tiny.tokenizer())
    operands, product = set(), products._bfloat16_product

    def watched(left, right):
        operands.update([left.dtype, right.dtype])
        return product(left, right)

    monkeypatch.setattr(products, "_bfloat16_product", watched)
    assert error(scores(split), exact) < 1e-3
    assert operands == {BF16} and {weight.dtype for weight in network.parameters()} == {held}

    monkeypatch.setattr(products, "_halves", lambda x: (x.bfloat16(), (0 * x).bfloat16()))
    split.model.forget()
    assert error(scores(split), exact) > 5e-3  # the low halves are what makes it exact


def test_split_products_never_widen_a_matrix(monkeypatch):
    model = Model(tiny.network().bfloat16(), products="split bfloat16")
    scope, copied = Scope(model, tiny.tokenizer()), []
    scope.tokens(tiny.WORDS[:1], neurons=True)
    matrices = {weight.data_ptr() for weight in model.network.parameters() if weight.ndim > 1}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if any(isinstance(arg, products.Widened) for arg in args):
                copied.append(function)
            elif function is torch.ops.aten._to_copy.default and args[0].data_ptr() in matrices:
                copied.append(args[0].shape)
            return function(*args, **kwargs or {})

    # The emulation widens its operands, as the CUDA kernel does not: give it copies.
    product = products._bfloat16_product
    monkeypatch.setattr(products, "_bfloat16_product", lambda a, b: product(a, b.clone()))
    with Watch():
        scores(scope)
    assert not copied


def test_changed_weights_reach_the_float32_copy():
    scope = Scope(Model(tiny.network().bfloat16()), tiny.tokenizer())
    assert scores(scope)[:, 1, 7].all()
    scope.model.network.model.layers[1].mlp.down_proj.weight[:, 7] = 0
    scope.model.forget()
    assert not scores(scope)[:, 1, 7].any()


def test_float16_only_holds_weights():
    network = tiny.network().half()
    network.model.layers[0].mlp.down_proj.weight.data *= 70000  # states beyond float16's range
    wide = Scope(Model(copy.deepcopy(network).float()), tiny.tokenizer())
    states = Scope(Model(network), tiny.tokenizer()).states(tiny.WORDS[:2], 2, 1)
    assert states.abs().max() > 65504
    torch.testing.assert_close(states, wide.states(tiny.WORDS[:2], 2, 1), rtol=1e-3, atol=1)


def test_the_trial_does_not_use_eager_attention(monkeypatch):
    model, tokens = Model(tiny.network().bfloat16()), list(range(300, 330))
    monkeypatch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", None)
    assert 0 < rounding_shift(model, tokens) < 0.05
    with pytest.raises(TypeError):
        literal.forward(model.network, tokens)


def test_code_that_fails_in_bfloat16_runs_in_float32():
    network = tiny.network().bfloat16()
    network.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: args[0].float())
    scope = Scope(Model(network), tiny.tokenizer())
    assert scope.model.provenance()["dtype"] == "float32"
    assert scope.states(tiny.WORDS[:1], 2, 1).dtype == F32
    with pytest.raises(SpellscopeError, match="does not run"):
        Model(network, products="bfloat16")


@pytest.mark.parametrize("stored", [BF16, F32])
def test_a_decision_needs_no_trial_and_no_native_bfloat16(tmp_path, monkeypatch, stored):
    folder = tiny.save(tmp_path, tiny.network().to(stored))
    decided = load(folder, "forward").model.provenance()["dtype"]
    assert decided == "bfloat16"
    monkeypatch.setattr("spellscope.models.selfcheck.rounding_shift", None)
    monkeypatch.setattr("spellscope.models.devices.has_bfloat16", lambda _: False)
    forward, attributing = load(folder, "forward", decided), load(folder, "attribution", decided)
    assert (forward.model.dtype, attributing.model.dtype) == (BF16, F32)
    assert attributing.model.provenance()["attribution_products"] == "float32"
    if stored == BF16:
        assert error(scores(forward), scores(attributing)) < 1e-4
    else:
        with pytest.raises(SpellscopeError, match="rounded this model's weights"):
            scores(forward)


@pytest.mark.parametrize(
    ("asked", "dtype", "stored", "purpose", "expected"),
    [
        ("auto", BF16, BF16, "all", (BF16, "split bfloat16")),
        ("auto", BF16, BF16, "attribution", (BF16, "split bfloat16")),
        ("auto", BF16, F16, "attribution", (F16, "split bfloat16")),
        ("auto", BF16, F32, "attribution", (F32, "split bfloat16")),
        ("auto", BF16, F16, "all", (F16, "float32")),
        ("auto", BF16, F16, "forward", (BF16, None)),
        ("auto", F32, BF16, "attribution", (F32, "float32")),
        ("bfloat16", BF16, F32, "attribution", (BF16, "bfloat16")),
    ],
)
def test_what_a_gpu_would_hold(asked, dtype, stored, purpose, expected):
    assert precision.plan(asked, dtype, stored, torch.device("cuda"), purpose) == expected


def test_the_stored_dtype_is_read_from_shards_and_pickles(tmp_path):
    network = tiny.network().bfloat16()
    network.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert precision.read_stored(tmp_path / "shards").dtype == BF16
    torch.save(network.half().state_dict(), tmp_path / "pytorch_model.bin")
    assert precision.read_stored(tmp_path).dtype == F16

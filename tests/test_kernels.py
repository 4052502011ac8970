"""Faster arithmetic against the plain kind."""

import itertools
import random
from unittest.mock import Mock

import pytest
import tiny
import torch
from torch.testing import assert_close

from spellscope.measure.attribution import attribute
from spellscope.models import devices, products
from spellscope.models.likelihood import log_probability


def test_log_probability_and_its_gradient():
    draw = torch.Generator().manual_seed(0)
    logits = (20 * torch.randn(9, 50, generator=draw)).requires_grad_()
    targets, weights = torch.randint(50, (9,), generator=draw), torch.randn(9, generator=draw)
    plain = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    ours = log_probability(logits, targets)
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(own @ weights, logits) for own in (ours, plain)))


@pytest.mark.skipif(not products.suits_onednn(torch.ones(1)), reason="needs oneDNN")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_weights_change_nothing_and_are_forgotten(kind, monkeypatch):
    def scores(scope):
        words = {"false": scope.vocabulary["false"]}
        return attribute(scope.model, scope.prompt, words, [1, 2, 3], [1, 2], 4, tolerance=0).scores

    def double(scope):
        for site in scope.model.anatomy.sites:
            site.projection.weight.data *= 2
        scope.model.forget()

    monkeypatch.setattr("spellscope.models.kernels._MOST_PACKED_BYTES", 0)
    plain = tiny.scope(kind)
    before, _, after = scores(plain), double(plain), scores(plain)
    assert not torch.allclose(before, after, rtol=0.1)

    packed = []
    monkeypatch.undo()
    monkeypatch.setattr("spellscope.models.kernels._USES_BEFORE_PACKING", 0)
    monkeypatch.setattr(
        "spellscope.models.kernels.pack", lambda w: packed.append(w) or products.pack(w)
    )
    scope = tiny.scope(kind)
    assert_close(scores(scope), before, rtol=1e-3, atol=1e-7)
    assert packed
    double(scope)
    assert_close(scores(scope), after, rtol=1e-3, atol=1e-7)


def test_a_job_of_gradients_keeps_one_copy_of_the_weights(monkeypatch):
    packed = []
    monkeypatch.setattr("spellscope.models.kernels.pack", packed.append)
    scope = tiny.scope()
    for word in tiny.WORDS[:10]:
        attribute(scope.model, scope.prompt, scope.tokens([word]), [1, 2, 3], [1], tolerance=0)
    # No gradient goes back further than the first block's neurons.
    first = scope.model.anatomy.blocks[0].parameters()
    assert set(packed) <= set(first)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("shape", [(5,), (4, 5), (2, 3, 5), (2, 0, 5)])
def test_a_frozen_layers_output_can_be_changed_in_place(shape, split):
    draw = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(own, generator=draw) for own in (shape, (7, 5), (7,)))
    inputs.requires_grad_()
    ours = products.linear(inputs, products.Widened(weight, split), bias).relu_()
    plain = torch.nn.functional.linear(inputs, weight, bias).relu()
    assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(own.sum(), inputs) for own in (ours, plain))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_lines_are_grouped_at_the_least_cost():
    model, draw = tiny.scope().model, random.Random(0)

    def cost(lengths, ends):
        parts = itertools.pairwise([0, *ends])
        return sum((end - start) * lengths[end - 1] + model.pass_tokens for start, end in parts)

    for _ in range(50):
        model.pass_tokens = draw.randint(1, 12)
        lengths = sorted(draw.choices(range(1, 12), k=draw.randint(1, 8)))
        parts, count = model.alike_in_length(lengths), len(lengths)
        assert [length for part in parts for length in lengths[part]] == lengths
        cuts = (own for n in range(count) for own in itertools.combinations(range(1, count), n))
        least = min(cost(lengths, [*own, count]) for own in cuts)
        assert cost(lengths, [part.stop for part in parts]) == least


def test_a_cpu_whose_bfloat16_is_switched_off_runs_in_float32(monkeypatch):
    flags = Mock(exists=lambda: True, read_text=lambda: "flags: avx2 avx512_bf16")
    monkeypatch.setattr(devices, "Path", lambda _: flags)
    for allowed, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        answer = Mock(return_value=allowed)
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", answer, raising=False)
        assert devices.choose_dtype("auto", torch.device("cpu")) == dtype


def test_packing_is_not_taken_for_a_rows_memory(monkeypatch):
    sizes = set()
    for uses in (0, 1, 2, 99):
        monkeypatch.setattr("spellscope.models.kernels._USES_BEFORE_PACKING", uses)
        scope = tiny.scope("gpt2", engine="plain")
        sizes.add(scope.model.runner(scope.prompt.prefix)._row_bytes)
    assert len(sizes) == 1

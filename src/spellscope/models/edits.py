"""The changes that measurements make to a pass. The self-check makes the same ones."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spellscope.models.passes import Pass
from spellscope.models.units import Units


def add_causal_copies(
    step: Pass, copies: Sequence[tuple[str, int]], donors: Tensor, word: slice = slice(0, 1)
) -> None:
    """For each (test, layer), in ascending order of layer, a copy of all the rows joins the pass.

    From that layer on, a `block` copy hides the tokens `word` from later ones, and in a `swap`
    copy those tokens are the ones of the row in `donors`.
    """
    count, model = len(step.tokens), step.model
    layers = [layer for _, layer in copies]
    step.forks = {at: model.tensor([*range(count)] * layers.count(at)) for at in set(layers)}
    keys = slice(step.start + word.start, step.start + word.stop)

    def groups(wanted: str, layer: int) -> list[int]:
        return [n for n, (test, at) in enumerate(copies, 1) if test == wanted and at <= layer]

    def swap(layer: int, carried: list[Tensor]) -> None:
        if own := groups("swap", layer):
            for values in carried:
                theirs = values[donors.to(values.device), word]
                values.unflatten(0, (-1, count))[own, :, word] = theirs

    def block(layer: int, scores: Tensor) -> None:
        if own := groups("block", layer):
            scores.unflatten(0, (-1, count))[own, :, :, :, word.stop :, keys] = -torch.inf

    step.on_input = swap
    step.on_scores = block if any(test == "block" for test, _ in copies) else None


class Sight(NamedTuple):
    """Where a pass's tokens look back at their row's word."""

    keys: slice  # of a pass's scores: they hold every row's word
    looks: Tensor  # [rows, 1, 1, tokens, keys]

    @classmethod
    def of(cls, step: Pass, spans: Sequence[range]) -> "Sight":
        first, last = step.model.tensor([(span.start, span.stop) for span in spans]).T
        keys = torch.arange(int(first.min()), int(last.max()), device=first.device)
        word = (first[:, None] <= keys) & (keys < last[:, None])
        looks = (step.places >= last[:, None])[:, :, None] & word[:, None]
        begin = step.start + int(keys[0])
        return cls(slice(begin, begin + len(keys)), looks[:, None, None])


def on_heads(step: Pass, callback: Callable[[int, slice, Tensor], None]) -> None:
    """It gets the layer, the numbers of the heads at hand, and their scores."""
    seen = Counter[int]()  # a block may attend twice

    def on_scores(layer: int, scores: Tensor) -> None:
        first = seen[layer]
        seen[layer] += scores.shape[1] * scores.shape[2]
        callback(layer, slice(first, seen[layer]), scores)

    step.on_scores = on_scores


def hide_word(step: Pass, spans: Sequence[range], sets: Tensor) -> None:
    """The rows, and each copy of them, hide the word from a set of heads [sets, layers, heads]."""
    keys, looks = Sight.of(step, spans)

    def hide(layer: int, heads: slice, scores: Tensor) -> None:
        copies = scores.unflatten(0, (-1, len(spans)))[..., keys]
        own = sets[: len(copies), layer - 1, heads].view(len(copies), 1, *scores.shape[1:3], 1, 1)
        hidden = own & looks[..., : copies.shape[-1]]  # decoding may not have reached a long word
        copies.masked_fill_(hidden.to(scores.device), -torch.inf)

    on_heads(step, hide)


class Zeroing:
    """Sets neurons to zero. `sets` is boolean [sets, layers, neurons].

    With `values` [layers, neurons], it sets them to those.
    """

    def __init__(self, sets: Tensor, units: Sequence[Units], values: Tensor | None = None) -> None:
        self.dense, self.routed = [], []
        values = torch.zeros(sets.shape[1:], device=sets.device) if values is None else values
        for layer, fill, own in zip(sets.unbind(1), values, units, strict=True):
            columns = layer[:, own.first_dense : own.width].any(0).nonzero()[:, 0]
            flat = own.first_dense + columns
            self.dense.append((columns, layer[:, flat], fill[flat]))
            routed, by_expert = slice(own.first_dense), (own.experts, own.expert_width)
            both = layer[:, routed].unflatten(1, by_expert), fill[routed].view(by_expert)
            self.routed.append(both if both[0].any() else None)

    def apply(self, step: Pass, sets: Tensor, first: Tensor) -> None:
        """Each row loses the neurons of its set in `sets`, from its place in `first` on."""
        affected = (step.places >= first[:, None])[:, :, None]

        def zero(layer: int, neurons: Tensor, experts: Tensor | None) -> None:
            (columns, dense, fill), routed = self.dense[layer - 1], self.routed[layer - 1]
            if experts is not None and routed is not None:
                experts = experts.to(sets.device)
                mask = routed[0][sets[:, None, None], experts].flatten(2) & affected
                fill = routed[1][experts].flatten(2).to(neurons)
                neurons.copy_(fill.where(mask.to(neurons.device), neurons))
            elif experts is None and len(columns):
                mask = (dense[sets, None] & affected).to(neurons.device)
                columns = columns.to(neurons.device)
                neurons[:, :, columns] = fill.to(neurons).where(mask, neurons[:, :, columns])

        step.on_neurons = zero

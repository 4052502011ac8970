"""What neurons do on a task's lines."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from spellscope.models.devices import in_batches
from spellscope.models.model import Model
from spellscope.text.alignment import Line, Prompt
from spellscope.text.items import Words, named

# It gets the layer, some (line, token) pairs, and neurons' numbers and values [pairs, neurons].
Visit = Callable[[int, list[tuple[Line, int]], Tensor, Tensor], None]


class Typical(NamedTuple):
    """[layers, neurons], over the tokens at which a neuron is active; 0 if there were none."""

    mean: np.ndarray
    size: np.ndarray  # the mean of the absolute value


@torch.inference_mode()
def visit_neurons(
    model: Model,
    prompt: Prompt,
    lines: Sequence[Line],
    at: Callable[[Line], Sequence[int]],
    visit: Visit,
) -> None:
    """Teacher-forced, at the tokens `at` of each line."""
    runner, units = model.runner(prompt.prefix), model.anatomy.units

    def work(batch: Sequence[Line]) -> list[tuple]:
        step, found = runner.after([line.tokens[: max(at(line)) + 1] for line in batch]), []
        places = [(line, token) for line in batch for token in at(line)]
        where = model.tensor([(row, token) for row, line in enumerate(batch) for token in at(line)])

        def keep(layer: int, neurons: Tensor, experts: Tensor | None) -> None:
            own, values = units[layer - 1], neurons[tuple(where.to(neurons.device).T)].float().cpu()
            if experts is None:
                numbers = torch.arange(own.first_dense, own.width).expand_as(values)
            else:
                went = experts[tuple(where.to(experts.device).T)].cpu().numpy()
                numbers = torch.from_numpy(own.active_neurons(went)[:, : values.shape[1]]).long()
            found.append((layer, places, numbers, values))

        step.on_neurons = keep
        step.through(model.depth)
        return found

    size = min(runner.batch_size(max(len(line.tokens) for line in lines)), 32)
    for batch in in_batches(lines, size, work):  # a batch that ran out of memory is not counted
        for arguments in batch:
            visit(*arguments)


def typical_activations(model: Model, prompt: Prompt, words: Words) -> Typical:
    """At the tokens after the word, which are those that an ablation changes."""
    sums = torch.zeros(3, model.depth, model.anatomy.neurons)

    def add(layer: int, _: object, numbers: Tensor, values: Tensor) -> None:
        each = torch.stack([values, values.abs(), torch.ones_like(values)]).flatten(1)
        sums[:, layer - 1].index_add_(1, numbers.flatten(), each)

    def after_word(line: Line) -> range:
        return range(min(line.span.stop, len(line.tokens) - 2), len(line.tokens) - 1)

    with torch.inference_mode():
        visit_neurons(model, prompt, prompt.lines(words), after_word, add)
    return Typical(*(sums[:2] / sums[2].clamp(min=1)).numpy())


def neuron_activations(
    model: Model, prompt: Prompt, words: Words, neurons: Sequence[tuple[int, int]]
) -> pd.DataFrame:
    """`activation` at each query, by `word`, `position`, `layer` and `neuron`.

    A neuron of an expert that the query does not go to has 0.
    """
    found: dict[tuple[str, int, int, int], float] = {}

    def queries(line: Line) -> dict[int, int]:
        return {slot.query: n for n, slot in line.slots.items()}

    def keep(layer: int, places: list[tuple[Line, int]], numbers: Tensor, values: Tensor) -> None:
        for number in {number for at, number in neurons if at == layer}:
            own = (values * (numbers == number)).sum(1).tolist()
            for (line, token), value in zip(places, own, strict=True):
                key = line.word, queries(line)[token], layer, number
                found[key] = found.get(key, 0) + value

    visit_neurons(model, prompt, prompt.lines(words), lambda line: list(queries(line)), keep)
    columns = ["word", "position", "layer", "neuron", "activation"]
    return named(pd.DataFrame([(*key, value) for key, value in found.items()], columns=columns))


@torch.inference_mode()
def direct_effects(model: Model, neurons: Sequence[tuple[int, int]]) -> Tensor:
    """[neurons, vocabulary]: the logits of each one's output alone, less any constant part."""
    anatomy, directions = model.anatomy, []
    for layer, number in neurons:
        units, projection, experts = anatomy.sites[layer - 1]
        owner: Any = projection if number >= units.first_dense else experts
        if number >= units.first_dense:
            weight, column = owner.weight, number - units.first_dense
            transposed = not isinstance(owner, torch.nn.Linear)
        else:
            expert, column = divmod(number, units.expert_width)
            weight, transposed = owner.down_proj[expert], owner.is_transposed
        direction = (weight[column] if transposed else weight[:, column]).to(model.dtype)
        # Gemma 2 and OLMo 2 weigh an FFN's output once more before they add it.
        norm = getattr(anatomy.blocks[layer - 1], "post_feedforward_layernorm", None)
        with model.running():
            direction = (norm(direction) if norm else direction).to(model.device)
        unit = direction * (len(direction) ** 0.5 / direction.norm().clamp(min=1e-20))
        directions.append(unit.repeat(anatomy.state_width // len(unit)))
    states = torch.stack(directions)
    up, down = model.read_out(torch.cat([states, -states])).float().cpu().chunk(2)
    return (up - down) / 2

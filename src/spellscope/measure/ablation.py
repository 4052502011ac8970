"""Spelling with chosen neurons set to zero, at every token after the word."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from spellscope.errors import SpellscopeError
from spellscope.measure.spelling import Decoder, score
from spellscope.models.devices import in_batches
from spellscope.models.edits import Zeroing
from spellscope.models.model import Model
from spellscope.models.passes import Pass
from spellscope.models.units import Units
from spellscope.text.alignment import Prompt
from spellscope.text.items import Words

# A set of neurons is a boolean array [layers, neurons of the widest layer]; row 0 is layer 1.
# `units` say what each row holds. Without them, every layer is dense and of that width.


def top_neurons(
    mean_attribution: np.ndarray, count: int, units: Sequence[Units] | None = None
) -> np.ndarray:
    layers, widest = mean_attribution.shape
    widths = [own.width for own in units] if units else [widest] * layers
    real = np.flatnonzero(np.arange(widest) < np.array(widths)[:, None])
    chosen = np.zeros(mean_attribution.size, bool)
    chosen[real[np.argsort(-mean_attribution.ravel()[real], kind="stable")[:count]]] = True
    return chosen.reshape(mean_attribution.shape)


def matched_neurons(
    chosen: np.ndarray, seed: Sequence[int], units: Sequence[Units] | None = None
) -> np.ndarray:
    """Random neurons, as many in each layer as `chosen` has, and others wherever there is room.

    They match by expert too: a neuron of an expert that no word goes to would be no control.
    """
    draws, matched = np.random.default_rng(seed).random(chosen.shape) + chosen, chosen & False
    for row, part in _pools(chosen, units):
        matched[row, part.start + np.argsort(draws[row, part])[: chosen[row, part].sum()]] = True
    return matched


def size_matched_neurons(
    chosen: np.ndarray, sizes: np.ndarray, units: Sequence[Units] | None = None
) -> np.ndarray:
    """For each chosen neuron, the largest first, the other of its layer that is nearest in size."""
    matched = chosen & False
    for row, part in _pools(chosen, units):
        own, taken = sizes[row, part].astype(float), matched[row, part]
        for size in np.sort(own[chosen[row, part]])[::-1]:
            # Chosen ones come last, where there is no room.
            taken[np.lexsort((abs(own - size), chosen[row, part], taken))[0]] = True
    return matched


def _pools(chosen: np.ndarray, units: Sequence[Units] | None) -> Iterator[tuple[int, slice]]:
    """Each expert, and each layer's dense neurons, of which any are chosen."""
    for row, own in enumerate(units or [Units(chosen.shape[1])] * len(chosen)):
        edges = [*(expert * own.expert_width for expert in range(own.experts + 1)), own.width]
        yield from (
            (row, slice(*ends)) for ends in pairwise(edges) if chosen[row, slice(*ends)].any()
        )


def _zeroing(model: Model, sets: Sequence[np.ndarray], values: np.ndarray | None) -> Zeroing:
    shape = model.depth, model.anatomy.neurons
    if wrong := [own.shape for own in sets if own.shape != shape]:
        raise SpellscopeError(f"A set of this model's neurons has shape {shape}, not {wrong[0]}.")
    fill = None if values is None else torch.from_numpy(values).to(model.device)
    return Zeroing(torch.from_numpy(np.stack(sets)).to(model.device), model.anatomy.units, fill)


@torch.inference_mode()
def compute_text_losses(
    model: Model,
    texts: Sequence[Sequence[int]],
    sets: Sequence[np.ndarray],
    values: np.ndarray | None = None,
) -> np.ndarray:
    """Return [sets, texts]: each text's mean loss from its third token on, under each ablation.

    The first token is not ablated, because it is the attention sink.
    """
    if (shortest := min(map(len, texts))) < 3:
        raise SpellscopeError(f"ablation.text: a text needs at least 3 tokens, got {shortest}.")
    zeroing = _zeroing(model, sets, values)
    losses = np.empty((len(sets), len(texts)))

    def process_batch(batch: Sequence[tuple[int, int]]) -> None:
        set_indices, text_indices = zip(*batch, strict=True)
        rows = [texts[index] for index in text_indices]
        forward_pass = model.runner(tuple(rows[0][:1])).after([row[1:-1] for row in rows])
        zeroing.apply(forward_pass, model.tensor(set_indices), model.tensor([0] * len(batch)))
        reads = [(index, *read) for index, row in enumerate(rows) for read in enumerate(row[2:])]
        row_indices, columns, targets = model.tensor(reads).T
        logits = forward_pass.logits(row_indices, columns).float()
        token_losses = cross_entropy(logits, targets, reduction="none").cpu()
        by_row = token_losses.split([len(row) - 2 for row in rows])
        losses[set_indices, text_indices] = [float(row.mean()) for row in by_row]

    # The rows of a pass share their first token as its prefix.
    for first_token in {text[0] for text in texts}:
        indices = [index for index, text in enumerate(texts) if text[0] == first_token]
        indices.sort(key=lambda index: len(texts[index]))
        pairs = [(set_index, index) for index in indices for set_index in range(len(sets))]
        batch_size = model.runner((first_token,)).batch_size(len(texts[indices[-1]]), logits=1)
        list(in_batches(pairs, batch_size, process_batch))
    return losses


def ablate(
    model: Model,
    prompt: Prompt,
    words: Words,
    sets: Sequence[np.ndarray],
    values: np.ndarray | None = None,
) -> list[pd.DataFrame]:
    """For each set of neurons, the `word`, `correct` and `free` columns of `spell`.

    With `values` [layers, neurons], the neurons are set to those. All the sets share batches.
    """
    lines, zeroing = prompt.lines(words), _zeroing(model, sets, values)
    after_word = model.tensor([line.span.stop for line in lines])

    def zero(step: Pass, line: Tensor) -> None:
        zeroing.apply(step, line // len(lines), after_word[line % len(lines)])

    # Letters past the word's end change no score, so none are decoded.
    attempts = Decoder(model, prompt, extra=0, edit=zero).decode(lines * len(sets), draft=False)
    parts = (attempts[start : start + len(lines)] for start in range(0, len(attempts), len(lines)))
    return [score(prompt, part).drop(columns=["output", "forced"]) for part in parts]

"""Spelling with chosen neurons zeroed, or with the word hidden from chosen heads."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from spellscope.errors import SpellscopeError
from spellscope.measure.spelling import Decoder, score
from spellscope.models.edits import Zeroing, hide_word
from spellscope.models.model import Model
from spellscope.models.passes import Pass
from spellscope.text.alignment import Prompt
from spellscope.text.items import Words

# Or a frame that has the column `layer`, and `neuron` or `head`.
type Pairs = Iterable[tuple[int, int]] | pd.DataFrame


def checked_pairs(pairs: Pairs, widths: list[int], name: str) -> list[tuple[int, int]]:
    if isinstance(pairs, pd.DataFrame):
        pairs = pairs[["layer", name]].to_numpy()
    found = [(int(layer), int(number)) for layer, number in pairs]
    for layer, number in found:
        if not (1 <= layer <= len(widths) and 0 <= number < widths[layer - 1]):
            raise SpellscopeError(
                f"The model has no {name} {number} in layer {layer}. Layers count from 1 to "
                f"{len(widths)}, and {name}s from 0."
            )
    return found


def _as_set(model: Model, pairs: Pairs, widths: list[int], name: str) -> Tensor:
    chosen = np.zeros((1, len(widths), max(widths)), bool)
    for layer, number in checked_pairs(pairs, widths, name):
        chosen[0, layer - 1, number] = True
    return torch.from_numpy(chosen).to(model.device)


def spell_edited(
    model: Model, prompt: Prompt, words: Words, neurons: Pairs | None, heads: Pairs | None
) -> pd.DataFrame:
    """`spell`, with (layer, neuron) pairs zeroed and (layer, head) pairs blind after the word."""
    lines, zeroing, hidden = prompt.lines(words), None, None
    if neurons is not None:
        units = model.anatomy.units
        zeroing = Zeroing(_as_set(model, neurons, [own.width for own in units], "neuron"), units)
    if heads is not None:
        hidden = _as_set(model, heads, model.anatomy.heads, "head")

    def edit(step: Pass, rows: Tensor) -> None:
        spans = [lines[row].span for row in rows.tolist()]
        if zeroing is not None:
            zeroing.apply(step, rows * 0, model.tensor([span.stop for span in spans]))
        if hidden is not None:
            hide_word(step, spans, hidden)

    return score(prompt, Decoder(model, prompt, edit=edit).decode(lines, draft=True))

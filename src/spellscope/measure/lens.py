"""The logit lens: what each layer would predict if it were the last."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from spellscope.models.devices import in_batches
from spellscope.models.likelihood import log_probability
from spellscope.models.model import Model
from spellscope.models.passes import greedy
from spellscope.text.alignment import Line, Prompt
from spellscope.text.items import Words, named

_TYPES = {"layer": int, "position": int, "word": str, "correct": bool, "probability": float}


@torch.inference_mode()
def logit_lens(
    model: Model,
    prompt: Prompt,
    words: Words,
    layers: Sequence[int],
    positions: Sequence[int],
) -> pd.DataFrame:
    """The target's `probability`, and whether it is on top (`correct`), by layer and query."""
    lines, runner = prompt.lines(words, positions), model.runner(prompt.prefix)

    def length(line: Line) -> int:
        return max(line.slots[n].end for n in positions if n in line.slots) - 1

    def work(batch: Sequence[Line]) -> pd.DataFrame:
        step = runner.after([line.tokens[: length(line)] for line in batch])
        reads = pd.DataFrame(
            [
                (n, line.word, row, at, line.tokens[at + 1])
                for row, line in enumerate(batch)
                for n in positions
                if n in line.slots
                for at in range(line.slots[n].query, line.slots[n].end - 1)
            ],
            columns=["position", "word", "row", "column", "target"],
        )
        where, kept = model.tensor(reads[["row", "column"]].to_numpy(copy=True)), {}

        def keep(layer: int, hidden: Tensor) -> None:
            if layer in layers:
                kept[layer] = hidden[tuple(where.to(hidden.device).T)].to(model.device)

        step.on_output = keep
        step.through(max(layers))
        # Every layer meets the model's own final norm, each with its own statistics.
        rows = min(model.tokens_that_fit(logits=1), model.max_tokens // 3)
        states = torch.cat([*kept.values()]).split(max(rows, 1))
        reads = pd.concat([reads.assign(layer=layer) for layer in kept], ignore_index=True)
        targets = model.tensor(reads.target.to_numpy(copy=True)).split(len(states[0]))
        correct, probability = [], []
        for part, target in zip(states, targets, strict=True):
            logits = model.read_out(part)
            correct += (greedy(logits) == target).tolist()
            probability += log_probability(logits, target).exp().tolist()
        progress.update(len(batch))
        return reads.assign(correct=correct, probability=probability)

    columns = ["layer", "position", "word"]
    if not lines:
        return pd.DataFrame(columns=list(_TYPES)).astype(_TYPES)
    size = runner.batch_size(max(map(length, lines)), logits=len(layers) / 2)
    with tqdm(total=len(lines), desc="lens", delay=2) as progress:
        reads = pd.concat(in_batches(lines, size, work))
    return named(
        reads.groupby(columns, as_index=False).agg({"correct": "all", "probability": "prod"})
    )

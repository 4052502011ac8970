"""How much each head, and each layer, attends to the word while it is spelled."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from spellscope.models.devices import in_batches
from spellscope.models.model import Model
from spellscope.models.passes import require_finite
from spellscope.text.alignment import Line, Prompt
from spellscope.text.items import Words, named

_WEIGHTS = ["weight", "raw_weight"]
_TYPES = {"word": str, "layer": int, "head": int, **dict.fromkeys(_WEIGHTS, "float32")}


def attention_to_word(model: Model, prompt: Prompt, words: Words) -> pd.DataFrame:
    """`weight` (without the sequence's first token) and `raw_weight`, by `word` and `layer`.

    A layer without attention has no rows.
    """
    heads = _by_head(model, prompt, words)
    return named(heads.groupby(["word", "layer"], as_index=False)[_WEIGHTS].mean())


def attention_by_head(model: Model, prompt: Prompt, words: Words) -> pd.DataFrame:
    """The same for each `head`, from 0. Their mean is the layer's."""
    return named(_by_head(model, prompt, words))


@torch.inference_mode()
def _by_head(model: Model, prompt: Prompt, words: Words) -> pd.DataFrame:
    layers = model.anatomy.attention_layers
    if not layers:
        return pd.DataFrame(columns=list(_TYPES)).astype(_TYPES)
    lines = sorted(prompt.lines(words), key=lambda line: line.readers[-1])
    start, runner = len(prompt.prefix), model.runner(prompt.prefix)
    # The first token is an attention sink. With nothing before the word it is the word, and stays.
    first = int(start + lines[0].span.start > 0)
    heads: dict[int, int] = {}

    def work(batch: Sequence[Line]) -> Tensor:
        step = runner.after([line.tokens[: line.readers[-1] + 1] for line in batch])
        width = step.tokens.shape[1]
        share, word = torch.zeros(step.tokens.shape), torch.zeros(len(batch), start + width)
        for row, line in enumerate(batch):
            share[row, line.readers] = 1 / len(line.readers)
            word[row, start + line.span.start : start + line.span.stop] = 1
        columns = slice(
            start + min(q.span.start for q in batch), start + max(q.span.stop for q in batch)
        )
        share, word = share.to(model.device), word[:, None, None, columns].to(model.device)
        by_layer: dict[int, list[Tensor]] = {layer: [] for layer in layers}

        def keep(layer: int, scores: Tensor) -> None:
            # From scores, not weights: a head can give the first token all but nothing.
            # A learnt sink, which comes last, is dropped like that token. Other added keys stay.
            scores = scores.float().flatten(1, 2)
            rest = scores[..., first : max(start + width, scores.shape[-1] - 1)].softmax(-1)
            both = (
                rest[..., columns.start - first : columns.stop - first],
                scores.softmax(-1)[..., columns],
            )
            weights = (torch.stack(both).to(model.device) * word).sum(-1)
            by_layer[layer].append((weights * share[:, None]).sum(-1).permute(1, 2, 0))

        step.on_scores = keep
        step.through(layers[-1])
        progress.update(len(batch))
        # A block that attends twice has the heads of both.
        found = {layer: torch.cat(own, 1) for layer, own in by_layer.items()}
        heads.update({layer: own.shape[1] for layer, own in found.items()})
        return require_finite(torch.cat([*found.values()], 1), "attention weights").cpu()

    with tqdm(total=len(lines), desc="attention", delay=2) as progress:
        lengths, batches = [line.readers[-1] + 1 for line in lines], list[Tensor]()
        for part in model.alike_in_length(lengths):
            batches += in_batches(lines[part], runner.batch_size(lengths[part][-1]), work)
    each = pd.DataFrame(
        [(n, head) for n in layers for head in range(heads[n])], columns=["layer", "head"]
    )
    table = pd.DataFrame({"word": [line.word for line in lines]}).merge(each, how="cross")
    table[_WEIGHTS] = torch.cat(batches).flatten(0, 1).numpy()
    return table.groupby(["word", "layer", "head"], as_index=False).mean()

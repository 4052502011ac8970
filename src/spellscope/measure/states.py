"""The hidden state from which each character is predicted."""

from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from spellscope.models.devices import in_batches
from spellscope.models.model import Model
from spellscope.models.passes import require_finite
from spellscope.text.alignment import Line, Prompt
from spellscope.text.items import Words, as_tokens


@torch.no_grad()
def embeddings(model: Model, tokens: Sequence[int]) -> Tensor:
    with model.running():
        vectors = model.network.get_input_embeddings()(model.tensor(tokens))
    return require_finite(vectors, "embeddings").cpu()


def _as_index(rows: list[int]) -> slice | Tensor:
    """A slice where it can be: that copies straight from the device into place."""
    whole = rows == list(range(rows[0], rows[-1] + 1))
    return slice(rows[0], rows[-1] + 1) if whole else torch.tensor(rows)


@torch.inference_mode()
def hidden_states(
    model: Model,
    prompt: Prompt,
    words: Words,
    layers: Sequence[int],
    positions: Sequence[int],
) -> dict[tuple[int, int], Tensor]:
    """[words long enough, width] for each (layer, position).

    Layer l is block l's output at the query. Layer 0 is the embedding of the word's last token.
    """
    lines, runner = prompt.lines(words, positions), model.runner(prompt.prefix)
    states = {}
    row: dict[tuple[str, int], int] = {}
    for position in positions:
        long_enough = [word for word in words if prompt.form.has(word, position)]
        row |= {(word, position): index for index, word in enumerate(long_enough)}
        for layer in layers:
            states[layer, position] = (
                torch.empty(len(long_enough), model.anatomy.state_width, dtype=model.dtype)
                if layer
                else embeddings(model, [as_tokens(words[word])[-1] for word in long_enough])
            )

    def length(line: Line) -> int:
        return 1 + max(line.slots[n].query for n in positions if n in line.slots)

    def work(batch: Sequence[Line]) -> None:
        step = runner.after([line.tokens[: length(line)] for line in batch])
        reads, extremes = {}, []
        for n in positions:
            asked = [(index, line) for index, line in enumerate(batch) if n in line.slots]
            if asked:
                source = model.tensor([(index, line.slots[n].query) for index, line in asked])
                reads[n] = source, _as_index([row[line.word, n] for _, line in asked])

        def keep(layer: int, hidden: Tensor) -> None:
            for n, (source, target) in reads.items() if layer in layers else ():
                at_query = hidden[tuple(source.to(hidden.device).T)].to(model.dtype)
                extremes.append(torch.stack(at_query.aminmax()).to(model.device))
                if isinstance(target, slice):
                    states[layer, n][target].copy_(at_query)
                else:
                    states[layer, n].index_copy_(0, target, at_query.cpu())

        step.on_output = keep
        step.through(max(layers))
        # The extremes are finite only if everything is.
        require_finite(torch.cat(extremes), "hidden states")
        progress.update(len(batch))

    if lines and any(layers):
        lines.sort(key=length)
        with tqdm(total=len(lines), desc="states", delay=2) as progress:
            list(in_batches(lines, runner.batch_size(length(lines[-1])), work))
    return states

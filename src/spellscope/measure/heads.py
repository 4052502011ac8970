"""Which heads read the word: what the gold letters lose when a head cannot see it.

A set of heads is a boolean array [layers, heads of the layer that has most]; row 0 is layer 1.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from spellscope.models.devices import in_batches
from spellscope.models.edits import Sight, hide_word, on_heads
from spellscope.models.model import Model
from spellscope.models.passes import Span, require_finite
from spellscope.text.alignment import Line, Prompt
from spellscope.text.items import Words

_LEAST_ELSEWHERE = 1e-4  # of a head's attention. Below it, its gradient is mostly rounding.
_MIN_SETS = 4  # in one pass: they share its untouched rows


def all_heads(model: Model) -> np.ndarray:
    heads = np.array(model.anatomy.heads)
    return np.arange(heads.max()) < heads[:, None]


class _Batch:
    """Some lines, teacher-forced as far as their last letter."""

    def __init__(self, model: Model, prompt: Prompt, lines: Sequence[Line]) -> None:
        rows = [line.tokens[: line.end - 1] for line in lines]
        self.model, self.rows, self.step = model, len(rows), model.runner(prompt.prefix).after(rows)
        reads = [
            (row, at, line.tokens[at + 1])
            for row, line in enumerate(lines)
            for query, end in line.slots.values()
            for at in range(query, end - 1)
        ]
        self.row, self.column, self.target = model.tensor(reads).T
        self.spans = [line.span for line in lines]

    def log_odds(self, copies: int = 1) -> Tensor:
        """[copies, reads]: of each token of the gold letters, against all other tokens."""
        shifts = torch.arange(copies, device=self.row.device) * self.rows
        rows, target = (shifts[:, None] + self.row).flatten(), self.target.repeat(copies)[:, None]
        logits = self.step.logits(rows, self.column.repeat(copies)).float()
        others = logits.scatter(1, target, -torch.inf).logsumexp(1)
        return (logits.gather(1, target)[:, 0] - others).view(copies, -1)

    def change(self, before: Tensor, after: Tensor) -> Tensor:
        """[rows, n]: in the gold letters' log-probability, from log-odds [reads] and [reads, n]."""
        each = logsigmoid(after) - logsigmoid(before)[:, None]
        return each.new_zeros(self.rows, each.shape[1]).index_add(0, self.row, each).cpu()

    def by_read(self, values: Tensor) -> Tensor:
        """[reads, n] from [rows, tokens, n]. An unread token counts for the next read."""
        so_far = values.cumsum(1)[self.row, self.column]
        follows = (self.row == self.row.roll(1)) & (self.column > self.column.roll(1))
        return so_far - so_far.roll(1, 0) * follows[:, None]


def _by_word(words: Words, lines: Sequence[Line], values: Tensor) -> np.ndarray:
    """[words, ...]: the sum over each word's lines."""
    number = {word: index for index, word in enumerate(words)}
    rows, values = torch.tensor([number[line.word] for line in lines]), values.cpu()
    total = values.new_zeros(len(words), *values.shape[1:]).index_add(0, rows, values)
    return require_finite(total, "effects of heads").numpy()


def estimate_effects(model: Model, prompt: Prompt, words: Words) -> np.ndarray:
    """[words, layers, heads]: every head's effect, from one backward pass.

    Hiding the word moves a head's output by -1 / (1 - a) times its derivative by the word's
    scores, where a is the word's weight. That step is exact. From there to the letters' log-odds
    the model is taken to be linear. Their log-probability would not do: it is flat where the model
    is sure.
    """
    lines, shape = sorted(prompt.lines(words), key=lambda q: len(q.tokens)), all_heads(model).shape

    def work(some: Sequence[Line]) -> Tensor:
        batch, nudges = _Batch(model, prompt, some), []
        sight = Sight.of(batch.step, batch.spans)

        def nudge(layer: int, heads: slice, scores: Tensor) -> None:
            looks = sight.looks.to(scores.device)
            weight = (scores.detach().float().softmax(-1)[..., sight.keys] * looks).sum(-1)
            zero = torch.zeros_like(weight, dtype=scores.dtype, requires_grad=True)
            scores[..., sight.keys] += zero[..., None] * looks
            nudges.append((layer, heads, zero, (1 - weight).clamp(min=_LEAST_ELSEWHERE)))

        on_heads(batch.step, nudge)
        (odds,) = batch.log_odds()
        gradients = torch.autograd.grad(odds.sum(), [own[2] for own in nudges])
        odds, effects = odds.detach(), torch.zeros(len(some), *shape)
        for (layer, heads, _, elsewhere), gradient in zip(nudges, gradients, strict=True):
            moved = batch.by_read((-gradient / elsewhere).flatten(1, 2).mT.to(model.device))
            effects[:, layer - 1, heads] = batch.change(odds, odds[:, None] + moved)
        return effects

    with model.attributing(), torch.enable_grad():
        longest = Span(lines[-1].tokens, 0, len(lines[-1].tokens))
        size = model.runner(prompt.prefix).replay_size([longest], model.depth)
        return _by_word(words, lines, torch.cat(list(in_batches(lines, size, work))))


@torch.no_grad()
def knock_out(model: Model, prompt: Prompt, words: Words, sets: Sequence[np.ndarray]) -> np.ndarray:
    """[words, sets]: the real effect of hiding the word from all the heads of a set."""
    lines = sorted(prompt.lines(words), key=lambda line: len(line.tokens))
    starts = [int(own.any(1).argmax()) + 1 for own in sets]
    order = np.argsort(starts, kind="stable")

    def work(chosen: np.ndarray, some: Sequence[Line]) -> Tensor:
        # A set's copy of the rows joins at its first layer.
        batch, layers = _Batch(model, prompt, some), Counter(starts[index] for index in chosen)
        batch.step.forks = {at: model.tensor([*range(len(some))] * n) for at, n in layers.items()}
        own = np.stack([np.zeros_like(sets[0]), *(sets[index] for index in chosen)])
        hide_word(batch.step, batch.spans, torch.from_numpy(own).to(model.device))
        odds = batch.log_odds(len(own))
        return batch.change(odds[0], odds[1:].T)

    with model.attributing():
        runner, parts = model.runner(prompt.prefix), []
        room = runner.batch_size(len(lines[-1].tokens), logits=1)
        each = max(int(room / runner.fork_cost), _MIN_SETS)
        for chosen in (order[start : start + each] for start in range(0, len(order), each)):
            size = int(room / (1 + len(chosen) * runner.fork_cost))
            parts.append(torch.cat(list(in_batches(lines, size, partial(work, chosen)))))
    return _by_word(words, lines, torch.cat(parts, 1)[:, np.argsort(order).tolist()])

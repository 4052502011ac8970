"""Causal tests of where the word is read: hide it, or swap it, from a layer on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from tqdm.auto import tqdm

from spellscope.errors import SpellscopeError
from spellscope.models.devices import in_batches
from spellscope.models.edits import add_causal_copies
from spellscope.models.model import Model
from spellscope.text.alignment import Line, Prompt
from spellscope.text.donors import pair_up
from spellscope.text.items import Words, named, word_of

_KEYS = ["test", "layer", "word", "position"]
_TYPES = {"test": str, "layer": int, "word": str, "position": int, "own": bool, "donor": bool}
_TYPES |= {"comparable": bool, "donor_word": str}
_MIN_LAYERS = 4  # in one pass: they share its untouched rows


class _Row(NamedTuple):
    line: Line
    read: range  # the tokens whose predictions are wanted


def intervene(
    model: Model,
    prompt: Prompt,
    words: Words,
    layers: Sequence[int],
    positions: Sequence[int] = (1, 2, 3, 4, 5),
    donors: Words | None = None,
) -> pd.DataFrame:
    """Teacher-forced spelling, with blocks `layer` to L unable to see the word (`block`), or
    seeing a donor in its place (`swap`). Layer L + 1 is the untouched model.

    `own` and `donor` say whose letter came out. Blocking has every position, and 0 for the whole
    answer. A swap has `positions`, and takes `donor_word` from `words`, or else from `donors`.
    """
    if len(words) < 2:
        raise SpellscopeError("The causal tests need at least two words.")
    # No mask can hide the word from a recurrence or a convolution.
    tables = [block(model, prompt, words, layers)] if model.anatomy.attention_only else []
    everyone = {**words, **(donors or {})}
    pairs = [(*pair, n) for n in positions for pair in pair_up(prompt.form, words, everyone, n)]
    return pd.concat([*tables, swap(model, prompt, everyone, pairs, layers)], ignore_index=True)


@torch.inference_mode()
def block(model: Model, prompt: Prompt, words: Words, layers: Sequence[int]) -> pd.DataFrame:
    groups = [[_Row(q, range(q.start, len(q.tokens) - 1))] for q in prompt.lines(words)]
    rows = []
    for layer, ((line, read),), (said,) in _predictions(model, prompt, "block", groups, layers):
        right = {at: token == line.tokens[at + 1] for at, token in zip(read, said, strict=True)}
        spans = {0: read, **{n: range(query, end - 1) for n, (query, end) in line.slots.items()}}
        rows += [(layer, line.word, n, all(right[at] for at in own)) for n, own in spans.items()]
    # A word that is asked for letter by letter is whole only if every line of it is.
    table = pd.DataFrame(rows, columns=[*_KEYS[1:], "own"]).assign(test="block")
    table = table.groupby(_KEYS, as_index=False).all()
    return named(table.assign(donor=False, comparable=False, donor_word=""))


@torch.inference_mode()
def swap(
    model: Model,
    prompt: Prompt,
    words: Words,
    pairs: Sequence[tuple[str, str, int]],
    layers: Sequence[int],
) -> pd.DataFrame:
    """For each (word, donor, position), both ways round. Their letters so far must be the same.

    Where either letter takes several tokens, the first in which they differ is read.
    """
    needed = {item: words[item] for pair in pairs for item in pair[:2]}
    lines = {(line.word, n): line for line in prompt.lines(needed) for n in line.slots}
    groups, positions = [], {}
    for first, second, n in pairs:
        both = lines[first, n], lines[second, n]
        after = zip(*(line.tokens[line.span.stop :] for line in both), strict=False)
        same = next((index for index, (a, b) in enumerate(after) if a != b), None)
        if both[0].span != both[1].span or same is None:
            raise SpellscopeError(f"{word_of(second)!r} cannot stand in for {word_of(first)!r}.")
        at = both[0].span.stop + same - 1
        groups.append([_Row(line, range(at, at + 1)) for line in both])
        positions[first, second, at] = n
    rows = []
    for layer, group, said in _predictions(model, prompt, "swap", groups, layers):
        (first_line, read), (second_line, _) = group
        n = positions[first_line.word, second_line.word, read.start]
        for (line, _), (donor, _), (token,) in zip(group, group[::-1], said, strict=True):
            whose = token == line.tokens[read.stop], token == donor.tokens[read.stop]
            rows.append(("swap", layer, line.word, n, *whose, True, word_of(donor.word)))
    table = pd.DataFrame(rows, columns=list(_TYPES)).astype(_TYPES)
    return named(table.sort_values(_KEYS, ignore_index=True))


def _predictions(
    model: Model, prompt: Prompt, test: str, groups: Sequence[list[_Row]], layers: Sequence[int]
) -> Iterator[tuple[int, list[_Row], list[list[int]]]]:
    """For each layer and group, its rows' greedy tokens. The two rows of a pair swap words."""
    runner = model.runner(prompt.prefix)

    def work(own_layers: Sequence[int], batch: Sequence[list[_Row]]) -> list:
        rows = [row for group in batch for row in group]
        step = runner.after([line.tokens[: read.stop] for line, read in rows])
        copies = [(test, layer) for layer in own_layers if layer <= model.depth]
        partners, span = model.tensor([row ^ 1 for row in range(len(rows))]), rows[0].line.span
        add_causal_copies(step, copies, partners, slice(span.start, span.stop))
        places = [(number, at) for number, row in enumerate(rows) for at in row.read]
        # The first rows are untouched, as layer L + 1 is.
        order = [(1 + index) % (1 + len(copies)) for index in range(len(own_layers))]
        reads = [(copy * len(rows) + number, at) for copy in order for number, at in places]
        said = iter(step.predictions(*model.tensor(reads).T).tolist())
        progress.update(len(batch) * len(own_layers))
        return [
            (layer, group, [[next(said) for _ in row.read] for row in group])
            for layer in own_layers
            for group in batch
        ]

    alike = defaultdict(list)  # a pass has one place for the word, and should need little padding
    for group in groups:
        alike[group[0].line.span, group[0].read.stop // (1 if test == "swap" else 4)].append(group)
    with tqdm(total=len(groups) * len(layers), desc=test, delay=2) as progress:
        for some in alike.values():
            tokens = max(group[0].read.stop for group in some)
            share = max(len(group[0].read) for group in some) / tokens
            room = max(runner.batch_size(tokens, logits=share) // len(some[0]), 1)  # of one group
            each = max(int(room / runner.fork_cost), _MIN_LAYERS)
            for part in (sorted(layers)[n : n + each] for n in range(0, len(layers), each)):
                size = int(room / (1 + len(part) * runner.fork_cost))
                for found in in_batches(some, size, partial(work, part)):
                    yield from found

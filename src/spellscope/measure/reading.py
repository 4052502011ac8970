"""From single heads to the smallest set that does half of the reading."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from spellscope.config import HeadSettings
from spellscope.measure.ablation import matched_neurons
from spellscope.measure.attention import attention_by_head
from spellscope.measure.heads import all_heads, estimate_effects, knock_out
from spellscope.models.model import Model
from spellscope.models.units import Units
from spellscope.text.alignment import Prompt
from spellscope.text.items import Words, items_in, named

_USUAL_SIZE = 32  # larger sets are tried only while none has reached a half
_HEADS = {"layer": int, "head": int, "weight": float, "estimate": float, "effect": float}
_HEADS |= {"measured": bool, "rank": int}
_KNOCKOUTS = {"word": str, "set": str, "size": int, "seed": int, "effect": float}


class HeadTables(NamedTuple):
    heads: pd.DataFrame
    head_words: pd.DataFrame
    head_knockout_words: pd.DataFrame


def _set_of(model: Model, heads: pd.DataFrame) -> np.ndarray:
    chosen = np.zeros_like(all_heads(model))
    chosen[heads.layer - 1, heads["head"]] = True
    return chosen


def by_word(model: Model, prompt: Prompt, words: Words) -> pd.DataFrame:
    """Each head's `weight` and `estimate`, for each word."""
    table = attention_by_head(model, prompt, words).drop(columns="raw_weight")
    if table.empty:
        return table.assign(estimate=table.weight)
    number = {item: index for index, item in enumerate(words)}
    rows = [number[item] for item in items_in(table)]
    estimates = estimate_effects(model, prompt, words)
    return table.assign(estimate=estimates[rows, table.layer - 1, table["head"]])


def rank_heads(
    model: Model, prompt: Prompt, words: Words, measured: int, each: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Every head. The `effect` of the `measured` strongest is real, and the others' an estimate."""
    each = by_word(model, prompt, words) if each is None else each
    if each.empty:
        return pd.DataFrame(columns=list(_HEADS)).astype(_HEADS)
    table = each.groupby(["layer", "head"], as_index=False)[["weight", "estimate"]].mean()
    table["effect"] = table.estimate.astype(float)
    # A head that looks at nothing but the word has hardly any gradient, so those are tried too.
    staring = table.nlargest(-(-measured // 4), "weight").index
    strongest = table.nsmallest(measured, "estimate").index.union(staring)
    sets = [_set_of(model, table.loc[[row]]) for row in strongest]
    table.loc[strongest, "effect"] = knock_out(model, prompt, words, sets).mean(0, dtype=float)
    table["measured"] = table.index.isin(strongest)
    return table.assign(rank=table.effect.rank(method="first"))[list(_HEADS)].astype(_HEADS)


def find_readers(
    model: Model, prompt: Prompt, words: Words, unseen: Words, settings: HeadSettings, seed: int
) -> HeadTables:
    """Rank the heads on `words`, then hide `unseen` words from the top 1, 2, 4 and so on."""
    each = by_word(model, prompt, words)
    heads = rank_heads(model, prompt, words, settings.measured, each)
    if heads.empty:
        return HeadTables(heads, each, pd.DataFrame(columns=list(_KNOCKOUTS)).astype(_KNOCKOUTS))
    layers = [Units(count) for count in model.anatomy.heads]
    sizes = [*(2**n for n in range((len(heads) - 1).bit_length())), len(heads)]
    effects: dict[tuple[str, int, int], np.ndarray] = {}
    sets = {("all", len(heads), 0): all_heads(model)}
    for size in sizes:
        sets["top", size, 0] = top = _set_of(model, heads[heads["rank"] <= size])
        for draw in range(settings.control_seeds):
            sets["random", size, draw] = matched_neurons(top, [seed, size, draw], layers)
        if size < min(_USUAL_SIZE, len(heads)):
            continue
        effects |= zip(sets, knock_out(model, prompt, unseen, [*sets.values()]).T, strict=True)
        whole, sets = effects["all", len(heads), 0].mean(), {}
        if any(kind == "top" and own.mean() <= whole / 2 for (kind, *_), own in effects.items()):
            break
    rows = [
        (word, *label, effect)
        for label, own in effects.items()
        for word, effect in zip(unseen, own, strict=True)
    ]
    return HeadTables(
        heads, each, named(pd.DataFrame(rows, columns=list(_KNOCKOUTS)).astype(_KNOCKOUTS))
    )

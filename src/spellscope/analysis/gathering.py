"""From the tiles of a stage to its tables."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from spellscope.analysis import consensus, intervals, tables
from spellscope.config import NeuronSettings
from spellscope.errors import SpellscopeError
from spellscope.models.units import NONE, Units
from spellscope.store import read_table
from spellscope.text.items import named, word_of
from spellscope.text.prompt import Format


def joint_notes(notes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The notes of several tiles as one, with every place that they ran."""
    if any(note["trial"] != notes[0]["trial"] for note in notes):
        raise SpellscopeError(
            "Its tiles differ in precision or engine, because a trial.json was deleted or made "
            "again on other hardware. Run with --forcerun try_model."
        )
    places = sorted({tuple(sorted(place.items())) for note in notes for place in note["runs"]})
    return {**notes[0], "runs": [dict(place) for place in places]}


def read_tiles(
    paths: Iterable[Path | str], cell: list[str], positions: Sequence[int] | None = None
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Tiles of any shape as one table, in the order of the `cell` columns, and their notes."""
    tiles = [read_table(Path(path)) for path in paths]
    table = pd.concat([tile.assign(tile=n) for n, tile in enumerate(tiles)], ignore_index=True)
    wanted = table.tile == table.groupby(cell).tile.transform("min")  # tiles may overlap
    if positions is not None:
        wanted &= table[cell[-1]].isin(positions)
    table = table[wanted].drop(columns="tile").sort_values(cell, kind="stable", ignore_index=True)
    return table, joint_notes([tile.attrs for tile in tiles])


class Ranked(NamedTuple):
    """The attributions of one position."""

    words: list[str]
    top: np.ndarray  # [words, k]: each word's top neurons
    mean: np.ndarray  # [layers, neurons]
    experts: np.ndarray  # [words, layers, routed]: where each query went, filled up with NONE


class NeuronTables(NamedTuple):
    neurons: pd.DataFrame
    alphabet_neurons: pd.DataFrame
    neuron_resamples: pd.DataFrame
    expert_routing: pd.DataFrame
    neuron_words: pd.DataFrame


def _routing(position: int, experts: np.ndarray, letters: Sequence[str]) -> pd.DataFrame:
    """How many of a letter's `queries` were `routed` to each expert that got any."""
    word, layer, _ = went = np.nonzero(experts != NONE)
    columns = {
        "layer": layer + 1,
        "letter": pd.Series(letters)[word].array,
        "expert": experts[went],
    }
    table = pd.DataFrame(columns).assign(position=position)
    table = (
        table.groupby(["layer", "position", "letter", "expert"]).size().reset_index(name="routed")
    )
    return table.assign(queries=table.letter.map(Counter(letters)).astype(int))


def neuron_tables(
    ranked: Mapping[int, Ranked],
    form: Format,
    settings: NeuronSettings,
    seed: int,
    units: Sequence[Units],
) -> NeuronTables:
    shape, threshold = next(iter(ranked.values())).mean.shape, settings.consensus
    tops = {n: own.top for n, own in ranked.items()}
    gold = {n: [form.gold(word)[n - 1] for word in own.words] for n, own in ranked.items()}
    letters = [letter for own in gold.values() for letter in own]
    pooled = np.concatenate(list(tops.values()))
    draws = {n: intervals.draws(list(map(word_of, own.words)), seed) for n, own in ranked.items()}
    return NeuronTables(
        pd.concat(
            consensus.neuron_table(own.top, own.mean, threshold, units).assign(position=n)
            for n, own in ranked.items()
        ),
        consensus.alphabet_neurons(pooled, letters, shape, threshold, settings.min_letter_examples),
        consensus.resampled_counts(tops, draws, shape, threshold),
        pd.concat(_routing(n, own.experts, gold[n]) for n, own in ranked.items()),
        # A third of the consensus: enough to find it again in any third of the words.
        pd.concat(
            named(consensus.common_members(own.top, own.words, shape, threshold / 3)).assign(
                position=n
            )
            for n, own in ranked.items()
        ),
    )


class AblationTables(NamedTuple):
    ablation: pd.DataFrame
    ablation_controls: pd.DataFrame
    ablation_words: pd.DataFrame
    ablation_curve: pd.DataFrame
    ablation_curve_words: pd.DataFrame
    ablation_texts: pd.DataFrame


def ablation_tables(spelled: pd.DataFrame, positions: Sequence[int], seed: int) -> AblationTables:
    every = tables.by_position(spelled.drop(columns="text_losses"), positions, "free")
    papers = every.neurons.isin(["none", "top", "random"]) & every["size"].isin(
        [0, every["size"].max()]
    )
    words = every[papers].drop(columns=["size", "in_curve"])
    top, random = (tables.ablation_accuracy(words, neurons) for neurons in ("top", "random"))

    sets = ["ablated_position", "neurons", "size"]
    letters = every[every.in_curve & (every.position != tables.WHOLE_WORD)]
    by_word = letters.groupby([*sets, "word"], as_index=False).correct.mean()
    curve = intervals.curve_intervals(
        intervals.resampled_means(by_word, sets, "correct", seed), "accuracy"
    )
    draws = spelled.drop_duplicates([*sets, "seed"])
    texts = draws[sets].assign(
        text=[range(len(losses)) for losses in draws.text_losses], loss=draws.text_losses
    )
    texts = texts.explode(["text", "loss"]).astype({"text": int, "loss": float})
    texts = texts.groupby([*sets, "text"], as_index=False).loss.mean()
    curve = curve.join(texts.groupby(sets).loss.mean().rename("text_loss"), on=sets)
    return AblationTables(top.drop(columns="seed"), random, words, curve, by_word, texts)

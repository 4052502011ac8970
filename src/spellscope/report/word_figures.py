"""Figures of the dataset and of spelling."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from spellscope.analysis.intervals import accuracy
from spellscope.analysis.results import Results
from spellscope.analysis.tables import WHOLE_WORD
from spellscope.report import style
from spellscope.report.style import Drawing

_MIN_WORDS = 5
_MAX_DRAWN_LETTERS = 256  # the CSV has them all


def token_lengths(runs: Sequence[Results]) -> Drawing:
    (figure, axes), data = style.single(), {}
    for index, run in enumerate(runs):
        counts = run.table("dataset").word.str.len().value_counts().sort_index()
        counts = counts.reindex(range(counts.index[0], counts.index[-1] + 1), fill_value=0)
        data[run.model] = counts.rename_axis("length").reset_index(name="tokens")
        width = 0.84 / len(runs)
        x = counts.index + width * (index - (len(runs) - 1) / 2)
        axes.bar(x, counts, width, color=style.look(index)["color"], lw=0, label=run.label)
    style.label(axes, "Letters in the word", "Tokens")
    style.whole_numbers(axes.xaxis)
    style.legend(figure)
    return figure, style.stacked(data)


def letter_frequencies(runs: Sequence[Results]) -> Drawing:
    data = {}
    for run in runs:
        words = run.table("dataset").word
        shares = {n: words.str[n - 1].value_counts(normalize=True) for n in run.positions}
        data[run.model] = pd.concat(shares, names=["position", "letter"]).reset_index(name="share")
    table = style.stacked(data).sort_values(["position", "letter"], kind="stable")
    letters = select_drawn_letters(runs[0], table.groupby("letter").share.sum())
    height = 0.5 + 0.13 * len(runs[0].positions)
    figure, grid = style.panels(runs, height, most=2 if len(letters) <= 30 and len(runs) > 1 else 1)
    for run, axes in grid:
        shares = data[run.model].pivot(index="position", columns="letter", values="share")
        shares = shares.reindex(columns=letters).fillna(0)
        image = axes.pcolormesh(shares, cmap="mako_r", vmin=0, vmax=table.share.max())
        letter_ticks(axes, letters)
        axes.set_yticks(np.arange(len(shares)) + 0.5, shares.index)
        axes.set_ylim(len(shares), 0)
        style.label(axes, "", "Position N")
    percent = PercentFormatter(1, decimals=0)
    figure.colorbar(image, ax=figure.axes, label="Share of tokens", format=percent, aspect=14)
    return figure, table


def in_order(run: Results, letters: Iterable[str]) -> list[str]:
    """The alphabet's letters as it has them, then any others, and numbers by their size."""
    rank = {letter: index for index, letter in enumerate(run.form.alphabet.letters)}
    return sorted(set(letters), key=lambda own: (rank.get(own, len(rank)), len(own), own))


def select_drawn_letters(run: Results, frequencies: pd.Series) -> list[str]:
    """Return the most frequent letters that fit on an axis, in the alphabet's order."""
    return in_order(run, frequencies.nlargest(_MAX_DRAWN_LETTERS).index)


def letter_ticks(axes: Axes, letters: Sequence[str]) -> None:
    """Label cells along x. Many letters alternate between rows, so that none overlap."""
    rows = 1 + len(letters) // 50
    labels = ["\n" * (index % rows) + letter for index, letter in enumerate(letters)]
    axes.set_xticks(np.arange(len(letters)) + 0.5, labels)
    axes.tick_params(length=0)


def spelling(runs: Sequence[Results]) -> Drawing:
    (figure, axes), data = style.single(2.3 + 0.13 * (len(runs) // 2)), {}
    slots = [WHOLE_WORD, *runs[0].positions]
    for index, run in enumerate(runs):
        free, forced = (
            accuracy(run.spelled(column), ["position"]) for column in ("free", "forced")
        )
        forced = forced[forced.position != WHOLE_WORD]
        data[run.model] = pd.concat(
            [free.assign(decoding="free"), forced.assign(decoding="forced")]
        )
        x = free.position.map(slots.index) + 0.25 * (index - (len(runs) - 1) / 2) / len(runs)
        style.whiskers(axes, x[:1], free[:1], **style.look(index))
        style.whiskers(axes, x[1:], free[1:], **style.look(index), label=run.label)
        axes.plot(x[1:], forced.accuracy, "--", color=style.look(index)["color"], lw=0.8, alpha=0.7)
    style.key(axes, "given the letters so far", ls="--")
    axes.set_xticks(range(len(slots)), ["Entire", *map(str, slots[1:])])
    style.label(axes, "Character position N", "Accuracy", percent=True)
    style.legend(figure)
    return figure, style.stacked(data)


def answers(runs: Sequence[Results]) -> Drawing:
    (figure, axes), data = style.single(2.3 + 0.13 * (len(runs) // 2)), {}
    tables = [run.table("spelling") for run in runs]
    slots = ["(all)", *in_order(runs[0], pd.concat(tables).answer)]
    for index, (run, table) in enumerate(zip(runs, tables, strict=True)):
        data[run.model] = own = accuracy(
            pd.concat([table.assign(answer=slots[0]), table]), ["answer"]
        )
        x = own.answer.map(slots.index) + 0.4 * (index - (len(runs) - 1) / 2) / len(runs)
        style.whiskers(axes, x, own, **style.look(index), ls="", label=run.label)
        axes.axhline(
            run.summary["majority_floor"], ls=":", lw=0.8, color=style.GREY, label="majority floor"
        )
    axes.set_xticks(range(len(slots)), slots, rotation=90 * (len("".join(slots)) > 30))
    style.label(axes, "Right answer", "Accuracy", percent=True)
    style.legend(figure)
    return figure, style.stacked(data)


def spelling_by_length(runs: Sequence[Results]) -> Drawing:
    (figure, axes), data = style.single(2.3 + 0.13 * (len(runs) // 2)), {}
    for index, run in enumerate(runs):
        words = run.table("spelling")
        data[run.model] = table = accuracy(words.assign(length=words.word.str.len()), ["length"])
        table = table[table.words >= min(_MIN_WORDS, table.words.max())]
        x = table.length + 0.4 * (index - (len(runs) - 1) / 2) / len(runs)
        style.whiskers(axes, x, table, **style.look(index), label=run.label)
    style.label(axes, "Letters in the word", "Whole-word accuracy", percent=True)
    style.whole_numbers(axes.xaxis)
    style.legend(figure)
    return figure, style.stacked(data)

"""The figure of where a mixture of experts sends its queries."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from spellscope.analysis.results import Results
from spellscope.report import style
from spellscope.report.style import Drawing
from spellscope.report.word_figures import letter_ticks

_MIN_QUERIES = 3  # of a letter that is drawn, if any has as many


def _shares(routing: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The share of each group's queries that each expert gets."""
    cells = routing.drop_duplicates(["layer", "position", "letter"])
    totals = cells.groupby(by).queries.sum().rename("queries")
    table = routing.groupby([*by, "expert"], as_index=False).routed.sum().join(totals, on=by)
    return table.assign(share=table.routed / table.queries)


def _most_telling_layer(by_letter: pd.DataFrame) -> int:
    """The layer whose choice of experts varies most with the letter to be written."""
    grid = by_letter.pivot(index=["layer", "letter"], columns="expert", values="share").fillna(0)
    return int(grid.groupby("layer").var(ddof=0).sum(axis=1).idxmax())


def expert_routing(runs: Sequence[Results]) -> Drawing:
    figure, data = Figure((style.PAGE_INCHES, 2.3 * len(runs)), layout="constrained"), {}
    grid = figure.subplots(len(runs), 3, squeeze=False, sharey="row", width_ratios=[3, 1.4, 4])
    for run, row in zip(runs, grid, strict=True):
        routing = run.table("expert_routing")
        groups = {
            "layer": ["layer"],
            "position": ["layer", "position"],
            "letter": ["layer", "letter"],
        }
        tables = {name: _shares(routing, by) for name, by in groups.items()}
        data[run.model] = pd.concat([table.assign(by=name) for name, table in tables.items()])
        letters = tables["letter"]
        tables["letter"] = letters[letters.queries >= min(_MIN_QUERIES, letters.queries.max())]
        layer = _most_telling_layer(tables["letter"])
        assert run.shape is not None
        experts = max(units.experts for units in run.shape.units)
        for axes, (name, table) in zip(row, tables.items(), strict=True):
            shown = table if name == "layer" else table[table.layer == layer]
            shares = shown.pivot(index="expert", columns=name, values="share")
            shares = shares.reindex(range(experts)).fillna(0)
            if name == "layer":
                shares = shares.reindex(columns=range(1, run.depth + 1))
            left = 0.5 if name == "layer" else 0
            edges = np.arange(shares.shape[1] + 1) + left, np.arange(experts + 1) - 0.5
            image = axes.pcolormesh(*edges, shares, cmap="mako_r", vmin=0, vmax=1)
            if name == "layer":
                style.whole_numbers(axes.xaxis)
            else:
                letter_ticks(axes, list(map(str, shares.columns)))
            axes.set_title(run.label if name == "layer" else f"layer {layer}")
            style.label(axes, {"position": "Position N"}.get(name, name.capitalize()), "Expert")
        style.whole_numbers(row[0].yaxis)
        percent = PercentFormatter(1, decimals=0)
        figure.colorbar(image, ax=row, label="Share of queries", format=percent, aspect=14)
    return figure, style.stacked(data)

"""Figures of single attention heads."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from spellscope.analysis.results import Results
from spellscope.report import style
from spellscope.report.style import GREY, Drawing

_NO_ATTENTION = "does not apply: no attention"


def heads(runs: Sequence[Results]) -> Drawing:
    figure, data = Figure((style.PAGE_INCHES, 2 * len(runs) + 0.3), layout="constrained"), {}
    maps = {"weight": ("Weight on the word", "mako_r"), "effect": ("Effect (nats)", "vlag_r")}
    for run, row in zip(runs, figure.subplots(len(runs), 2, squeeze=False), strict=True):
        data[run.model] = table = run.table("heads")
        for axes, (column, (title, colours)) in zip(row, maps.items(), strict=True):
            axes.set_title(run.label)
            style.label(axes, "Layer", "Head")
            if table.empty:
                style.note(axes, _NO_ATTENTION)
                continue
            grid = table.pivot(index="head", columns="layer", values=column)
            grid = grid.reindex(columns=range(1, run.depth + 1))
            edges = np.arange(run.depth + 1) + 0.5, np.arange(len(grid) + 1) - 0.5
            norm = CenteredNorm() if column == "effect" else None
            image = axes.pcolormesh(*edges, grid, cmap=colours, norm=norm)
            figure.colorbar(image, ax=axes, label=title, pad=0.02, aspect=14)
            style.whole_numbers(axes.xaxis)
            style.whole_numbers(axes.yaxis)
        real = table[table.measured]
        row[1].plot(
            real.layer, real["head"], ".", color="black", ms=1.5, label="knocked out for real"
        )
    style.legend(figure)
    return figure, style.stacked(data)


def knockouts(runs: Sequence[Results]) -> Drawing:
    (figure, grid), data = style.panels(runs, 1.9, share=False), {}
    for run, axes in grid:
        data[run.model] = table = run.table("head_knockouts")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        style.label(axes, "Heads that cannot see the word", "Effect (nats)")
        if table.empty:
            axes.set_xlim(1, 2)
            style.note(axes, _NO_ATTENTION)
            continue
        effects = table.assign(accuracy=table.effect, low=table.effect_low, high=table.effect_high)
        for index, name in enumerate(("top", "random")):
            rows = effects[effects.set == name]
            style.band(axes, rows["size"], rows, f"{name} heads", index)
        all_heads = table.effect[table.set == "all"].item()
        axes.axhline(all_heads, ls=":", lw=0.8, color=GREY, label="all heads")
    style.legend(figure)
    return figure, style.stacked(data)

"""The figure of models over their training."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from spellscope.analysis.results import Results
from spellscope.report import style
from spellscope.report.style import Drawing

_TITLES = {"accuracy": "Whole-word accuracy", "depth": "Depth of the breakthrough"}


def _table(runs: Sequence[Results]) -> pd.DataFrame:
    rows = []
    for run in runs:
        summary = run.summary
        where = (run.model, summary["series"], run.step)
        if run.has("spelling"):
            numbers = summary["spelling_accuracy"], *summary["spelling_interval"]
            rows.append((*where, "accuracy", *numbers, True))
        if jump := summary["largest_gain"]:
            depths = np.array([jump["layer"], *jump["layer_interval"]]) / run.depth
            rows.append((*where, "depth", *depths, jump["clear"]))
    columns = ["model", "series", "step", "measure", "value", "low", "high", "clear"]
    return pd.DataFrame(rows, columns=columns).sort_values(["series", "step"])


def _probes_by_step(figure: Figure, axes: Axes, runs: list[Results], name: str) -> None:
    """A column for each checkpoint, however far apart they are."""
    runs.sort(key=lambda run: run.step or 0)
    grid = pd.DataFrame([run.probe_curve.iloc[0] for run in runs if run.probe_curve is not None]).T
    edges = np.arange(len(runs) + 1) - 0.5, np.arange(len(grid) + 1) - 0.5
    image = axes.pcolormesh(*edges, grid, cmap="mako_r", vmin=0)
    percent = PercentFormatter(1, decimals=0)
    figure.colorbar(image, ax=axes, label=f"Probes, {runs[0].later}", format=percent, pad=0.02)
    ticks = np.unique(np.linspace(0, len(runs) - 1, 9).round().astype(int))
    axes.set_xticks(ticks, [f"{runs[tick].step:,}" for tick in ticks])
    axes.set(title=name, xlabel="Checkpoint (training step)", ylabel="Layer")
    style.whole_numbers(axes.yaxis)


def training(runs: Sequence[Results]) -> Drawing:
    table = _table(runs)
    names = {
        run.summary["series"]: run.label.rpartition(", step ")[0] or run.summary["series"]
        for run in runs
    }
    probed = [run for run in runs if run.probe_curve is not None]
    maps = list(dict.fromkeys(run.summary["series"] for run in probed))
    figure = Figure((style.PAGE_INCHES, 2.3 + 1.7 * len(maps)), layout="constrained")
    titles = {name: title for name, title in _TITLES.items() if name in set(table.measure)}
    grid = figure.add_gridspec(1 + len(maps), max(len(titles), 1))
    steps = np.unique(table.step[table.step > 0])
    for column, (measure, title) in enumerate(titles.items()):
        axes = figure.add_subplot(grid[0, column])
        for index, (series, name) in enumerate(names.items()):
            own, look = (
                table[(table.measure == measure) & (table.series == series)],
                style.look(index),
            )
            sure, unsure = own[own.clear.astype(bool)], own[~own.clear.astype(bool)]
            style.whiskers(axes, sure.step, sure, "value", **look, label=name)
            if len(unsure):
                axes.plot(unsure.step, unsure.value, ls="", **look, mfc="white", mew=0.7)
                style.key(axes, "no clear breakthrough", ls="", marker="o", mfc="white", mew=0.7)
        axes.set(title=title, xlabel="Training step", ylim=(-0.03, 1.03))
        if len(steps) and steps[-1] > 100 * steps[0]:  # early checkpoints would pile up
            axes.set_xscale("symlog", linthresh=steps[0], linscale=0.5)
            axes.set_xlim(left=-steps[0] / 2)
        else:
            style.whole_numbers(axes.xaxis)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if measure == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for row, series in enumerate(maps, 1):
        own_runs = [run for run in probed if run.summary["series"] == series]
        _probes_by_step(figure, figure.add_subplot(grid[row, :]), own_runs, names[series])
    style.legend(figure)
    return figure, table

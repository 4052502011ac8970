"""Figures that sort words, letters or answers into groups."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from spellscope.analysis import breakdown, mistakes
from spellscope.analysis.intervals import Estimate, curve_intervals
from spellscope.analysis.results import Results
from spellscope.report import style
from spellscope.report.style import Drawing

_PANEL_WIDTHS = {"spelling": 2, "probes": 3}


def mistake_kinds(runs: Sequence[Results]) -> Drawing:
    (figure, axes), data = style.single(2.4 + 0.25 * len(runs)), {}
    height = 0.8 / len(runs)
    for index, run in enumerate(runs):
        data[run.model] = table = mistakes.shares(run)
        reach = [table.share - table.low, table.high - table.share]
        rows = table.index + height * (index - (len(runs) - 1) / 2)
        look = {"color": style.look(index)["color"], "error_kw": {"elinewidth": 0.6}}
        axes.barh(rows, table.share, height, xerr=reach, lw=0, label=run.label, **look)
    axes.set_yticks(range(len(mistakes.KINDS)), mistakes.KINDS)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    style.label(axes, "Share of answers", "")
    style.legend(figure)
    return figure, style.stacked(data)


def by_group(by: str, runs: Sequence[Results]) -> Drawing:
    """For each model, each group's accuracy and its probes by layer."""
    figure, data = Figure((style.PAGE_INCHES, 2 * len(runs) + 0.5), layout="constrained"), {}
    stages = [stage for stage in _PANEL_WIDTHS if any(run.has(stage) for run in runs)]
    widths = [_PANEL_WIDTHS[stage] for stage in stages]
    grid = figure.subplots(len(runs), len(stages), squeeze=False, sharey=True, width_ratios=widths)
    order: dict[str, int] = {}  # a group has one colour in all the panels
    for run, panels in zip(runs, grid, strict=True):
        left, right = panels[0], panels[-1]
        parts = [pd.DataFrame(columns=["group", "measure"])]
        groups = list(breakdown.groups(run, by))
        for place, group in enumerate(groups):
            index = order.setdefault(group.name, len(order))
            look, name = style.look(index), f"{by}: {group.name}"
            for shift, measure, own in (
                (-0.12, "whole", group.right),
                (0.12, "letters", group.forced),
            ):
                if own is not None:
                    row = pd.DataFrame([own], columns=["accuracy", *Estimate._fields[1:]])
                    face = {"mfc": "white"} if measure == "whole" else {"label": name}
                    style.whiskers(left, [place + shift], row, **look, **face)
                    parts.append(row.assign(group=group.name, measure=measure))
            if group.probe_curve is not None:
                curve = curve_intervals(group.probe_curve, "accuracy")
                style.band(right, curve.layer, curve, name, index)
                parts.append(curve.assign(group=group.name, measure="probe"))
        data[run.model] = pd.concat(parts)
        for stage, axes in zip(stages, panels, strict=True):
            if not run.has(stage):
                axes.remove()
                continue
            if not axes.lines:
                style.note(axes, "too few words")
            if stage == "spelling":
                axes.set(title=run.label, xticks=[], xlim=(-0.6, len(groups) - 0.4))
                style.label(axes, "Hollow: whole answers. Filled: letters", "Accuracy", True)
            else:
                axes.set_title(f"{run.label}: probes, {run.later}")
                style.label(axes, "Layer", "Accuracy", percent=True)
                style.whole_numbers(axes.xaxis)
    style.legend(figure)
    return figure, style.stacked(data)

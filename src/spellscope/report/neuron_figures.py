"""Figures of knowledge neurons and of their ablation."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from matplotlib_venn import venn2, venn3
from matplotlib_venn.layout.venn2 import DefaultLayoutAlgorithm as TwoCircles
from matplotlib_venn.layout.venn3 import DefaultLayoutAlgorithm as ThreeCircles

from spellscope.analysis import overlap
from spellscope.analysis.damage import add_loss_intervals
from spellscope.analysis.intervals import Estimate, resampled_means
from spellscope.analysis.results import Results
from spellscope.analysis.tables import WHOLE_WORD
from spellscope.report import style
from spellscope.report.layer_figures import probe_backdrop
from spellscope.report.style import GREY, Drawing
from spellscope.report.word_figures import letter_ticks, select_drawn_letters

_ABLATION_CONTROLS = {"top to mean": "to\nmean", "as active": "as\nactive", "random": "random"}


def _knowledge(run: Results) -> pd.DataFrame:
    return run.table("neurons", filters=[("is_knowledge", "==", True)])


def neuron_layers(runs: Sequence[Results]) -> Drawing:
    (figure, grid), data = style.panels(runs, 1.9, share=False), {}
    for run, axes in grid:
        table = run.table("neuron_resamples").query("resample == 0").drop(columns="resample")
        data[run.model] = table
        for index, (n, own) in enumerate(table.groupby("position")):
            axes.plot(
                own.layer,
                own.neurons,
                **style.look(index),
                markersize=1.8,
                label=style.position_name(run, n),
            )
        if not table.neurons.any():
            style.note(axes, "no knowledge neurons")
        probe_backdrop(axes, run)
        axes.set_ylim(0, 1.05 * max(table.neurons.max(), 1))
        style.label(axes, "", "Knowledge neurons")
        style.layer_axis(axes, run, runs)
        style.whole_numbers(axes.yaxis)
    style.legend(figure)
    return figure, style.stacked(data)


def _venn(axes: Axes, counts: dict[str, int], group: list[int], colours: list) -> None:
    names = tuple(f"N = {n}" for n in group)
    if len(group) == 1:
        axes.set_axis_off()
        style.note(axes, f"{names[0]}: {counts['1']} neurons")
        return
    draw, circles = (venn2, TwoCircles) if len(group) == 2 else (venn3, ThreeCircles)
    layout = circles(fixed_subset_sizes=(1,) * len(counts))
    diagram = draw(counts, names, tuple(colours), 0.45, ax=axes, layout_algorithm=layout)
    for text in diagram.set_labels:
        text.set_fontsize("small")


def neuron_overlaps(runs: Sequence[Results]) -> Drawing:
    groups, rows = overlap.groups(runs[0].positions), []
    columns = min(len(runs) * len(groups), 4 if len(groups) != 3 else 3)
    lines = -(-len(runs) * len(groups) // columns)
    width = style.COLUMN_INCHES if columns <= 2 else style.PAGE_INCHES
    figure = Figure((width, 1.6 * lines), layout="constrained")
    for run in runs:
        knowledge = _knowledge(run)
        for group in groups:
            axes = figure.add_subplot(lines, columns, len(figure.axes) + 1)
            counts = overlap.regions(knowledge, group)
            _venn(axes, counts, group, [style.look(run.positions.index(n))["color"] for n in group])
            axes.set_title(run.label)
            for region, count in counts.items():
                inside = " ".join(
                    str(n) for n, bit in zip(group, region, strict=True) if bit == "1"
                )
                rows.append((run.model, " ".join(map(str, group)), inside, count))
    return figure, pd.DataFrame(rows, columns=["model", "positions", "only_in", "neurons"])


def alphabet_neurons(runs: Sequence[Results]) -> Drawing:
    data = {run.model: run.table("alphabet_neurons") for run in runs}
    narrow = max(table.letter.nunique() for table in data.values()) <= 30
    figure, grid = style.panels(runs, 1.9, most=2 if narrow and len(runs) > 1 else 1, share=False)
    for run, axes in grid:
        table = data[run.model]
        letters = select_drawn_letters(run, table.groupby("letter").examples.first())
        counts = table.pivot(index="layer", columns="letter", values="neurons")[letters]
        few = table.groupby("letter").few.first()[letters].to_numpy()
        edges = np.arange(len(letters) + 1), np.arange(run.depth + 1) + 0.5
        most = max(counts.to_numpy()[:, few if few.all() else ~few].max(), 1)
        for hidden, colours in ((~few, "Greys"), (few, "mako_r")):
            shown = np.ma.array(
                counts.where(counts > 0), mask=np.broadcast_to(hidden, counts.shape)
            )
            norm = PowerNorm(0.6, 0, most * (3 if colours == "Greys" else 1))
            image = axes.pcolormesh(*edges, shown.clip(0, most), cmap=colours, norm=norm)
        scale = figure.colorbar(image, ax=axes, label="Neurons", pad=0.02, aspect=14)
        style.whole_numbers(scale.ax.yaxis)
        letter_ticks(axes, letters)
        for place in np.flatnonzero(few):
            axes.text(
                place + 0.5,
                1,
                "*",
                transform=axes.get_xaxis_transform(),
                ha="center",
                va="center",
                color=GREY,
            )
        if not table.neurons.any():
            style.note(axes, "no knowledge neurons")
        style.label(axes, "", "Layer")
        style.whole_numbers(axes.yaxis)
    return figure, style.stacked(data)


def ablation(runs: Sequence[Results]) -> Drawing:
    (figure, grid), data = style.panels(runs, 1.9, most=2), {}
    keys = ["neurons", "ablated_position", "position"]
    for run, axes in grid:
        scores = resampled_means(run.table("ablation_words"), keys, "correct", run.seed)
        rows = [
            (*key, *Estimate.of(100 * (scores[key] - scores["none"][key[1:]]).to_numpy()))
            for key in scores
            if key[0] != "none"
        ]
        data[run.model] = table = pd.DataFrame(rows, columns=[*keys, "change", "low", "high"])
        slots, width = [WHOLE_WORD, *run.positions], 0.84 / len(run.positions)
        for (neurons, n), own in table.groupby(keys[:2]):
            index = run.positions.index(n)
            x = own.position.map(slots.index) + width * (index - (len(run.positions) - 1) / 2)
            if neurons == "top":
                axes.bar(
                    x, own.change, width, color=style.look(index)["color"], lw=0, label=f"N = {n}"
                )
                style.whiskers(axes, x, own, "change", ls="", color=GREY)
            else:
                axes.plot(x, own.change, "_", color="black", mew=1.1, label="random", zorder=4)
        axes.axhline(0, color=GREY, lw=0.5)
        axes.set_xticks(range(len(slots)), ["Entire", *map(str, slots[1:])])
        style.label(axes, "Character scored", "Change in accuracy (points)")
    style.legend(figure)
    return figure, style.stacked(data)


def ablation_curve(runs: Sequence[Results]) -> Drawing:
    figure, data = Figure((style.PAGE_INCHES, 2 * len(runs) + 0.6), layout="constrained"), {}
    columns = {"accuracy": "Letter accuracy", "text_loss": "Loss on ordinary text"}
    for run, row in zip(runs, figure.subplots(len(runs), 2, squeeze=False), strict=True):
        data[run.model] = table = add_loss_intervals(run)
        sizes = sorted(set(table["size"]) - {0})
        slots = [
            *map(str, sizes),
            *(name for name in _ABLATION_CONTROLS if name in set(table.neurons)),
        ]
        slot = table.neurons.where(table.neurons != "top", table["size"].astype(str))
        table = table.assign(x=slot.map({name: index for index, name in enumerate(slots)}))
        for axes, (column, title) in zip(row, columns.items(), strict=True):
            untouched = table[table.neurons == "none"][column].mean()
            axes.axhline(untouched, ls=":", lw=0.8, color=GREY, label="untouched")
            for index, (n, own) in enumerate(
                table.dropna().sort_values("x").groupby("ablated_position")
            ):
                x, top = own.x + 0.08 * (index - (len(run.positions) - 1) / 2), own.neurons == "top"
                axes.plot(
                    x[top], own[column][top], **style.look(index), label=style.position_name(run, n)
                )
                axes.plot(
                    x[~top], own[column][~top], **style.look(index), ls="", mfc="white", mew=0.7
                )
                color = style.look(index)["color"]
                if column == "accuracy":
                    style.whiskers(axes, x, own, ls="", color=color)
                elif "loss_low" in own:
                    bounds = own.assign(low=own.loss_low, high=own.loss_high)
                    style.whiskers(axes, x, bounds, column, ls="", color=color)
            axes.set_xticks(
                range(len(slots)), [_ABLATION_CONTROLS.get(name, name) for name in slots]
            )
            axes.set(
                title=run.label,
                ylabel=title,
                xlabel=f"Top neurons zeroed, and controls of {sizes[-1]}",
            )
        row[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    style.legend(figure)
    return figure, style.stacked(data)

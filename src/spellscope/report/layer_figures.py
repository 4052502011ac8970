"""Figures of probes, and of what else is measured layer by layer."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from spellscope.analysis.breakthrough import later_letters
from spellscope.analysis.intervals import Estimate, accuracy, curve_intervals
from spellscope.analysis.results import Results
from spellscope.analysis.tables import WHOLE_WORD, causal_outcomes
from spellscope.report import style
from spellscope.report.style import GREY, RED, Drawing

_CONTROLS = {
    "last_layer": "last layer",
    "embedding_and_prefix": "embedding + prefix",
    "prefix": "prefix alone",
    "query_embedding": "query embedding",
    "majority": "majority letter",
    "shuffled": "shuffled labels",
}
_OUTCOMES = {"blocked": "blocked: own", "own": "swapped: own", "donor": "swapped: donor"}


def mark_breakthrough(axes: Axes, run: Results) -> None:
    if run.jump and run.jump.clear:
        layer, low, high = Estimate.of(run.jump.layers)
        axes.axvline(layer, color=RED, lw=0.9, ls=(0, (4, 1.5)), label="breakthrough", zorder=1)
        axes.axvspan(low, high, color=RED, alpha=0.1, lw=0)
        place: dict = {"transform": axes.get_xaxis_transform(), "ha": "right", "va": "top"}
        axes.text(layer, 1, f"layer {layer:.0f} ", color=RED, size="x-small", **place)


def probe_backdrop(axes: Axes, run: Results, own_axis: bool = True) -> None:
    """The probes' mean curve and the breakthrough, behind another measurement."""
    if run.probe_curve is None:
        return
    mark_breakthrough(axes, run)
    if own_axis:
        axes = axes.twinx()
        axes.spines.right.set_visible(True)
        axes.grid(False)
        axes.set_ylim(0, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.tick_params(colors=GREY)
    axes.plot(run.probe_curve.iloc[0], color=GREY, alpha=0.7, label=f"probe, {run.later}")


def _probes(run: Results) -> pd.DataFrame:
    return accuracy(run.table("probe_words"), ["layer", "position"])


def _controls(run: Results) -> pd.DataFrame:
    return accuracy(run.table("probe_control_words"), ["control", "position"])


def embedding_probes(runs: Sequence[Results]) -> Drawing:
    (figure, axes), data = style.single(2.3 + 0.13 * (len(runs) // 2)), {}
    for index, run in enumerate(runs):
        words = run.get_embedding_words()
        probe = accuracy(words, ["position"])
        parts, look = [probe.assign(measure="embedding probe")], style.look(index)
        style.whiskers(axes, probe.position, probe, **look, label=run.label)
        if run.has("spelling"):
            free = accuracy(run.spelled(), ["position"])
            parts.append(free := free[free.position != WHOLE_WORD].assign(measure="few-shot"))
            axes.plot(free.position, free.accuracy, **look, alpha=0.3, mew=0)
            style.key(axes, "few-shot accuracy", alpha=0.4, marker="o", mew=0)
        if "majority_correct" in words:
            floor = accuracy(words, ["position"], "majority_correct")
            parts.append(floor.assign(measure="majority letter"))
            axes.plot(floor.position, floor.accuracy, ":", color=look["color"], lw=0.8)
            style.key(axes, "majority letter", ls=":")
        data[run.model] = pd.concat(parts)
    axes.set_xticks(runs[0].positions)
    style.label(axes, "Character position N", "Accuracy", percent=True)
    style.legend(figure)
    return figure, style.stacked(data)


def layer_probes(runs: Sequence[Results]) -> Drawing:
    (figure, grid), data = style.panels(runs, 2), {}
    for run, axes in grid:
        data[run.model] = table = _probes(run).eval(f"depth = layer / {run.depth}")
        for index, (n, own) in enumerate(table.groupby("position")):
            style.band(axes, own.layer, own, style.position_name(run, n), index)
            axes.plot(0, own.accuracy.iloc[0], **style.look(index), ls="")
            if len(steps := own[own.layer.isin(run.probe_steps.get(n, ()))]):
                look = style.look(index)
                axes.plot(steps.layer, steps.accuracy, **look, ls="", mec="black", mew=0.6, ms=4)
                style.key(axes, "clear step", ls="", marker="o", mec="black", mew=0.6, ms=4)
        if run.has("controls"):
            controls = _controls(run).query("control in ('prefix', 'query_embedding')")
            data[run.model] = pd.concat([table, controls]).astype({"layer": "Int64"})
            for index, value in enumerate(controls.query("control == 'query_embedding'").accuracy):
                axes.plot(0, value, **style.look(index), mfc="white", mew=0.7)
            for index, value in enumerate(controls.query("control == 'prefix'").accuracy):
                axes.axhline(value, ls=":", lw=0.7, color=style.look(index)["color"], zorder=0)
            style.key(axes, "prefix floor" if run.form.spells else "question alone", ls=":")
            style.key(axes, "query embedding", ls="", marker="o", mfc="white", mew=0.7)
        mark_breakthrough(axes, run)
        if run.jump and not run.jump.clear:
            axes.set_title(
                f"{run.label} (no clear breakthrough)",
                wrap=False,
                size="medium" if len(runs) in (1, 2, 4) else "x-small",
            )
        style.label(axes, "", "Probe accuracy", percent=True)
        style.layer_axis(axes, run, runs)
    style.legend(figure)
    return figure, style.stacked(data)


def probe_controls(runs: Sequence[Results]) -> Drawing:
    (figure, grid), data = style.panels(runs, 2), {}
    for run, axes in grid:
        last = _probes(run).query(f"layer == {run.depth}").drop(columns="layer")
        data[run.model] = table = pd.concat([last.assign(control="last_layer"), _controls(run)])
        for index, (control, name) in enumerate(_CONTROLS.items()):
            own = table[table.control == control]
            if not run.form.spells:
                name = name.replace("prefix", "question").replace("letter", "answer")
            style.whiskers(
                axes, own.position + 0.04 * (index - 2.5), own, **style.look(index), label=name
            )
        axes.set_xticks(run.positions if run.form.spells else [])
        style.label(axes, "Character position N" * run.form.spells, "Accuracy", percent=True)
    style.legend(figure)
    return figure, style.stacked(data)


def attention(runs: Sequence[Results]) -> Drawing:
    (figure, grid), data = style.panels(runs), {}
    for run, axes in grid:
        if not run.applies("attention"):
            style.note(axes, "does not apply: no attention")
            data[run.model] = run.table("attention")
            continue
        table = curve_intervals(run.attention_curve, "weight")
        data[run.model] = table.assign(raw_weight=run.table("attention").raw_weight)
        peak = table.layer == run.summary["attention_peak_layer"]
        for rows, colour, name in (
            (~peak, style.look(0)["color"], "attention"),
            (peak, RED, "peak"),
        ):
            if rows.any():
                axes.bar(table.layer[rows], table.weight[rows], color=colour, lw=0, label=name)
        style.whiskers(axes, table.layer, table, "weight", ls="", color="black")
        for layer, high in table[peak][["layer", "high"]].to_numpy():
            axes.text(
                layer, high, f"{layer:.0f}", color=RED, size="x-small", ha="center", va="bottom"
            )
        axes.margins(y=0.2)
        probe_backdrop(axes, run)
        style.label(axes, "", "Weight on the word")
        style.layer_axis(axes, run, runs)
    style.legend(figure)
    return figure, style.stacked(data)


def lens(runs: Sequence[Results]) -> Drawing:
    (figure, grid), data = style.panels(runs, 2), {}
    for run, axes in grid:
        data[run.model] = table = run.table("lens")
        for n, own in table.groupby("position"):
            style.band(axes, own.layer, own, style.position_name(run, n), run.positions.index(n))
        probe_backdrop(axes, run, own_axis=False)
        style.label(axes, "", "Top-1 accuracy", percent=True)
        style.layer_axis(axes, run, runs)
    style.legend(figure)
    return figure, style.stacked(data)


def causal(runs: Sequence[Results]) -> Drawing:
    (figure, grid), data = style.panels(runs, 2), {}
    for run, axes in grid:
        words, parts = causal_outcomes(run.table("causal_words")), []
        for index, (outcome, name) in enumerate(_OUTCOMES.items()):
            if (
                curve := later_letters(
                    words[words.outcome == outcome], run.seed, run.first_position
                )
            ) is not None:
                parts.append(table := curve_intervals(curve, "accuracy").assign(outcome=outcome))
                style.band(axes, table.layer, table, name, index)
        if not parts:
            style.note(axes, "needs a position N ≥ 2")
        elif not run.applies("blocking"):
            style.note(axes, "blocking does not apply")
        data[run.model] = pd.concat(parts) if parts else pd.DataFrame({"layer": np.array([], int)})
        mark_breakthrough(axes, run)
        style.label(
            axes,
            "",
            "Letters written" if run.form.spells else "Answers given",
            percent=True,
        )
        style.layer_axis(axes, run, runs, "from this {} on")
    style.legend(figure)
    return figure, style.stacked(data)

"""One look for every figure, at the widths of an ACL paper."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import matplotlib_fontja  # noqa: F401 (registers IPAexGothic, for Japanese)
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from spellscope.analysis.results import Results
from spellscope.config import ReportSettings

COLUMN_INCHES, PAGE_INCHES = 3.03, 6.3
_PALETTE = sns.color_palette("colorblind")
RED, GREY = _PALETTE[3], "0.45"  # red is kept for the breakthrough and the attention peak
_COLOURS = [_PALETTE[index] for index in (0, 1, 2, 4, 9, 5, 8, 6, 7)]
_MARKERS = "osD^vP*X<>"

Drawing = tuple[Figure, pd.DataFrame]


@contextmanager
def styled(settings: ReportSettings) -> Iterator[None]:
    size = settings.font_size
    own: Any = {
        "font.family": [*settings.fonts, "DejaVu Sans", "IPAexGothic"],
        **dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize"], size),
        **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], size - 1),
        **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
        **dict.fromkeys(["axes.linewidth", "xtick.major.width", "ytick.major.width"], 0.6),
        **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 2.5),
        "lines.linewidth": 1.1,
        "lines.markersize": 3.2,
        "legend.columnspacing": 1.0,
        "legend.handlelength": 1.6,
        "legend.handletextpad": 0.4,
        "pdf.fonttype": 42,
        "savefig.dpi": settings.dpi,
        "text.parse_math": False,
    }
    with mpl.rc_context(sns.axes_style(settings.style) | own):
        yield


def look(index: int) -> dict[str, Any]:
    """The colour and marker of the index-th series."""
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def single(height: float = 2.3) -> tuple[Figure, Axes]:
    figure = Figure((COLUMN_INCHES, height), layout="constrained")
    return figure, figure.subplots()


def panels(
    runs: Sequence[Results], height: float = 1.8, most: int = 3, share: bool = True
) -> tuple[Figure, list[tuple[Results, Axes]]]:
    """A titled panel for each model, side by side."""
    columns = min(len(runs), 2 if len(runs) == 4 else most, most)
    rows = math.ceil(len(runs) / columns)
    width = COLUMN_INCHES if len(runs) == 1 and most > 1 else PAGE_INCHES
    figure = Figure((width, height * rows + 0.6), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, sharey=share).flat)
    for spare in grid[len(runs) :]:
        spare.remove()
    for run, axes in zip(runs, grid, strict=False):
        axes.set_title(run.label)
    return figure, list(zip(runs, grid, strict=False))


def label(axes: Axes, x: str, y: str, percent: bool = False) -> None:
    place = axes.get_subplotspec()
    axes.set(xlabel=x, ylabel=y if place is None or place.is_first_col() else "")
    if percent:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def whole_numbers(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _is_empty(handle: Any) -> bool:
    return isinstance(handle, Line2D) and not np.size(handle.get_xdata())


def legend(figure: Figure) -> None:
    """One legend under all the panels."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    # What `key` added goes last.
    entries = dict(sorted(entries.items(), key=lambda entry: _is_empty(entry[1])))
    place: Any = "outside lower center"
    for rows in range(1, len(entries) + 1):
        drawn = figure.legend(entries.values(), entries, loc=place, ncols=-(-len(entries) // rows))
        if drawn.get_window_extent().width < 0.98 * figure.bbox.width or rows == len(entries):
            return
        drawn.remove()


def note(axes: Axes, text: str) -> None:
    axes.text(
        0.5, 0.93, text, transform=axes.transAxes, ha="center", va="top", color=GREY, size="small"
    )


def band(axes: Axes, x: Any, table: pd.DataFrame, name: str, index: int) -> None:
    """A line for `accuracy`, shaded from `low` to `high`."""
    axes.fill_between(x, table.low, table.high, color=look(index)["color"], alpha=0.18, lw=0)
    axes.plot(x, table.accuracy, label=name, **look(index), markersize=1.8)


def whiskers(
    axes: Axes, x: Any, table: pd.DataFrame, column: str = "accuracy", **style: Any
) -> None:
    reach = [(table[column] - table.low).clip(lower=0), (table.high - table[column]).clip(lower=0)]
    axes.errorbar(x, table[column], reach, elinewidth=0.6, **style)


def stacked(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """A figure's data, with the model as first column."""
    return pd.concat(tables, names=["model"]).reset_index(level=0)


def position_name(run: Results, position: int) -> str:
    return f"N = {position}" if run.form.spells else "the answer"


def key(axes: Axes, name: str, **look: Any) -> None:
    """A grey entry in the legend, for a style of line that comes in many colours."""
    axes.plot([], [], color=GREY, lw=0.8, label=name, **look)


def layer_axis(axes: Axes, run: Results, runs: Sequence[Results], what: str = "{}") -> None:
    """Data is by layer. Several models differ in their layers, so their axes read as depth."""
    if len(runs) == 1:
        whole_numbers(axes.xaxis)
    else:
        axes.set_xticks([run.depth * n / 4 for n in range(5)], ["0", "0.25", "0.5", "0.75", "1"])
    text = what.format("layer" if len(runs) == 1 else "depth")
    axes.set_xlabel(text[0].upper() + text[1:] + f" ({run.depth} layers)" * (len(runs) > 1))

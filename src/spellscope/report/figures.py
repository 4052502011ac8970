"""Every figure by its name, for the report and for restyling."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from spellscope.analysis import breakdown
from spellscope.analysis.results import Results, read_study
from spellscope.config import ReportSettings
from spellscope.errors import SpellscopeError
from spellscope.report import (
    catalog,
    expert_figures,
    group_figures,
    head_figures,
    layer_figures,
    neuron_figures,
    series_figures,
    style,
    word_figures,
)

_DRAW: dict[str, Callable[[Sequence[Results]], style.Drawing]] = {
    "spelling": word_figures.spelling,
    "spelling_by_length": word_figures.spelling_by_length,
    "token_lengths": word_figures.token_lengths,
    "letter_frequencies": word_figures.letter_frequencies,
    "answers": word_figures.answers,
    "mistakes": group_figures.mistake_kinds,
    "training": series_figures.training,
    "embedding_probes": layer_figures.embedding_probes,
    "layer_probes": layer_figures.layer_probes,
    "probe_controls": layer_figures.probe_controls,
    "attention": layer_figures.attention,
    "lens": layer_figures.lens,
    "causal": layer_figures.causal,
    "neuron_layers": neuron_figures.neuron_layers,
    "neuron_overlaps": neuron_figures.neuron_overlaps,
    "alphabet_neurons": neuron_figures.alphabet_neurons,
    "ablation": neuron_figures.ablation,
    "ablation_curve": neuron_figures.ablation_curve,
    "heads": head_figures.heads,
    "head_knockouts": head_figures.knockouts,
    "expert_routing": expert_figures.expert_routing,
}
_STEPS_SHOWN = 4


def groupings(settings: ReportSettings) -> dict[str, str]:
    """By the name of their figure."""
    column = {"by_column": settings.group_by} if settings.group_by else {}
    return {"by_tokens": breakdown.TOKENS, "by_place": breakdown.PLACE, **column}


def outline(run: Results, settings: ReportSettings) -> catalog.Outline:
    found = ["experts"] * bool(run.has("neurons") and run.shape and run.shape.is_mixture)
    found += ["ablation_curve"] * run.has("ablation_curve")
    if run.has("spelling") or run.has("probes"):
        own = groupings(settings).items()
        found += [name for name, by in own if breakdown.membership(run, by) is not None]
    in_series, stages = bool(run.settings["model"]["checkpoints"]), run.summary["stages"]
    return catalog.Outline(
        run.task, stages, in_series, run.has("controls"), run.form.task.form, found
    )


def representatives(runs: Sequence[Results]) -> list[Results]:
    """Of a long series only a few steps, from its first to its last."""
    series = defaultdict(list)
    for run in runs:
        series[run.summary["series"], run.task].append(run)
    kept = set()
    for own in series.values():
        own.sort(key=lambda run: run.step or 0)
        kept |= {own[round(n)] for n in np.linspace(0, len(own) - 1, _STEPS_SHOWN)}
    return [run for run in runs if run in kept]


def draw(
    name: str, runs: Sequence[Results], settings: ReportSettings, every: bool = False
) -> style.Drawing:
    """The data has all the runs. So has the figure, if there is room or `every` is asked for."""
    by = groupings(settings).get(name)

    def drawn(some: Sequence[Results]) -> style.Drawing:
        return group_figures.by_group(by, some) if by else _DRAW[name](some)

    figure, data = drawn(runs)
    few = runs if every or name == "training" else representatives(runs)
    return (figure if len(few) == len(runs) else drawn(few)[0]), data


def figure(
    results: Path | str, name: str, task: str | None = None, models: Collection[str] | None = None
) -> Figure:
    """A figure of stored results, to restyle. By default it is the first task's that has one.

    >>> own = figure("results", "layer_probes")
    >>> own.axes[0].set_title("Ours"); own.savefig("probes.pdf")
    """
    runs, settings = read_study(results)
    kinds = {kind.name: kind for kind in catalog.KINDS}
    if name not in kinds:
        raise SpellscopeError(f"There is no figure {name!r}. There are: {', '.join(kinds)}.")
    runs = [
        run for run in runs if task in (None, run.task) and run.model in (models or [run.model])
    ]
    runs = [run for run in runs if outline(run, settings).offers(kinds[name].needs)]
    if not runs:
        raise SpellscopeError(f"{results} has no such results that {name!r} could show.")
    with style.styled(settings):
        own = [run for run in runs if run.task == runs[0].task]
        return draw(name, own, settings, every=models is not None)[0]

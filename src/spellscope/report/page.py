"""Writes every figure and table, and the one page that holds them."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from spellscope.analysis.findings import CLAIMS, slash
from spellscope.analysis.intervals import MIN_WORDS
from spellscope.analysis.results import Results
from spellscope.config import ReportSettings
from spellscope.report import across, catalog, figures, prose, style, tables
from spellscope.report.html import render
from spellscope.store import write_csv, write_json, write_text

_SLASH_FIGURE = 12


def _paper_number(kind: catalog.Kind, run: Results) -> str:
    if kind.paper is None:
        return "Beyond the paper"
    if run.has_papers_wording("/") and kind.name == "layer_probes":
        return f"Figure {_SLASH_FIGURE} of the paper"
    own = run.has_papers_wording(" ") or kind.needs == "dataset"
    return f"{'' if own else 'After '}Figure {kind.paper} of the paper"


def _write_figure(
    kind: catalog.Kind, runs: Sequence[Results], folder: Path, settings: ReportSettings
) -> dict[str, Any]:
    stem = folder / "figures" / f"{kind.name}-{runs[0].task}"
    figure, data = figures.draw(kind.name, runs, settings)
    write_csv(Path(f"{stem}.csv"), data)
    for ending in ("png", "pdf"):
        figure.savefig(f"{stem}.{ending}")
        figure.set_layout_engine("none")  # the second format reuses the first's layout
    return {
        "name": stem.name,
        "kind": kind,
        "task": runs[0].task_label,
        "number": _paper_number(kind, runs[0]),
        "wide": figure.get_figwidth() > style.COLUMN_INCHES,
        "png": base64.b64encode(Path(f"{stem}.png").read_bytes()).decode(),
    }


def _write_tables(
    every: Sequence[Results], folder: Path, settings: ReportSettings
) -> dict[str, pd.DataFrame]:
    """CSV has the names of models and tasks. LaTeX, like what is returned, has their labels."""
    runs = [run for run in every if run.repeat == 1]
    made = {name: make(runs) for name, make in tables.MAKE.items()}
    made["breakdown"] = tables.groups(runs, figures.groupings(settings).values())
    made["comparisons"] = across.comparisons(runs, settings.baseline)
    made["repeats"] = across.repeats(every)
    both = {f"{run.model}/{run.task}": f"{run.label}, {run.task_label}" for run in runs}
    labels = {"Model": both | {run.model: run.label for run in runs}, "Baseline": both}
    labels["Task"] = {run.task: run.task_label for run in runs}
    for name, table in made.items():
        write_csv(folder / "tables" / f"{name}.csv", table)
        made[name] = table.replace(labels)
        write_text(folder / "tables" / f"{name}.tex", tables.latex(made[name]))
    return made


def _page(
    runs: Sequence[Results], drawn: list[dict[str, Any]], made: dict[str, pd.DataFrame], title: str
) -> str:
    slashed = next((run.task for run in tables.with_separator(runs, "/").values()), None)
    links = {
        (
            claim.text,
            run.task_label,
        ): f"{claim.figure}-{slashed if claim.test is slash else run.task}"
        for claim in CLAIMS
        for run in runs
    }
    names = {figure["name"] for figure in drawn}
    return render(
        "page.html.j2",
        title=title,
        runs=runs,
        shown=figures.representatives(runs),
        main=tables.main_runs(runs),
        min_words=MIN_WORDS,
        describe=prose.describe,
        cautions=prose.cautions(runs),
        count_words=lambda run: prose.count_words(run.table("dataset")),
        claims=CLAIMS,
        links={claim: name for claim, name in links.items() if name in names},
        tables=made,
        samples=prose.samples(runs),
        figures=drawn,
        pretty=lambda value: json.dumps(value, indent=1, ensure_ascii=False),
    )


def write_report(every: Sequence[Results], folder: Path, settings: ReportSettings) -> None:
    """`report.html`, `figures/` and `tables/` under `folder`. If drawing fails, nothing changes."""
    outlines = {run: figures.outline(run, settings) for run in every if run.repeat == 1}
    runs, drawn = list(outlines), []
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".drawing-", dir=folder) as name, style.styled(settings):
        draft = Path(name)
        for kind, task in catalog.figures(list(outlines.values())):
            own = [run for run in runs if run.task == task and outlines[run].offers(kind.needs)]
            drawn.append(_write_figure(kind, own, draft, settings))
        made = _write_tables(every, draft, settings)
        write_text(draft / "report.html", _page(runs, drawn, made, settings.title))
        index = {"runs": [f"{run.model}/{run.task}" for run in every]}
        write_json(draft / "study.json", index | {"report": settings.model_dump()})
        for file in catalog.files(list(outlines.values())):
            (folder / file).parent.mkdir(exist_ok=True)
            (draft / file).replace(folder / file)

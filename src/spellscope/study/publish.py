"""Keyed files under their plain names in `results/`."""

import filecmp
import os
import tempfile
import time
from collections.abc import Container, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import IO

from spellscope.report import catalog
from spellscope.steps import STEPS
from spellscope.store import fingerprint, read_json, write_text
from spellscope.study import ownership, released
from spellscope.study.study import RESULTS, WORK, Run, Study

_CLOCK_RESOLUTION_SECONDS = 2  # of the coarsest file systems


def run_files(run: Run, stage: str | None = None) -> dict[Path, Path]:
    """The keyed original of each plain file of a run, or of one stage and the dataset."""
    rules = run.tables(stage) | ({} if stage else {"summary.json": "summarize"})
    return {run.results / name: run.folder(rule) / name for name, rule in rules.items()}


def report_names(study: Study) -> list[str]:
    controls = study.config.probes.controls
    return catalog.files(
        [
            catalog.Outline(
                run.task.name, run.stages, bool(run.model.checkpoints), controls, run.task.form
            )
            for run in study.runs.values()
            if run.repeat == 1
        ]
    )


def report_files(study: Study, foreseen: bool = False) -> dict[Path, Path]:
    """Some figures depend on the results, such as that of experts, and cannot be `foreseen`."""
    drawn = study.first.folder("draw_report")
    found = (
        [] if foreseen else [f"figures/{p.name}" for p in (study.root / drawn).glob("figures/*")]
    )
    return {RESULTS / name: drawn / name for name in [*found, *report_names(study)]}


def _same(first: Path, second: Path) -> bool:
    # By content: a shallow comparison takes equal sizes and times for equal files.
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


@cache
def _create_temporary_reminder() -> IO[bytes]:
    return tempfile.NamedTemporaryFile(prefix="spellscope-republish-")  # deleted at exit


def reminder(study: Study, files: Mapping[Path, Path], read_only: bool, due: bool = False) -> Path:
    """An input that is made newer than the plain files whenever they differ from their originals.

    Times alone would miss a return to earlier settings, whose originals are the older files.
    """
    path, root = WORK / ".publish" / fingerprint(str(list(files.values())[-1])), study.root
    current = all(_same(root / plain, root / keyed) for plain, keyed in files.items())
    # Snakemake fails a job that has an input from the future, so such a file is published again.
    latest = time.time() + _CLOCK_RESOLUTION_SECONDS
    current = current and all((root / plain).stat().st_mtime <= latest for plain in files)
    if current and not due and (root / path).exists():
        return path
    if read_only:
        return Path(_create_temporary_reminder().name)
    write_text(root / path, "")
    # A coarse or skewed clock can make a plain file as new as the reminder.
    written = (root / path).stat().st_mtime
    for plain in (root / plain for plain in files):
        if plain.exists() and plain.stat().st_mtime >= written:
            os.utime(plain, (written - _CLOCK_RESOLUTION_SECONDS,) * 2)
    return path


def _originals(root: Path) -> Iterator[tuple[Path, Path]]:
    """Every file that was ever published here and is still kept elsewhere, with its plain name."""
    names = ["summary.json", *(n for s in STEPS.values() if s.stage for n in s.files.split())]
    for directory in ownership.find_keyed_directories(root):
        if directory.name.startswith("draw_report"):
            yield from ((RESULTS / p.relative_to(directory), p) for p in directory.glob("*/*"))
            yield RESULTS / "report.html", directory / "report.html"
        else:
            plain = RESULTS.joinpath(*directory.parts[-3:-1])
            yield from ((plain / p.name, p) for p in directory.glob("*") if p.name in names)
    if (index := root / released.COPY / "study.json").exists():
        runs = read_json(index)["runs"]
        tasks = {Path(run).name for run in runs}
        own = [f"{run}/{name}" for run in runs for name in names]
        own += [f for task in tasks for k in catalog.KINDS for f in catalog.figure_files(k, task)]
        yield from ((RESULTS / name, index.parent / name) for name in own)


def find_published_originals(root: Path, ignored: Container[Path] = ()) -> dict[Path, Path]:
    """Return the original of each file in `results/` that is an exact copy, and not `ignored`."""
    pairs = ((root / plain, keyed) for plain, keyed in _originals(root) if plain not in ignored)
    return {plain: keyed for plain, keyed in pairs if _same(plain, keyed)}


def outdated(study: Study) -> list[Path]:
    """Published files of models, tasks and stages that the study no longer has.

    Only exact copies count. So a user's own or edited file stays, and nothing is lost.
    """
    current = {*report_files(study), *(p for r in study.runs.values() for p in run_files(r))}
    return sorted(find_published_originals(study.root, ignored=current))

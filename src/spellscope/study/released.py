"""Taking over a folder in which spellscope 0.1.0 has run. Nothing of it is deleted."""

import shutil
import sys
from pathlib import Path

from spellscope.config import ModelEntry
from spellscope.models import hub
from spellscope.store import fingerprint, read_json, write_text
from spellscope.study.study import RESULTS, WORK

COPY = Path("results-0.1.0")
_TAKEN_OVER = WORK / ".taken-over"
_NOTICE = f"""\
This folder holds a study by spellscope 0.1.0. Its pinned commits carry over, but what you ask for
will be measured again. Its results are first copied to {COPY}/, and its files in {WORK}/ stay
until you run `spellscope clean --delete`. To redraw without measuring: `spellscope report`.
"""


def old_work(root: Path) -> list[Path]:
    """Return what 0.1.0 left under `work/`, for the runs that it provably made here."""
    work = root / WORK
    marked = {path.parents[1] for path in work.glob("*/.model/settings")}
    stamps = [
        path for model in marked for path in model.glob("[!.]*/settings/*.????????????????.json")
    ]
    tasks = {stamp.parents[1] for stamp in stamps}
    for directory in (RESULTS, COPY):
        summaries = (root / directory).glob("*/*/summary.json")
        tasks |= {work.joinpath(*path.parts[-3:-1]) for path in summaries if _is_old(path)}
    models = marked | {task.parent for task in tasks}
    paths = [
        task / name for task in tasks for name in ("settings", "cells", "chunks", "check.json")
    ]
    paths += [
        path
        for model in models
        for name in (".model", "layers.*.json")
        for path in model.glob(name)
    ]
    paths += [work / ".report"] * bool(models)
    return sorted(path for path in paths if path.exists())


def _is_old(summary: Path) -> bool:
    return b'"spellscope": "0.1.0"' in summary.read_bytes()


def take_over(root: Path, dry_run: bool) -> None:
    """Say what will happen, and keep the results that a run would replace."""
    old = old_work(root) or any(map(_is_old, (root / RESULTS).glob("*/*/summary.json")))
    if not old or (root / _TAKEN_OVER).exists():
        return
    print(_NOTICE, file=sys.stderr)
    if dry_run:
        return
    if (root / RESULTS).exists():
        shutil.copytree(root / RESULTS, root / COPY, symlinks=True, dirs_exist_ok=True)
    write_text(root / _TAKEN_OVER, "")


def pinned_commit(root: Path, model: ModelEntry, part: str) -> str | None:
    """The commit of the `weights` or the `tokenizer`, if the model was pinned under these names."""
    if part not in ("weights", "tokenizer"):
        return None
    pin = root / WORK / model.name / ".model/pin.json"
    if pin.exists():
        # The pin holds no branch name. The settings that were in place when it was written do.
        asked = fingerprint([fingerprint(place) for place in hub.locate_model(model)])
        for settings in pin.parent.glob("settings/pin_model.*.json"):
            earlier = settings.stat().st_mtime <= pin.stat().st_mtime
            if earlier and read_json(settings)["files"] == asked:
                return read_json(pin)[part][1]
    names = ["source", "revision"]
    if part == "tokenizer":
        names = ["tokenizer", "tokenizer_revision"] if model.tokenizer else [*names, "tokenizer"]
    for summary in map(read_json, (root / RESULTS / model.name).glob("*/summary.json")):
        commit = summary["model_commit" if part == "weights" else "tokenizer_commit"]
        same = all(summary["settings"]["model"][name] == getattr(model, name) for name in names)
        if same and not commit.startswith("local:"):
            return commit
    return None

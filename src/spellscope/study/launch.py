"""What the Snakefile calls: read the study, and clear the way for a run."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from spellscope.config import Config, parse_config
from spellscope.configfile import read_config
from spellscope.errors import SpellscopeError
from spellscope.store import fingerprint, write_text
from spellscope.study import lock, released, repair
from spellscope.study.study import FROZEN_STUDIES, Study
from spellscope.study.survey import survey

# The frozen files of this run, one for each time that it loads the workflow as a module.
_STUDIES = "SPELLSCOPE_STUDIES"
SUBMITTED = "SPELLSCOPE_SUBMITTED"  # set in a job that a cluster runs
SHARED_GPU = "SPELLSCOPE_SHARED_GPU"  # the cores and GPU bytes that jobs on one machine divide
_JOB_VARIABLES = (_STUDIES, "GOMP_SPINCOUNT", "PYTHONSAFEPATH", "HF_HOME", "HF_HUB_CACHE")


class Access(NamedTuple):
    """Whether this process may change the study's directory."""

    denial: str | None = None  # why it may not
    silent_drivers: Sequence[lock.Driver] = ()

    @property
    def read_only(self) -> bool:
        return self.denial is not None


def acquire_access(as_module: bool, dry_run: bool) -> Access:
    """Take the lock before anything is written. Without it, commands such as --rulegraph work."""
    if dry_run:
        return Access("This is a dry run.")
    if as_module:  # locking is the main workflow's job
        return Access()
    try:
        return Access(silent_drivers=lock.take_folder(os.getenv("SLURM_JOB_ID")))
    except SpellscopeError as error:
        return Access(str(error))
    except OSError as error:
        return Access(f"Cannot write to {Path.cwd()}: {error.strerror}.")


def list_job_variables() -> list[str]:
    """Return the environment variables that an executor must pass on to jobs."""
    return [name for name in _JOB_VARIABLES if name in os.environ]


def frozen_study(near: Path) -> Study:
    """The study that this run began with, whose `logs/` holds `near`.

    A job whose executor passes on no environment takes the study that started last.
    """
    root = next(path.parent for path in (near, *near.parents) if _is_log_directory(path))
    named = map(Path, reversed(os.getenv(_STUDIES, "").split(os.pathsep)))
    file = next((path for path in named if path.parent == root / FROZEN_STUDIES), None)
    file = file or max((root / FROZEN_STUDIES).glob("*.json"), key=os.path.getmtime)
    return Study.model_validate_json(file.read_bytes())


def _is_log_directory(path: Path) -> bool:
    return path.name == "logs" and (path.parent / FROZEN_STUDIES).is_dir()


def read_base_config(files: Sequence[Path | str]) -> dict[str, Any]:
    """The settings of the first file. Snakemake has read the others, but drops a repeated key."""
    try:
        return [read_config(path) for path in files][0]
    except SpellscopeError as error:
        raise SystemExit(str(error)) from None


def read_study(
    config: Mapping[str, Any], root: Path, as_module: bool, dry_run: bool, read_only: bool
) -> Study:
    """Validate the config, learn what its names stand for, and freeze that for the jobs."""
    if as_module and (foreign := sorted(set(config) - set(Config.model_fields))):
        print(
            f"spellscope leaves these keys to your workflow: {', '.join(foreign)}", file=sys.stderr
        )
        config = {name: value for name, value in config.items() if name not in foreign}
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not as_module:
        # Jobs start with `python -m`, which would import the user's files before the library's.
        os.environ["PYTHONSAFEPATH"] = "1"
    yield_to_neighbours()
    try:
        study = survey(parse_config(config), root, dry_run, read_only)
    except SpellscopeError as error:
        raise SystemExit(str(error)) from None
    released.take_over(root, read_only)
    if read_only:
        if dry_run and (damaged := repair.find_damaged_outputs(study)):
            print(
                f"{len(damaged)} outputs are damaged or list missing files, such as "
                f"{min(damaged)}. A run makes those that it needs again, which a dry run does not "
                "list.",
                file=sys.stderr,
            )
        return study
    for path in repair.find_damaged_outputs(study):
        path.unlink()
    text = study.model_dump_json()
    file = root / FROZEN_STUDIES / f"{fingerprint(text)}.json"
    write_text(file, text)
    os.environ[_STUDIES] = os.pathsep.join(filter(None, [os.getenv(_STUDIES), str(file)]))
    return study


def yield_to_neighbours() -> None:
    """Before torch loads: a thread that waits gives up its core soon.

    By default it spins for milliseconds, and one busy process beside a job triples its time.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")

"""Which files under `work/` spellscope provably wrote. Nothing else is ever deleted.

`work/` can be a link to a scratch directory that also holds other people's files and studies.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from spellscope.report import catalog
from spellscope.steps import STEPS
from spellscope.store import PARTIAL_SUFFIX, read_json
from spellscope.study.study import FROZEN_STUDIES, RESULTS, WORK

_KEYED_DIRECTORY = re.compile(rf"({'|'.join(STEPS)})-[0-9a-f]{{16}}")
_PARTIAL_FILE = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")
_REPORT_PATTERNS = [
    *(name for kind in catalog.KINDS for name in catalog.figure_files(kind, "*")),
    *catalog.files([]),
    "headlines.txt",
]


def list_known_models(root: Path) -> set[str]:
    """Return the name of every model in a study that has started in `root`."""
    models = set()
    for path in (root / FROZEN_STUDIES).glob("*.json"):
        with suppress(ValueError):
            models |= set(read_json(path)["facts"])
    return models


def find_keyed_directories(root: Path) -> Iterator[Path]:
    """Yield each `RULE-KEY` directory of a report, a known model, or one of its tasks."""
    patterns = ["draw_report-*"]
    patterns += [f"{model}/{depth}" for model in list_known_models(root) for depth in ("*", "*/*")]
    for pattern in patterns:
        paths = (root / WORK).glob(pattern)
        yield from (path for path in paths if _KEYED_DIRECTORY.fullmatch(path.name))


def find_outputs(directory: Path) -> list[Path]:
    """Return the files of a keyed directory that have the name of one of its rule's outputs."""
    rule = directory.name.rpartition("-")[0]
    special = {"chunks": [f"L*_N*/{'[0-9a-f]' * 16}.safetensors"], "draw_report": _REPORT_PATTERNS}
    tile = {"layers": "[0-9]*", "positions": "[0-9]*"}
    patterns = special.get(rule) or STEPS[rule].files.format(**tile).split()
    files = (path for path in directory.rglob("*") if path.is_file())
    names = {path: path.relative_to(directory).as_posix() for path in files}
    return [path for path, name in names.items() if any(fnmatchcase(name, p) for p in patterns)]


def delete_partial_files(root: Path) -> None:
    """Delete the temporary files that killed jobs left. Call it only while holding the lock."""
    directories = [path for path in find_keyed_directories(root) if not path.is_symlink()]
    directories += [root / RESULTS / model for model in list_known_models(root)]
    for directory in directories:
        for path in directory.rglob(f".*{PARTIAL_SUFFIX}"):
            if _PARTIAL_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)

"""Finding outputs that exist but cannot be trusted, so that they are made again."""

__lazy_modules__ = ["pyarrow.parquet", "safetensors"]

import filecmp
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet
from safetensors import SafetensorError, safe_open

from spellscope.errors import SpellscopeError
from spellscope.models import hub
from spellscope.store import read_json, read_notes
from spellscope.study import ownership, publish
from spellscope.study.study import Run, Study

# The last bytes of a complete file, by suffix.
_TRAILERS = {
    ".csv": b"\r\n",
    ".html": b"</html>",
    ".json": b"}\n",
    ".parquet": b"PAR1",
    ".pdf": b"%%EOF\n",
    ".png": b"IEND\xaeB`\x82",
    ".tex": b"\\end{tabular}\n",
}


def sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("*") if path.is_file()}


def downloads(run: Run) -> dict[str, dict[str, int]]:
    """What this host's cache holds of a Hub model."""
    places = run.facts.places.items()
    return {part: sizes(hub.cached_folder(at)) for part, at in places if at.folder is None}


def _still_there(listed: dict[str, dict[str, int]], found: dict[str, dict[str, int]]) -> bool:
    return all(files.items() <= found[folder].items() for folder, files in listed.items())


def _find_stale_manifests(study: Study) -> Iterator[Path]:
    """Yield the outputs that list weights or chunks which are missing or have another size."""
    for run in {run.model.name: run for run in study.runs.values()}.values():
        for output in (study.root / run.folder("fetch_weights")).glob("*.json"):
            with suppress(SpellscopeError, ValueError):
                if _still_there(read_json(output), downloads(run)):
                    continue
            yield output
    for run in study.runs.values():
        chunks = study.root / run.folder("chunks")
        for output in (study.root / run.folder("attribute_neurons")).glob("*.safetensors"):
            with suppress(SpellscopeError):
                listed = read_notes(output)["chunks"]
                if _still_there(listed, {cell: sizes(chunks / cell) for cell in listed}):
                    continue
            yield output


def _is_truncated(path: Path) -> bool:
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "numpy"):  # it checks the file's size against its header
                return False
        except SafetensorError:
            return True
    trailer = _TRAILERS.get(path.suffix, b"")
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - len(trailer), 0))
        return file.read() != trailer


def _would_overwrite_intact_copy(keyed: Path, plain: Path) -> bool:
    """Return whether `keyed` differs from its published copy because it is damaged itself."""
    if not (keyed.is_file() and plain.is_file()) or filecmp.cmp(keyed, plain, shallow=False):
        return False
    if keyed.suffix != ".parquet":
        return plain.read_bytes().startswith(keyed.read_bytes())
    try:
        pyarrow.parquet.read_table(keyed, page_checksum_verification=True)
    except (OSError, ValueError):
        return True
    return False


def find_damaged_outputs(study: Study) -> set[Path]:
    """Return this study's outputs that are truncated, or that list a file which is gone."""
    runs = study.runs.values()
    directories = {run.folder(rule) for run in runs for rule in run.rules if rule != "chunks"}
    outputs = (path for d in directories for path in ownership.find_outputs(study.root / d))
    damaged = {*filter(_is_truncated, outputs), *_find_stale_manifests(study)}
    for files in (publish.report_files(study), *map(publish.run_files, runs)):
        pairs = ((study.root / keyed, study.root / plain) for plain, keyed in files.items())
        damaged |= {keyed for keyed, plain in pairs if _would_overwrite_intact_copy(keyed, plain)}
    return damaged

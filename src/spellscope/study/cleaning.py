"""What a folder holds that its config no longer needs."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from spellscope.errors import SpellscopeError
from spellscope.store import fingerprint, write_text
from spellscope.study import ownership, publish, released
from spellscope.study.study import WORK, Study


def _list_tables(study: Study) -> list[Path]:
    runs = study.runs.values()
    return [run.folder(rule) / name for run in runs for name, rule in run.tables().items()]


def _get_record_path(study: Study) -> Path:
    return study.root / WORK / ".measured" / fingerprint(sorted(map(str, _list_tables(study))))


def record_measurement(study: Study) -> None:
    """Note that this config has started to measure here."""
    write_text(_get_record_path(study), "")


def _require_measured(study: Study) -> None:
    """Raise for a config that has not run here, which would find every result unneeded."""
    is_complete = all((study.root / path).exists() for path in _list_tables(study))
    if not (is_complete or _get_record_path(study).exists()):
        raise SpellscopeError(
            "This config has not run in this directory with this version of spellscope, so nothing "
            "was deleted. Pass the same --configfile as for the run, or run this config first."
        )


def find_unneeded(study: Study) -> dict[Path, list[Path]]:
    """Return the files to delete, by their directory.

    The originals of what is in `results/` stay, and so do pinned commits. A directory that is a
    link may be shared with another study, so only the link is deleted.
    """
    root, runs = study.root, study.runs.values()
    # States are temporary even under the current settings: `--notemp` may have kept them.
    needed = {root / r.folder(rule) for r in runs for rule in r.rules if rule != "extract_states"}
    originals = publish.find_published_originals(root).values()
    needed |= {directory for original in originals for directory in original.parents}
    unneeded = {
        directory: [directory] if directory.is_symlink() else ownership.find_outputs(directory)
        for directory in sorted(set(ownership.find_keyed_directories(root)) - needed)
    }
    for path in released.old_work(root):
        unneeded[path] = [path] if path.is_symlink() else _list_files(path)
    return {directory: files for directory, files in unneeded.items() if files}


def _list_files(path: Path) -> list[Path]:
    return [file for file in [path, *path.rglob("*")] if file.is_file()]


def delete(paths: Iterable[Path], root: Path) -> None:
    """Delete files, and the directories below `root` that they leave empty."""
    for path in paths:
        path.unlink()
        with suppress(OSError):
            for parent in path.relative_to(root).parents[:-1]:
                (root / parent).rmdir()


def clean(study: Study, for_real: bool) -> Iterator[str]:
    """Say what is not needed, and delete it if that is `for_real`."""
    _require_measured(study)
    unneeded = find_unneeded(study)
    sizes = {path: sum(file.lstat().st_size for file in files) for path, files in unneeded.items()}
    yield from (f"{size / 1e6:10,.1f} MB  {path}" for path, size in sizes.items())
    total = f"{sum(sizes.values()) / 1e9:.2f} GB"
    if not sizes:
        yield "This config needs everything that is here, or results/ has a copy of it."
    elif for_real:
        delete([file for files in unneeded.values() for file in files], study.root / WORK)
        yield f"Deleted {total}."
    else:
        yield f"This config does not need these {total}, though another one may."
        yield "To delete them, repeat the command with --delete."

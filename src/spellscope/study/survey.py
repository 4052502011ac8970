"""Learning what a config's names stand for: commits, depths, and the identities of files."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from spellscope.config import Config, ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.models import hub
from spellscope.models.places import Contents, find_places, read_contents
from spellscope.store import fingerprint, read_json, write_json
from spellscope.study import released
from spellscope.study.study import WORK, ModelFacts, Study
from spellscope.text.wordlist import read_word_list


class PinStore:
    """Values that are computed once and kept under `work/`. A read-only store only reads them."""

    def __init__(self, directory: Path, read_only: bool) -> None:
        self._directory = directory
        self._read_only = read_only

    def get(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return the stored value, or else that of `compute`, which is stored unless it is None."""
        path = self._directory / f"{name}.json"
        if path.exists():
            return read_json(path)
        value = compute()
        if value is not None and not self._read_only:
            write_json(path, value)
        return value

    def hash_file(self, path: Path) -> str:
        """Return the file's SHA-256. A large file is read again only if its inode has changed."""
        if not hub.is_large(path):
            return hub.hash_file(path)
        stat = path.stat()
        inode = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return self.get(f"sha256-{fingerprint(inode)}", lambda: hub.hash_file(path))


def survey(
    config: Config, root: Path = Path(), offline: bool = False, read_only: bool = False
) -> Study:
    """With `offline`, a Hub model that gives its `layers` may stay unpinned, for a dry run."""
    facts = {}
    for model in (one for entry in config.models for one in entry.expanded()):
        try:
            facts[model.name] = _facts(model, root, offline and model.layers is not None, read_only)
        except SpellscopeError as error:
            raise SpellscopeError(f"Model {model.name!r}: {error}") from None
    files = file_identities(config)
    _require_column(config.report.group_by, files)
    return Study(root=root, config=config, facts=facts, files=files)


def file_identities(config: Config) -> dict[str, str]:
    named = {task.questions_file: f"task {task.name!r}: questions_file" for task in config.tasks}
    found = {}
    for name, key in (named | {config.dataset.words_file: "dataset.words_file"}).items():
        if name is None:
            continue
        if not (path := Path(name).expanduser()).is_file():
            raise SpellscopeError(f"{key}: there is no file {path.absolute()}")
        # The suffix takes part in choosing the parser.
        found[name] = hub.get_file_signature(path) + path.suffix
    return found


def _require_column(column: str | None, files: Iterable[str]) -> None:
    """Now, since only the last job of all would miss it."""
    if column is None:
        return
    columns = [name for path in files for name in read_word_list(Path(path).expanduser()).columns]
    if column not in columns:
        raise SpellscopeError(
            f"report.group_by: no word file has the column {column!r}. There are: "
            f"{', '.join(columns) or 'none besides the words'}."
        )


def identities(
    places: dict[str, hub.Location], identify: Callable[[Path], str] = hub.get_file_signature
) -> tuple[str, str]:
    """Of a model's config and tokenizer, and of its weights. `identify` is applied to each file."""
    text = fingerprint([hub.identity(at, False, identify) for at in places.values()])
    weights = hub.identity(places["weights"], True, identify)
    if adapter := places.get("adapter"):
        parts = [hub.identity(adapter, is_weights, identify) for is_weights in (False, True)]
        weights = fingerprint([weights, *parts])
    return text, weights


def _facts(model: ModelEntry, root: Path, offline: bool, read_only: bool) -> ModelFacts:
    pins, unreachable = PinStore(root / WORK / model.name / ".pins", read_only), None

    def resolve_commit(part: str, place: hub.Location) -> str | None:
        nonlocal unreachable
        commit = released.pinned_commit(root, model, part)
        try:
            return commit or (None if offline else hub.pin(place).revision)
        except SpellscopeError as error:
            if model.layers is None:
                raise
            unreachable = str(error)  # its first job says so, and the other models go on
            return None

    def pin(part: str, place: hub.Location) -> hub.Location:
        if place.folder:
            return place
        commit = pins.get(fingerprint(place), lambda: resolve_commit(part, place))
        return hub.Location(place.source, commit or place.revision)

    def fetch_contents(place: hub.Location) -> Contents | None:
        nonlocal unreachable
        try:
            return None if offline or unreachable else read_contents(place)
        except SpellscopeError as error:
            unreachable = str(error)
            return None

    def contents(place: hub.Location) -> Contents:
        """Kept for a Hub model, so that later starts need neither the network nor the cache."""
        if place.folder:
            return read_contents(place)
        name = f"contents-{fingerprint(place)}"
        return Contents(*pins.get(name, lambda: fetch_contents(place)) or ())

    places = find_places(model, pin, contents)
    signatures = identities(places)  # first, so that a change during hashing fails the jobs
    text, weights = identities(places, pins.hash_file)
    return ModelFacts(
        depth=model.layers
        or pins.get(f"layers-{text}", lambda: hub.count_layers(places["weights"])),
        places=places,
        text=text,
        weights=weights,
        signatures=signatures,
        unreachable=unreachable,
    )

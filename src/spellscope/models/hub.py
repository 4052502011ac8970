"""Where a model's files are: in a folder, or on the Hub at a pinned commit."""

__lazy_modules__ = ["huggingface_hub"]

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.models import files, hub_client
from spellscope.store import fingerprint

_TEXT_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")
_WEIGHT_FILES = ("*.safetensors", "*_model*.bin", "*.index.json")
# Without one of these that the repository has, a model would load as another.
_ESSENTIAL_FILES = {"config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json"}
_ESSENTIAL_FILES |= {"chat_template.jinja"}
_HASH_UP_TO_BYTES = 64 * 2**20

Header = dict[str, tuple[str, list[int]]]  # each tensor's dtype and shape


class Location(NamedTuple):
    """A folder, or a Hub repository and a revision."""

    source: str
    revision: str | None = None

    @property
    def folder(self) -> Path | None:
        return Path(self.source).expanduser() if self.revision is None else None


def locate(source: str, revision: str) -> Location:
    path = Path(source).expanduser()
    if path.is_dir():
        return Location(str(path))
    if source.startswith((".", "/", "~")) or source.count("/") > 1 or path.exists():
        raise SpellscopeError(f"There is no folder {source}.")
    return Location(source, revision)


def locate_model(entry: ModelEntry) -> tuple[Location, Location]:
    """Where the weights are, and where the tokenizer is."""
    weights = locate(entry.source, entry.revision)
    if weights.folder and entry.revision != "main":
        raise SpellscopeError(f"{entry.source} is a folder, so it has no revision to choose.")
    if entry.tokenizer is None:
        return weights, weights
    return weights, locate(entry.tokenizer, entry.tokenizer_revision)


def identity(location: Location, weights: bool, identify: Callable[[Path], str]) -> str:
    """Changes when the weights do, or else when the config or tokenizer do. Needs no network."""
    if location.folder is None:
        return fingerprint(location)
    patterns = _WEIGHT_FILES if weights else (*_TEXT_FILES, "*.py", "tokenizer.model*")
    matches = {path for pattern in patterns for path in location.folder.glob(pattern)}
    paths = [path for path in matches if path.is_file()]
    with ThreadPoolExecutor(8) as pool:
        return fingerprint(
            dict(zip((p.name for p in paths), pool.map(identify, paths), strict=True))
        )


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_large(path: Path) -> bool:
    """Return whether a file is too large to hash at the start of every job."""
    return path.stat().st_size > _HASH_UP_TO_BYTES


def get_file_signature(path: Path) -> str:
    """Return a value that changes when this file is overwritten. Two files can share one."""
    stat = path.stat()
    return f"{stat.st_size} bytes at {stat.st_mtime_ns}" if is_large(path) else hash_file(path)


def _download(pinned: Location, patterns: Sequence[str]) -> None:
    """Download the top-level files that match `patterns`, unless `pinned` is a folder."""
    if pinned.revision is not None:
        names = list_files(pinned) or ()
        matches = [name for name in names if any(fnmatchcase(name, p) for p in patterns)]
        hub_client.download_files(pinned.source, pinned.revision, matches)


def pin(location: Location, remote_code: bool = False) -> Location:
    """Fix the revision to its commit, and fetch the config and tokenizer.

    An offline host makes do with a cache that transformers filled, which has only the files that
    transformers reads.
    """
    if location.revision is None:
        return location
    commit = hub_client.resolve_commit(location.source, location.revision)
    pinned = Location(location.source, commit)
    try:
        _download(pinned, [*_TEXT_FILES, *(["*.py"] if remote_code else [])])
    except hub_client.HubOfflineError:
        cached = hub_client.get_snapshot_directory(pinned.source, commit)
        if any(
            not (cached / name).is_file()
            for name in _ESSENTIAL_FILES & (list_files(pinned) or set())
        ):
            raise
    return pinned


def cached_folder(pinned: Location) -> Path:
    """The folder of a pinned location, found without the network."""
    if pinned.revision is None:
        return Path(pinned.source).expanduser()
    directory = hub_client.get_snapshot_directory(pinned.source, pinned.revision)
    if not directory.is_dir():
        raise SpellscopeError(
            f"{pinned.source} is not in this host's Hugging Face cache. Share HF_HOME with it, or "
            f"run `hf download {pinned.source} --revision {pinned.revision}` if it was deleted."
        )
    return directory


def list_files(pinned: Location) -> set[str] | None:
    """The names at the top of a folder or repository, or None if only the cache can tell."""
    if pinned.revision is None:
        return files.names_in(cached_folder(pinned))
    names = hub_client.list_files(pinned.source, pinned.revision)
    return None if names is None else set(names)


def read_headers(pinned: Location, names: Sequence[str]) -> dict[str, Header] | None:
    """The headers of safetensors files on the Hub, or None if they are not to be had."""

    def read(name: str) -> Header:
        file = huggingface_hub.parse_safetensors_file_metadata(
            pinned.source, name, revision=pinned.revision
        )
        return {key: (tensor.dtype, tensor.shape) for key, tensor in file.tensors.items()}

    if not all(name.endswith(".safetensors") for name in names):
        return None
    try:
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(names, pool.map(read, names), strict=True))
    except Exception:  # loading checks the shapes too, so no failure here matters
        return None


def fetch_weights(pinned: Location) -> None:
    """Download the one set of weights that will be loaded."""
    directory = cached_folder(pin(pinned))
    if (found := files.weight_files(directory, list_files(pinned))) is None:
        raise SpellscopeError(files.no_weights(pinned.source))
    _download(pinned, found.names)


def fetch_adapter(pinned: Location) -> None:
    for name in files.ADAPTER_WEIGHTS:
        _download(pinned, [name])
        if name in files.names_in(cached_folder(pinned)):
            return
    raise SpellscopeError(files.no_adapter(pinned.source))


def count_layers(location: Location) -> int:
    path = cached_folder(pin(location)) / "config.json"
    if not path.exists():
        raise SpellscopeError(f"{location.source} has no readable config.json.")
    config = files.read_settings(path)
    config = config.get("text_config", config)
    for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"):
        if key in config:
            return int(config[key])
    raise SpellscopeError(f"{location.source} does not say how many layers it has: set `layers`.")

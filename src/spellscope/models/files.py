"""Which files of a checkpoint hold its weights, and what to say of a file that is damaged."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.store import read_json

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
_INDEX = ".index.json"
_OTHER_FORMATS = (".safetensors", ".gguf", ".pth", ".h5", ".msgpack", ".onnx", ".distcp")
_LFS_POINTER = b"version https://git-lfs"


class WeightFiles(NamedTuple):
    names: list[str]
    places: dict[str, str]  # each tensor's file, if they are shards


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, for a message."""
    names = sorted(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


def is_pointer(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def damaged(path: Path) -> SpellscopeError:
    """The error for a file that could not be read."""
    try:
        path.open("rb").close()
    except OSError as error:
        link = " It is a link to a file that is gone." if path.is_symlink() else ""
        return SpellscopeError(f"Cannot read {path}: {error.strerror}.{link} Copy it again.")
    if is_pointer(path):
        return SpellscopeError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    # In the Hugging Face cache, deleting only the link would restore the same damaged blob.
    target = path.resolve() if path.is_symlink() else "it"
    return SpellscopeError(
        f"{path} is truncated or damaged. Delete {target}, then download or copy it again."
    )


def read_settings(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    try:
        settings = read_json(path)
    except OSError:
        raise damaged(path) from None
    except ValueError as error:
        if is_pointer(path):
            raise damaged(path) from None
        raise SpellscopeError(
            f"{path} is truncated or is not JSON in UTF-8: {error}. Mend it, or copy it again."
        ) from None
    if not isinstance(settings, dict):
        raise damaged(path)
    return settings


def weight_files(folder: Path, names: Collection[str] | None = None) -> WeightFiles | None:
    """The one set of weights, or None if there is none.

    `names` are the files of the Hub repository, if `folder` has only its JSON files so far.
    """
    names = names_in(folder) if names is None else names
    for single in (SAFETENSORS, PICKLE):
        if found := one_format(folder, names, single):
            return found
    others = {name for name in names if name.endswith(_OTHER_FORMATS)} - set(ADAPTER_WEIGHTS)
    if others := {name for name in others if not name.startswith(("rng_state", "."))}:
        raise SpellscopeError(
            f"The weights are in {some(others)}, which cannot be read. Use a checkpoint as "
            f"`save_pretrained` of transformers writes it, with {SAFETENSORS} or its shards."
        )
    return None


def read_index(folder: Path, single: str) -> dict[str, str]:
    """Each tensor's shard. It is empty where there is no index."""
    path = folder / (single + _INDEX)
    if not (path.exists() or path.is_symlink()):
        return {}
    index = read_settings(path).get("weight_map")
    if not index or not isinstance(index, dict):
        raise damaged(path)
    return index


def one_format(folder: Path, names: Collection[str], single: str) -> WeightFiles | None:
    """The file `single`, or its shards."""
    stem, _, suffix = single.rpartition(".")
    pattern = re.compile(rf"{re.escape(stem)}(\.{suffix})?-\d+-of-\d+\.{suffix}")
    index = read_index(folder, single)
    listed = set(index.values())
    shards = {name for name in names if name in listed or pattern.fullmatch(name)} - {single}
    if single in names and single not in listed and shards:
        raise SpellscopeError(
            f"The weights are ambiguous: there is {single}, and there are shards ({some(shards)}). "
            "Use a folder that holds only the ones you mean."
        )
    # Saving one file over shards deletes them, but leaves their index.
    if single in names and not shards:
        return WeightFiles([single], {})
    if shards and not index:
        raise SpellscopeError(
            f"There are shards ({some(shards)}), but no {single}{_INDEX}. Copy it from where "
            "they came from."
        )
    if stray := shards - listed:
        raise SpellscopeError(
            f"The weights are ambiguous: {single}{_INDEX} does not name {some(stray)}, so the "
            "shards are from two saves. Use a folder that holds only the ones you mean."
        )
    if absent := listed - set(names):
        raise SpellscopeError(
            f"{single}{_INDEX} names shards that are not there: {some(absent)}. Download or copy "
            "them again."
        )
    return WeightFiles(sorted(listed), index) if index else None


def no_weights(source: object) -> str:
    return f"{source} has no weights: neither {SAFETENSORS} nor {PICKLE}, nor shards of them."


def no_adapter(source: object) -> str:
    return f"{source} has no adapter weights: neither {' nor '.join(ADAPTER_WEIGHTS)}."


def has_full_weights(names: Collection[str]) -> bool:
    return any(
        re.fullmatch(r"(pytorch_)?model.*\.(safetensors|bin)(\.index\.json)?", n) for n in names
    )


def require_one_model(names: Collection[str], entry: ModelEntry) -> None:
    """Only the user knows whether an adapter beside full weights has been merged into them."""
    if entry.adapter is None and (adapter := set(ADAPTER_WEIGHTS) & set(names)):
        raise SpellscopeError(
            f"{entry.name} is ambiguous: it has full weights and also an adapter ({some(adapter)})."
            " If the adapter is merged into them already, set `adapter: false`. If not, give the "
            "same place as `source` and as `adapter`."
        )

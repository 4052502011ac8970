"""The places that a model entry stands for: its weights, its tokenizer and any adapter."""

from collections.abc import Callable
from typing import NamedTuple

from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.models import files, hub

_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json"}


class Contents(NamedTuple):
    """What an adapter's place holds. A place with a whole model has the defaults."""

    base: str | None = None  # set if there is an adapter and no full weights
    base_revision: str = "main"
    tokenizer: bool = False


def read_contents(pinned: hub.Location) -> Contents:
    folder = hub.cached_folder(hub.pin(pinned))
    names = files.names_in(folder)
    if files.ADAPTER_CONFIG not in names:
        return Contents()
    tokenizer = bool(names & _VOCABULARIES)
    # Some trainers leave the base's config.json beside an adapter.
    if "config.json" in names and files.has_full_weights(hub.list_files(pinned) or names):
        return Contents(tokenizer=tokenizer)
    settings = files.read_settings(folder / files.ADAPTER_CONFIG)
    base = settings.get("base_model_name_or_path") or ""
    return Contents(base, settings.get("revision") or "main", tokenizer)


def find_places(
    entry: ModelEntry,
    pin: Callable[[str, hub.Location], hub.Location],
    contents: Callable[[hub.Location], Contents] = read_contents,
) -> dict[str, hub.Location]:
    """The `weights`, the `tokenizer` and any `adapter`. `pin` is given each part and its place."""
    source, text = hub.locate_model(entry)
    weights = pin("weights", source)
    adapter, held = None, contents(weights)
    if held.base is not None:
        if entry.adapter is not None:
            raise SpellscopeError(
                f"{entry.source} is itself an adapter. With `adapter`, `source` is the base model."
            )
        adapter, weights = weights, pin("base", _locate_base(entry.source, held))
    elif entry.adapter:
        adapter = hub.locate(entry.adapter, entry.adapter_revision)
        if adapter.folder and entry.adapter_revision != "main":
            raise SpellscopeError(f"{entry.adapter} is a folder, so it has no revision to choose.")
        adapter = pin("adapter", adapter)
    elif entry.adapter is None and entry.adapter_revision != "main":
        raise SpellscopeError("`adapter_revision` is set, but there is no `adapter`.")

    if entry.tokenizer is not None:
        text = pin("tokenizer", text)
    else:
        text = adapter if adapter and contents(adapter).tokenizer else weights
    return {"weights": weights, "tokenizer": text} | ({"adapter": adapter} if adapter else {})


def _locate_base(source: str, held: Contents) -> hub.Location:
    remedy = f"Give the base model as `source`, and {source} as `adapter`."
    if not held.base:
        raise SpellscopeError(f"The adapter {source} does not name its base model. {remedy}")
    try:
        return hub.locate(held.base, held.base_revision)
    except SpellscopeError:
        raise SpellscopeError(
            f"The adapter {source} was trained on the folder {held.base}, which is not here. "
            + remedy
        ) from None

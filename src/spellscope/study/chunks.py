"""Per-word attributions, kept in chunks that outlive the job that wrote them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open

from spellscope.analysis.consensus import top_sets
from spellscope.analysis.gathering import Ranked
from spellscope.errors import SpellscopeError
from spellscope.models.units import NONE, Units
from spellscope.store import fingerprint, read_array, read_notes, write_arrays
from spellscope.study.tiles import Tile, cell_name

_BLOCK_BYTES = 2**27


class Chunks:
    """One cell's. `folder` is keyed by everything but the words, so any sample can reuse it."""

    def __init__(self, folder: Path, names: Iterable[str] | None = None) -> None:
        """The chunks of these names, or else all that can be read."""
        self.folder = folder
        self.index: dict[str, tuple[Path, int]] = {}  # each word's file and row
        self._notes: dict[Path, dict[str, Any]] = {}
        for name in (
            sorted(p.name for p in folder.glob("*.safetensors")) if names is None else names
        ):
            try:
                self._list(folder / name, read_notes(folder / name))
            except SpellscopeError:
                if names is not None:
                    raise

    def _list(self, path: Path, notes: dict[str, Any]) -> None:
        self._notes[path] = notes
        self.index |= {word: (path, row) for row, word in enumerate(notes["words"])}

    def add(
        self, words: Sequence[str], scores: np.ndarray, experts: np.ndarray, **notes: Any
    ) -> None:
        """`scores` are those of the active neurons, and `experts` says which these are."""
        path, notes = self.folder / f"{fingerprint(words)}.safetensors", {"words": words, **notes}
        write_arrays(path, {"scores": scores, "experts": experts}, **notes)
        self._list(path, notes)

    def read(self, words: Sequence[str], name: str) -> np.ndarray:
        """[words, ...] of `scores` or `experts`. Only these rows are read from disk."""
        rows: dict[str, np.ndarray] = {}
        for path in self.files(words):
            with safe_open(path, "numpy") as file:
                stored = file.get_slice(name) if name == "scores" else file.get_tensor(name)
                rows |= {w: stored[self.index[w][1]] for w in words if self.index[w][0] == path}
        return np.stack([rows[word] for word in words])

    def files(self, words: Sequence[str]) -> list[Path]:
        return sorted({self.index[word][0] for word in words})

    def mean(self, words: Sequence[str], units: Units) -> np.ndarray:
        """[neurons], over the words that have scores. An expert that is not chosen scores 0."""
        total = np.zeros(units.width)
        for some in (words[start : start + 64] for start in range(0, len(words), 64)):
            neurons = units.active_neurons(self.read(some, "experts"))
            total += np.bincount(neurons.ravel(), self.read(some, "scores").ravel(), units.width)
        return (total / max(self._get_metadata(words, "scored").sum(), 1)).astype(np.float32)

    def _get_metadata(self, words: Sequence[str], name: str) -> np.ndarray:
        """Return the value of `name` for each of `words`."""
        locations = (self.index[word] for word in words)
        return np.array([self._notes[path][name][row] for path, row in locations])

    def figures(self, words: Sequence[str]) -> dict[str, float]:
        """Return the row of `completeness.parquet`. Its sums are over words that have scores."""
        scored = self._get_metadata(words, "scored")
        change = self._get_metadata(words, "change")[scored]
        attributed = self._get_metadata(words, "attributed")[scored]
        columns = {
            "change": change,
            "attributed": attributed,
            "absolute_change": abs(change),
            "gap": abs(attributed - change),
        }
        return {
            "steps": float(self._get_metadata(words, "steps").mean()),
            **{name: values.sum() / max(len(values), 1) for name, values in columns.items()},
            "words": len(words),
            "unconverged": int((~self._get_metadata(words, "converged")).sum()),
            "excluded": int((~scored).sum()),
        }

    def runs(self, words: Sequence[str]) -> list[Any]:
        return [self._notes[path]["run"] for path in self.files(words)]


def write_tile(
    path: Path,
    cells: dict[tuple[int, int], Chunks],
    words: Sequence[str],
    units: Sequence[Units],
    **notes: Any,
) -> None:
    """An attribution job's output: each cell's mean, and a list of the chunks that hold `words`."""
    means, figures, files, runs = {}, {}, {}, dict[str, Any]()
    for (layer, n), chunks in cells.items():
        name, own = cell_name(layer, n), [word for word in words if len(word) >= n]
        means[name], figures[name] = chunks.mean(own, units[layer - 1]), chunks.figures(own)
        runs |= {fingerprint(run): run for run in chunks.runs(own)}
        files[name] = {file.name: file.stat().st_size for file in chunks.files(own)}
    notes |= {"words": words, "figures": figures, "chunks": files, "runs": list(runs.values())}
    write_arrays(path, means, **notes)


class Attributed(NamedTuple):
    """All the layers of one position, from whichever tiles hold them."""

    position: int
    tiles: dict[int, Path]  # by layer
    notes: dict[int, dict[str, Any]]

    @classmethod
    def at(cls, position: int, paths: Iterable[Path | str]) -> "Attributed":
        own = [path for path in map(Path, paths) if position in Tile.of(path).positions]
        tiles = dict(sorted({n: path for path in own for n in Tile.of(path).layers}.items()))
        notes = {path: read_notes(path) for path in own}
        return cls(position, tiles, {layer: notes[path] for layer, path in tiles.items()})

    @property
    def words(self) -> list[str]:
        return [word for word in self.notes[1]["words"] if len(word) >= self.position]

    def figures(self) -> list[dict[str, float]]:
        """`Chunks.figures` of each layer."""
        return [
            {"layer": n, "position": self.position, **own["figures"][cell_name(n, self.position)]}
            for n, own in self.notes.items()
        ]

    def mean(self) -> np.ndarray:
        """[layers, neurons of the widest], filled up with zeros."""
        cells = self.tiles.items()
        return _padded([read_array(path, cell_name(n, self.position)) for n, path in cells], 0)

    def rank(self, store: Path, units: Sequence[Units], fraction: float) -> Ranked:
        """Each word's top neurons across all layers, a block of words at a time."""
        names = {layer: cell_name(layer, self.position) for layer in self.tiles}
        layers = [Chunks(store / n, self.notes[layer]["chunks"][n]) for layer, n in names.items()]
        words, mean, top = self.words, self.mean(), []
        experts = [chunks.read(words, "experts") for chunks in layers]
        size = max(_BLOCK_BYTES // (8 * sum(own.active for own in units)), 1)
        for part in (slice(start, start + size) for start in range(0, len(words), size)):
            scores = np.hstack([chunks.read(words[part], "scores") for chunks in layers])
            neurons = [
                row * mean.shape[1] + own.active_neurons(went[part])
                for row, (own, went) in enumerate(zip(units, experts, strict=True))
            ]
            top.append(top_sets(scores, fraction, np.hstack(neurons)))
        return Ranked(words, np.concatenate(top), mean, _padded(experts, NONE).swapaxes(0, 1))


def _padded(arrays: Sequence[np.ndarray], filler: int) -> np.ndarray:
    """Stacked, with the last axis of each filled up to the longest."""
    width = max(array.shape[-1] for array in arrays)
    stack = np.full((len(arrays), *arrays[0].shape[:-1], width), filler, arrays[0].dtype)
    for row, array in zip(stack, arrays, strict=True):
        row[..., : array.shape[-1]] = array
    return stack

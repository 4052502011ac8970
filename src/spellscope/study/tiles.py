"""Dividing a step's cells, layer × position, among jobs."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

from spellscope.steps import STEPS
from spellscope.study.study import Run

Cell = tuple[int | None, int | None]


def cell_name(layer: int, position: int) -> str:
    return f"L{layer}_N{position}"


def span(numbers: Sequence[int]) -> str:
    """[1, 2, 3, 7] as `1-3+7-7`."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    return "+".join(f"{run[0]}-{run[-1]}" for run in runs)


def numbers(text: str) -> tuple[int, ...]:
    ends = [part.split("-") for part in text.split("+") if part]
    return tuple(n for first, last in ends for n in range(int(first), int(last) + 1))


class Tile(NamedTuple):
    """The cells of one job. A step that is not divided along an axis leaves it empty."""

    layers: tuple[int, ...] = ()
    positions: tuple[int, ...] = ()

    @classmethod
    def of(cls, path: Path) -> "Tile":
        axes = {part[0]: numbers(part[1:]) for part in path.stem.split("_")}
        return cls(axes.get("L", ()), axes.get("N", ()))

    @property
    def cells(self) -> set[Cell]:
        return set(product(self.layers or [None], self.positions or [None]))

    def files(self, run: Run, rule: str) -> list[Path]:
        names = STEPS[rule].files.format(layers=span(self.layers), positions=span(self.positions))
        return [run.folder(rule) / name for name in names.split()]


def cover(whole: Tile, ready: Iterable[Tile], layers_each: int, positions_each: int) -> list[Tile]:
    """The `ready` tiles that add a cell of `whole`, then aligned new ones for the rest."""
    missing, tiles = whole.cells, []
    for tile in ready:
        if missing & tile.cells:
            missing -= tile.cells
            tiles.append(tile)

    def band(layer: int) -> int:
        # The embedding joins the first blocks, unless every cell has its own job.
        return layer if layers_each == 1 else (max(layer, 1) - 1) // layers_each

    new: dict[tuple[tuple[int, ...], int], list[int]] = {}
    for n in whole.positions or [None]:
        lacking = [layer for layer in whole.layers if (layer, n) in missing]
        bands = [tuple(some) for _, some in groupby(lacking, band)]
        for layers in [()] if (None, n) in missing else bands:
            new.setdefault((layers, ((n or 1) - 1) // positions_each), []).extend([n] if n else [])
    return sorted([*tiles, *(Tile(layers, tuple(some)) for (layers, _), some in new.items())])


def finished(run: Run, rule: str) -> list[Tile]:
    """The largest first, so that fewer cells are taken twice."""
    files = (run.study.root / run.folder(rule)).glob(
        STEPS[rule].files.format(layers="*", positions="*")
    )
    return sorted(map(Tile.of, files), key=lambda tile: (-len(tile.cells), tile))


@cache
def tiles(run: Run, rule: str, positions: tuple[int, ...] = ()) -> list[Tile]:
    """A rule's jobs for the config's positions and these, as the folder stood at the first call."""
    step, config, depth = STEPS[rule], run.config, run.facts.depth
    if "{" not in step.files:
        return [Tile()]
    if rule == "extract_states":
        readers = [other for other in run.rules if rule in run.reads(other)]
        return sorted({tile for other in readers for tile in tiles(run, other)})
    layers = {"blocks": range(1, depth + 1), "all": range(depth + 1), "ends": (0, depth), None: ()}
    wanted = sorted({*config.positions, *positions}) if "{positions}" in step.files else ()
    ready, size = finished(run, rule), config.jobs.layers_per_job or depth
    if "extract_states" in run.reads(rule):
        ready += finished(run, "extract_states")
    if rule == "train_controls":
        # Share the states of probes that are yet to run. To ask for those of finished ones would
        # make Snakemake train them again.
        done = finished(run, "train_probes")
        ready, size = [*ready, *(t for t in tiles(run, "train_probes") if t not in done)], 1
    whole = Tile(tuple(layers[step.layers]), tuple(wanted))
    return cover(whole, ready, size, config.jobs.positions_per_job)

"""The ways to run a model, and what each costs. It needs no torch, so planning can use it."""

from typing import Literal, NamedTuple, get_args

# Fastest first. The last runs whole sequences, and is what the self-check holds the others to.
Engine = Literal["fast", "plain", "plain uncached"]
ENGINES: tuple[Engine, ...] = get_args(Engine)


class Slowdown(NamedTuple):
    """Time, as a multiple of the fast engine's on a model of the same size."""

    forward: float
    attribution: float


SLOWDOWN: dict[Engine, Slowdown] = {
    "fast": Slowdown(1, 1),
    "plain": Slowdown(2, 8),
    "plain uncached": Slowdown(12, 35),
}

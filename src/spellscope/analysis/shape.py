"""What a model consists of, as `check` finds it and its summary keeps it."""

from pydantic import BaseModel

from spellscope.models.engines import Engine
from spellscope.models.units import Units


class Shape(BaseModel):
    architecture: str
    parameters: int
    hidden: int
    state_width: int
    context: int | None
    engine: Engine  # the fastest that its structure allows
    heads: list[int]  # by layer; 0 for one without attention
    attention_only: bool  # False if a recurrence or a convolution also carries the word
    units: list[Units]  # by layer
    no_neurons: str | None  # why it has no units

    @property
    def active_neurons(self) -> int:
        return sum(layer.active for layer in self.units)

    @property
    def active_parameters(self) -> int:
        idle = sum(layer.width - layer.active for layer in self.units)
        return max(self.parameters - 3 * self.hidden * idle, self.parameters // 50)

    @property
    def is_mixture(self) -> bool:
        return any(layer.experts for layer in self.units)

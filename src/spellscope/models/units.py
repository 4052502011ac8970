"""How a layer's neurons are numbered. It needs no torch, so tables can use it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

NONE = -1  # in place of an expert or a neuron


@dataclass(frozen=True)
class Units:
    """One layer's neurons: those of each routed expert in turn, then the dense ones.

    >>> Units(dense=40, experts=4, routed=2, expert_width=24).expert_of(np.array([0, 30, 96]))
    array([ 0,  1, -1])
    """

    dense: int  # those that every token has: an FFN's, or the shared experts'
    experts: int = 0
    routed: int = 0  # how many experts a token goes to
    expert_width: int = 0
    # `mixer`: the block has no FFN, and these are the inputs of its mixer's output projection.
    kind: Literal["ffn", "mixer"] = "ffn"

    @property
    def first_dense(self) -> int:
        return self.experts * self.expert_width

    @property
    def width(self) -> int:
        return self.first_dense + self.dense

    @property
    def active(self) -> int:
        """How many neurons one token has."""
        return self.routed * self.expert_width + self.dense

    def expert_of(self, neurons: np.ndarray) -> np.ndarray:
        """Each neuron's expert, or NONE for a dense one."""
        return np.where(neurons < self.first_dense, neurons // max(self.expert_width, 1), NONE)

    def active_neurons(self, experts: np.ndarray) -> np.ndarray:
        """[tokens, active]: the neurons of tokens that went to `experts` [tokens, routed]."""
        tokens = len(experts)
        firsts = experts[:, : self.routed, None].astype(np.int32) * self.expert_width
        routed = firsts + np.arange(self.expert_width, dtype=np.int32)
        dense = np.tile(np.arange(self.first_dense, self.width, dtype=np.int32), (tokens, 1))
        return np.hstack([routed.reshape(tokens, self.active - self.dense), dense])

"""A loaded model, ready to run lines after a shared prefix."""

from typing import Any, Literal

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from spellscope.config import AnatomyOverride
from spellscope.errors import SpellscopeError
from spellscope.models.devices import describe
from spellscope.models.engines import ENGINES, Engine
from spellscope.models.fast import FastRunner
from spellscope.models.hooks import swapped_in
from spellscope.models.host import Host, held_dtype
from spellscope.models.passes import Runner
from spellscope.models.plain import PlainRunner
from spellscope.models.precision import Products, Stored, exact_products
from spellscope.models.widening import computed_buffers


class Model(Host):
    """`products` are attribution's: by default the fastest that are as good as float32's.

    `stored` describes the checkpoint, so that attribution can undo what loading rounded.
    """

    def __init__(
        self,
        network: PreTrainedModel,
        override: AnatomyOverride | None = None,
        products: Products | Literal["exact"] | None = "exact",
        stored: Stored | None = None,
    ) -> None:
        if products == "exact":
            products = exact_products(network.device, held_dtype(network))
        wider = [*stored.wider, *computed_buffers(network)] if stored else []
        super().__init__(network, override or AnatomyOverride(), products, wider)
        self.engine: Engine = self.anatomy.engine
        self.engine_is_fixed = False
        self.faults: dict[Engine, str] = {}  # why the self-check passed over an engine
        self._runners: dict[tuple, Runner] = {}

    def use(self, engine: Engine | Literal["auto"]) -> "Model":
        """Fix the engine. With `auto`, the self-check moves on to a slower one if it must."""
        if engine not in ("auto", *ENGINES):
            raise SpellscopeError(f"The engine must be auto or one of {ENGINES}, not {engine!r}.")
        self.engine = self.anatomy.engine if engine == "auto" else engine
        self.engine_is_fixed = engine != "auto"
        return self

    def provenance(self) -> dict[str, str]:
        ours: dict[str, str] = {"engine": self.engine, "transformers": transformers.__version__}
        if self.products:
            ours["attribution_products"] = self.products
        return describe(self.device, self.dtype) | ours

    def runner(self, prefix: tuple[int, ...]) -> Runner:
        """The engine for lines after `prefix`, which it runs once in each precision."""
        key = self.engine, self.method, prefix
        if key not in self._runners:
            plain = PlainRunner(self, prefix, cached=self.engine == "plain")
            self._runners[key] = FastRunner(self, prefix) if self.engine == "fast" else plain
        return self._runners[key]

    def forget(self) -> None:
        super().forget()
        self._runners.clear()

    def read_out(self, states: Tensor) -> Tensor:
        """The logits [n, vocabulary] if `states` [n, state width] came out of the last block.

        The model's own code does all that follows its blocks: norm, head, scale and cap.
        """
        anatomy = self.anatomy
        states = states.to(next(anatomy.blocks[-1].parameters()).device)

        def skip(index: int) -> Any:
            _, _, axes, streams, extras = anatomy.layout[index]
            output = states.view(len(states), 1, *streams).movedim((0, 1), axes)
            return lambda *_, **__: output if extras is None else (output, *[None] * extras)

        skipped = {block: skip(index) for index, block in enumerate(anatomy.blocks)}
        tokens = torch.zeros(len(states), 1, dtype=torch.long, device=self.device)
        with self.running(), anatomy.own_code(), swapped_in(skipped):
            return self.network(input_ids=tokens, use_cache=False).logits[:, 0].to(self.device)

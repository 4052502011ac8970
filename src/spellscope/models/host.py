"""A loaded network on its devices: its precision, its kernels and the batches that fit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spellscope.config import AnatomyOverride
from spellscope.errors import SpellscopeError, Unsupported
from spellscope.models.anatomy import Anatomy
from spellscope.models.devices import batch_bytes, reuse_freed_memory
from spellscope.models.float32 import enforce_float32
from spellscope.models.hooks import setting, swapped_in
from spellscope.models.kernels import faster_kernels
from spellscope.models.precision import Products
from spellscope.models.widening import Method, StandIn, stand_ins, standing_in

# Matrix products gain nothing from more tokens at once than these.
_ENOUGH_TOKENS = {"cpu": 768, "cuda": 32768}
# One more pass costs about as much as this many more tokens.
_PASS_TOKENS = {"cpu": 40, "cuda": 2048}


def held_dtype(network: PreTrainedModel) -> torch.dtype:
    """That of most weights. `network.dtype` is the first one's, which may be kept in float32."""
    matrices = Counter(weight.dtype for weight in network.parameters() if weight.ndim > 1)
    return matrices.most_common(1)[0][0]


class Host:
    def __init__(
        self,
        network: PreTrainedModel,
        override: AnatomyOverride,
        products: Products | None,
        wider: Sequence[Tensor],
    ) -> None:
        self.network = network.eval().requires_grad_(False)
        self.device: torch.device = network.get_input_embeddings().weight.device
        self.products = products
        self.max_tokens = _ENOUGH_TOKENS[self.device.type]
        self.pass_tokens = _PASS_TOKENS[self.device.type]
        self._wider = wider
        self._devices = {weight.device for weight in network.parameters()}
        self._held = held_dtype(network)
        # States overflow float16 and attributions underflow it, so it only ever holds weights.
        self.method: Method | None = "whole" if self._held == torch.float16 else None
        self._stand_ins: dict[Method, list[StandIn]] = {}
        self._kernels: dict[Method | None, dict] = {}
        try:
            self.anatomy = Anatomy(network, override)
        except Unsupported:
            if self._held != torch.bfloat16 or products == "bfloat16":
                raise
            # Some models' code mixes dtypes in bfloat16, and runs only in float32.
            self.method = "whole"
            with standing_in(stand_ins(network, self.method, wider)):
                self.anatomy = Anatomy(network, override)
        self.depth = len(self.anatomy.blocks)
        if self.device.type == "cpu":
            reuse_freed_memory()

    @property
    def dtype(self) -> torch.dtype:
        """That of the states."""
        return torch.float32 if self.method else self._held

    def forget(self) -> None:
        """Drop all that was computed from the weights. Call it after changing them."""
        self._stand_ins.clear()
        self._kernels.clear()

    @contextmanager
    def in_float32(self, method: Method = "whole") -> Iterator[None]:
        """Within this, passes compute in float32."""
        before = self.method
        self.method = None if self._held == torch.float32 and method != "split" else method
        try:
            yield
        finally:
            self.method = before

    @contextmanager
    def attributing(self) -> Iterator[None]:
        """Within this, forward and backward passes use `products`."""
        with enforce_float32(), self._select_products():
            yield

    def _select_products(self) -> AbstractContextManager:
        if self.products is None:
            raise SpellscopeError(
                "Loading rounded this model's weights to bfloat16, which would change its "
                "attributions. Load it with the purpose `attribution` or `all`."
            )
        if self.products == "bfloat16":
            return nullcontext()
        if self.products == "split bfloat16":
            return self.in_float32("split")
        # A CPU widens a matrix about as slowly as it multiplies with it, so it keeps a copy.
        return self.in_float32("copy" if self.device.type == "cpu" else "whole")

    @contextmanager
    def running(self) -> Iterator[None]:
        """The network with this precision's weights and kernels. It is left as it was."""
        with ExitStack() as stack:
            stack.enter_context(enforce_float32())
            if method := self.method:
                if method not in self._stand_ins:
                    self._stand_ins[method] = stand_ins(self.network, method, self._wider)
                stack.enter_context(standing_in(self._stand_ins[method]))
                # Grouped kernels would widen all of a layer's experts at once.
                configs = self.anatomy.configs
                stack.enter_context(setting(configs, "_experts_implementation", "eager"))
            if method not in self._kernels:
                self._kernels[method] = faster_kernels(self.network)
            stack.enter_context(swapped_in(self._kernels[method]))
            yield

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(self.device)

    def padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Pad on the right, where no real token can see it."""
        width = max(map(len, rows))
        return self.tensor([[*row, *[0] * (width - len(row))] for row in rows])

    def alike_in_length(self, lengths: Sequence[int]) -> list[slice]:
        """The split of ascending `lengths` that costs least, in passes and in padding."""
        ends = [n for n in range(1, len(lengths)) if lengths[n] > lengths[n - 1]] + [len(lengths)]
        best: dict[int, tuple[int, list[slice]]] = {0: (0, [])}
        for end in ends:
            cost, start = min(
                (c + (end - at) * lengths[end - 1], at) for at, (c, _) in best.items()
            )
            best[end] = cost + self.pass_tokens, [*best[start][1], slice(start, end)]
        return best[len(lengths)][1]

    def batch_bytes(self) -> int:
        return min(map(batch_bytes, self._devices))

    def tokens_that_fit(self, kept_bytes: int = 0, logits: float = 0) -> int:
        """Tokens in a batch, if each keeps `kept_bytes` and `logits` of them reach the head."""
        anatomy = self.anatomy
        working = 40 * anatomy.hidden * self.dtype.itemsize + 12 * anatomy.vocabulary * logits
        return int(self.batch_bytes() / (working + kept_bytes))

"""One pass of a model over some lines' tokens: what both engines offer to the measurements.

Every measurement is such a pass with other callbacks. Layers count from 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from spellscope.errors import SpellscopeError
from spellscope.models.experts import run_experts
from spellscope.models.hooks import swapped_in, tensors_in
from spellscope.models.host import Host
from spellscope.models.trace import Axes

Tokens = Sequence[int]


class _Stop(Exception):
    """Leaves the model once the last layer of interest is done."""


def require_finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise SpellscopeError(f"The model gave non-finite {what}.")
    return values


@dataclass
class Pass(ABC):
    """Callbacks see `tokens` but none before them, and only the rows that have joined."""

    model: Host
    tokens: Tensor  # [rows, tokens]
    places: Tensor  # [rows, tokens]: each token's index in its line
    start: int  # how many tokens come before a line
    _: KW_ONLY
    # Before block l, copies of the rows `forks[l]` join the batch. Those rows must be untouched.
    forks: dict[int, Tensor] = field(default_factory=dict)
    # All that a block is given for each token, as [rows, tokens, ...], to change in place.
    on_input: Callable[[int, list[Tensor]], None] | None = None
    # Scores before the softmax, to read or change in place: [rows, head groups, heads in a group,
    # tokens, keys]. The keys start at the sequence's first token, and a learnt sink comes last.
    on_scores: Callable[[int, Tensor], None] | None = None
    # The dense neurons [rows, tokens, neurons] with None, and the routed ones with their experts
    # [rows, tokens, routed]. It changes them in place, or returns others.
    on_neurons: Callable[[int, Tensor, Tensor | None], Tensor | None] | None = None
    on_output: Callable[[int, Tensor], None] | None = None  # [rows, tokens, state width], to read

    def logits(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Run to the end. Only the tokens at (rows, columns) go through the head."""

        def select(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
            states = self._seen(args[0])
            return (states[rows.to(states.device), columns.to(states.device)][None],)

        with self.model.network.get_output_embeddings().register_forward_pre_hook(select):
            return self._run(None).logits.squeeze(0).to(self.model.device)

    def predictions(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The greedy next token at (rows, columns)."""
        return greedy(self.logits(rows, columns))

    def through(self, layer: int) -> None:
        """Run the blocks up to `layer`, and nothing after it."""
        with suppress(_Stop):
            self._run(layer)

    @abstractmethod
    def _forward(self, stack: ExitStack) -> Any:
        """Call the network. What is put on `stack` is undone afterwards."""

    @abstractmethod
    def _batch(self) -> tuple[int, int]:
        """How many rows and tokens the current block really runs."""

    def _join(self, layer: int, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """A block's arguments, with the rows that join at it."""
        return args, kwargs

    def _own_experts(self) -> bool:
        """Whether to leave the experts to the model. In bfloat16 it has grouped kernels."""
        return self.model.dtype.itemsize < 4

    def _run(self, last: int | None) -> Any:
        anatomy = self.model.anatomy
        self._last, self._layer, self._joined = last, 0, len(self.tokens)
        with ExitStack() as stack:
            stack.enter_context(self.model.running())
            for layer, block in enumerate(anatomy.blocks, 1):
                enter = partial(self._enter, layer)
                stack.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(self._leave))
            expose = self._expose if self.on_neurons else None
            if expose or not self._own_experts():
                mixtures = {m: partial(run_experts, m, expose) for m in anatomy.mixtures}
                stack.enter_context(swapped_in(mixtures))
            if expose:
                for projection in {site.projection for site in anatomy.sites} - {None}:
                    assert projection is not None
                    hook = projection.register_forward_pre_hook(lambda _, a: self._expose(a[0]))
                    stack.enter_context(hook)
            return self._forward(stack)

    def _seen(self, values: Tensor, axes: Axes | None = None) -> Tensor:
        """The part of `values` that callbacks see, with its rows and tokens first."""
        values = values if axes is None else values.movedim(axes, (0, 1))
        if values.shape[:2] == (self._joined, self.tokens.shape[1]):
            return values
        return values[: self._joined, -self.tokens.shape[1] :]

    def _enter(self, layer: int, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        self._layer = layer
        self._joined += len(self.forks.get(layer, ()))
        args, kwargs = self._join(layer, args, kwargs)
        if self.on_input:
            carried = self.model.anatomy.layout[layer - 1].carried
            given = [(t, carried[at]) for at, t in tensors_in((args, kwargs)) if at in carried]
            # What is only spread over the rows is the same for all of them.
            self.on_input(layer, [self._seen(t, axes) for t, axes in given if t.stride(axes.rows)])
        return args, kwargs

    def _expose(self, neurons: Tensor, experts: Tensor | None = None) -> Tensor:
        assert self.on_neurons is not None
        whole = neurons.reshape(*self._batch(), -1)
        seen = self._seen(whole)
        chosen = None if experts is None else self._seen(experts.view(*self._batch(), -1))
        replaced = self.on_neurons(self._layer, seen, chosen)
        if replaced is not None and seen is whole:
            whole = replaced
        elif replaced is not None:
            whole = whole.clone()
            self._seen(whole).copy_(replaced)
        return whole.reshape(neurons.shape)

    def _leave(self, _: nn.Module, args: tuple, output: Any) -> None:
        if self.on_output:
            states = output if isinstance(output, Tensor) else output[0]
            axes = self.model.anatomy.layout[self._layer - 1].axes
            self.on_output(self._layer, self._seen(states, axes).flatten(2))
        if self._layer == self._last:
            raise _Stop


def greedy(logits: Tensor) -> Tensor:
    best, tokens = logits.max(-1)
    require_finite(best, "logits")
    return tokens


class Writer(Protocol):
    """The passes of lines that grow a token at a time."""

    def begin(self, rows: Sequence[Tokens]) -> Pass:
        """A pass over more rows' first tokens. Their last ones may be taken back later."""

    def advance(
        self, keep: list[int], rows: Sequence[Tokens]
    ) -> tuple[Pass, list[tuple[int, int]]]:
        """Go on with the rows `keep`, which now are `rows`.

        It returns a pass, and the (row, column) of each last token that the pass reaches.
        """


class Span(NamedTuple):
    """The tokens of a line from `first` up to `end`."""

    tokens: tuple[int, ...]
    first: int
    end: int


# For the numbers of some spans: a pass with a row for each, and the column where each span begins.
Resume = Callable[[Tensor], tuple[Pass, Tensor]]


class Runner(Protocol):
    """An engine, for one model and one prefix."""

    fork_cost: float  # of a row that joins at some layer, on average, beside a whole row
    keeps_drafts: bool  # whether a writer goes on from its first tokens without running them again

    def after(self, rows: Sequence[Tokens]) -> Pass:
        """A pass over `rows` of tokens that each follow the prefix."""

    def writer(self) -> Writer: ...

    def resumer(self, spans: Sequence[Span]) -> Resume:
        """For running `spans` many times. Those of one line come together."""

    def batch_size(self, tokens: int, logits: float = 0) -> int:
        """Rows of `tokens` in a batch, if that share of them reaches the head."""

    def writing_size(self, tokens: int, first: int) -> int:
        """Rows for a writer, if they begin with `first` tokens and grow to `tokens`."""

    def replay_size(self, spans: Sequence[Span], blocks: float) -> int:
        """Rows of `spans` in a batch, if gradients go back through that many `blocks`."""

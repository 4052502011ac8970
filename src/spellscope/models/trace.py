"""What a network's blocks do when it runs. A network without weights can be traced too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from spellscope.models.hooks import Path, Softmaxes, tensors_in
from spellscope.models.widening import standing_in

# Rows and tokens of two runs. An axis that has these sizes in both holds the rows or the tokens.
SIZES = (2, 5), (3, 7)

_PRODUCTS = {nn.functional.linear, nn.functional.embedding, torch.addmm, torch.bmm, torch.matmul}
_PRODUCTS |= {Tensor.matmul, Tensor.__matmul__}


class Axes(NamedTuple):
    rows: int
    tokens: int


class Call(NamedTuple):
    module: nn.Module
    inputs: dict[Path, torch.Size]


class Softmax(NamedTuple):
    owner: nn.Module  # the innermost module that was running
    scores: Tensor


@dataclass
class Visit:
    """One run of a block."""

    block: nn.Module
    inputs: dict[Path, torch.Size]
    output: torch.Size = torch.Size()
    extras: int | None = None  # how many values it returns after its states; None: just them
    calls: list[Call] = field(default_factory=list)  # of its modules, as they began
    softmaxes: list[Softmax] = field(default_factory=list)


class Trace(NamedTuple):
    visits: list[Visit]
    head: list[torch.Size]  # what the head was called with


def find_axes(*shapes: Sequence[int]) -> Axes | None:
    """Where a tensor that had `shapes` in the two runs holds its rows and its tokens."""
    sizes = list(zip(*shapes, strict=False))
    rows, tokens = zip(*SIZES, strict=True)
    if sizes.count(rows) == sizes.count(tokens) == 1:
        return Axes(sizes.index(rows), sizes.index(tokens))
    return None


def is_hollow(network: nn.Module) -> bool:
    return any(weight.is_meta for weight in network.parameters())


@torch.no_grad()
def trace(network: PreTrainedModel, blocks: Sequence[nn.Module], size: tuple[int, int]) -> Trace:
    found, running, device = Trace([], []), list[nn.Module](), network.device

    def enter(module: nn.Module, args: tuple, kwargs: dict) -> None:
        inputs = {path: tensor.shape for path, tensor in tensors_in((args, kwargs))}
        if running:
            found.visits[-1].calls.append(Call(module, inputs))
        elif module in blocks:
            found.visits.append(Visit(module, inputs))
        else:
            return
        running.append(module)

    def leave(module: nn.Module, _: tuple, output: Any) -> None:
        if running and running.pop() and not running:
            visit, several = found.visits[-1], isinstance(output, tuple | list)
            visit.output = (output[0] if several else output).shape
            visit.extras = len(output) - 1 if several else None

    def note(scores: Tensor) -> Tensor:
        if running:
            found.visits[-1].softmaxes.append(Softmax(running[-1], scores.clone()))
        return scores

    with ExitStack() as stack:
        for module in {inner for block in blocks for inner in block.modules()}:
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
        if (head := network.get_output_embeddings()) is not None:
            seen = head.register_forward_pre_hook(lambda _, args: found.head.append(args[0].shape))
            stack.enter_context(seen)
        if is_hollow(network):
            device = torch.device("cpu")
            stack.enter_context(_hollow(network))
        stack.enter_context(Softmaxes(note))
        network(input_ids=torch.full(size, 2, device=device), use_cache=False)
    return found


class _ShapesOnly(TorchFunctionMode):
    """Matrix products give zeros, at no cost."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _PRODUCTS:
            args, kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs))
            return torch.zeros_like(function(*args, **kwargs), device="cpu")
        if function is Tensor.div_ and 0 in args[0].stride():  # RWKV rescales its weights
            return args[0]
        return function(*args, **kwargs)


@contextmanager
def _hollow(network: nn.Module) -> Iterator[None]:
    """Every weight is one number on the CPU, spread over its shape.

    The meta device cannot run a model, since masks and routers branch on their values.
    """

    def spread(held: Tensor) -> Tensor:
        dtype = torch.float32 if held.is_floating_point() else held.dtype
        return torch.ones((), dtype=dtype).expand(held.shape)

    tables = [t for m in network.modules() for t in (m._parameters, m._buffers, vars(m))]
    held = [(t, name, v) for t in tables for name, v in t.items() if isinstance(v, Tensor)]
    with standing_in([(table, name, spread(t)) for table, name, t in held]), _ShapesOnly():
        yield

"""Ways to look into a network while its own code runs. Each leaves it as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Path = tuple[int | str, ...]

_SOFTMAXES = {nn.functional.softmax, torch.softmax, Tensor.softmax, torch.logsumexp}


@contextmanager
def swapped_in(forwards: Mapping[nn.Module, Callable]) -> Iterator[None]:
    """Each module runs its function in place of its own `forward`."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in before.items():
            del vars(module)["forward"]
            if own:
                vars(module)["forward"] = own


@contextmanager
def setting(owners: Sequence[Any], name: str, value: Any) -> Iterator[None]:
    before = [getattr(owner, name) for owner in owners]
    for owner in owners:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, own in zip(owners, before, strict=True):
            setattr(owner, name, own)


def tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """The tensors in nested tuples, lists and mappings, each with the way to it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(inner, (*path, key))


class Softmaxes(TorchFunctionMode):
    """Within this, each softmax's input first goes through `change`.

    However a model writes its attention, its scores pass here.
    """

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.change = change
        self._last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in _SOFTMAXES and args:
            # Some models take a softmax and its denominator from the same scores.
            if self._last is None or self._last[0] is not args[0]:
                self._last = args[0], self.change(args[0])
            args = (self._last[1], *args[1:])
        return function(*args, **kwargs or {})

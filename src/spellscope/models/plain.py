"""The plain engine: the model's own `forward`, attention and cache, with hooks."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

from spellscope.errors import Unsupported
from spellscope.models.hooks import Softmaxes, swapped_in, tensors_in
from spellscope.models.host import Host
from spellscope.models.passes import Pass, Resume, Span, Tokens

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_PROBE_TOKENS = 8


def _cache_argument(model: Host) -> str:
    accepted = inspect.signature(model.network.forward).parameters
    if name := next((name for name in _CACHE_ARGUMENTS if name in accepted), None):
        return name
    raise Unsupported(f"{model.anatomy.kind} takes no cache")


def _saving_copies_of(cache: Any) -> saved_tensors_hooks:
    """A recurrent layer overwrites its state in the cache, which the backward pass still needs."""
    held = tensors_in([vars(layer) for layer in cache.layers])
    storages = {tensor.untyped_storage().data_ptr() for _, tensor in held}

    def save(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor:  # a weight
            return tensor
        overwritten = tensor.untyped_storage().data_ptr() in storages
        return tensor.detach().clone() if overwritten else tensor.detach()

    return saved_tensors_hooks(save, lambda tensor: tensor)


@dataclass
class PlainPass(Pass):
    """Rows that join at a layer run from the first one, unseen until then."""

    before: tuple[int, ...] = ()  # tokens to run ahead of each row
    # Or the model's cache of all that came before, for the given number of rows.
    cache: Callable[[int], Any] | None = None

    def _forward(self, stack: ExitStack) -> Any:
        model, anatomy = self.model, self.model.anatomy
        copies = [self.tokens[self.forks[layer]] for layer in sorted(self.forks)]
        tokens = torch.cat([self.tokens, *copies])
        tokens = torch.cat([model.tensor([self.before]).expand(len(tokens), -1), tokens], 1)
        self._shape = len(tokens), tokens.shape[1]
        stack.enter_context(anatomy.own_code())
        if self.on_scores:
            owners = {own.module for block in anatomy.layout for own in block.attention}
            stack.enter_context(swapped_in({m: partial(self._watch, m.forward) for m in owners}))
        if self.cache is None:
            return model.network(input_ids=tokens, use_cache=False)
        cache = self.cache(len(tokens))
        given = {_cache_argument(model): cache}
        if "position_ids" in inspect.signature(model.network.forward).parameters:
            given["position_ids"] = self.start + self.places[:1].expand_as(tokens)
        if torch.is_grad_enabled():
            stack.enter_context(_saving_copies_of(cache))
        return model.network(input_ids=tokens, use_cache=True, **given)

    def _batch(self) -> tuple[int, int]:
        return self._shape

    def _own_experts(self) -> bool:
        return self.cache is None or super()._own_experts()

    def _watch(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        with Softmaxes(self._scores):
            return forward(*args, **kwargs)

    def _scores(self, scores: Tensor) -> Tensor:
        assert self.on_scores is not None
        (rows, tokens), (own, *_) = (
            self._shape,
            self.model.anatomy.layout[self._layer - 1].attention,
        )
        if scores.shape[:-2].numel() != rows * own.heads or scores.shape[-2] != tokens:
            return scores
        # A cache drops the keys that have left a sliding window.
        keys = self.start + int(self.places[0, -1]) + 1 + own.extra_keys
        dropped = max(keys - scores.shape[-1], 0)
        whole = pad(scores.reshape(rows, own.heads, 1, tokens, -1), (dropped, 0), value=-torch.inf)
        self.on_scores(self._layer, whole[: self._joined, :, :, -self.tokens.shape[1] :])
        return whole[..., dropped:].reshape(scores.shape)


class _Allocations(TorchDispatchMode):
    """Adds up the bytes of every tensor that is made."""

    total = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.total += sum(tensor.nbytes for _, tensor in tensors_in(result))
        return result


class PlainRunner:
    """With `cached`, the prefix runs once, and each pass goes on from a copy of its cache."""

    fork_cost, keeps_drafts = 1.0, False

    def __init__(self, model: Host, prefix: tuple[int, ...], cached: bool) -> None:
        self.model, self.prefix, self.cached = model, prefix, cached and bool(prefix)

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _cache(self) -> Any:
        model, name = self.model, _cache_argument(self.model)
        with model.running(), model.anatomy.own_code():
            return getattr(
                model.network(input_ids=model.tensor([self.prefix]), use_cache=True), name
            )

    def cache_maker(self) -> Callable[[int], Any]:
        original = self._cache  # now, outside any pass and its hooks

        def make(rows: int) -> Any:
            cache = copy.deepcopy(original)
            cache.reorder_cache(self.model.tensor([0] * rows))
            return cache

        return make

    def after(self, rows: Sequence[Tokens]) -> PlainPass:
        tokens = self.model.padded(rows)
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        step = PlainPass(self.model, tokens, places, len(self.prefix))
        if self.cached:
            step.cache = self.cache_maker()
        else:
            step.before = self.prefix
        return step

    def writer(self) -> "_Writer":
        return _Writer(self)

    def resumer(self, spans: Sequence[Span]) -> Resume:
        firsts = self.model.tensor([span.first for span in spans])

        def resume(chosen: Tensor) -> tuple[Pass, Tensor]:
            own = [spans[index] for index in chosen.tolist()]
            return self.after([span.tokens[: span.end] for span in own]), firsts[chosen]

        return resume

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _row_bytes(self) -> int:
        """All that one more short row allocates. Recurrent layers make it hard to predict."""
        totals = []
        for rows in (1, 2):
            step = self.after([((0,) * _PROBE_TOKENS + self.prefix)[-_PROBE_TOKENS:]] * rows)
            with _Allocations() as allocations:
                step.through(self.model.depth)
            totals.append(allocations.total)
        return max(totals[1] - totals[0], 1)

    def _fit(self, tokens: int, logits: float, blocks: float) -> int:
        """Rows that fit, if `logits` tokens of each reach the head and `blocks` keep their work."""
        model, rerun = self.model, 0 if self.cached else len(self.prefix)
        longer = max((rerun + tokens) / (rerun + _PROBE_TOKENS), 1)
        # A cache is held for all the blocks at once, and is a small part of what they allocate.
        share = min(blocks / model.depth + 0.25 * self.cached, 1)
        each = self._row_bytes * longer * share + 12 * model.anatomy.vocabulary * logits
        return max(int(model.batch_bytes() / each), 1)

    def _enough(self, tokens: int) -> int:
        return max(self.model.max_tokens // (tokens + len(self.prefix) * (not self.cached)), 1)

    def batch_size(self, tokens: int, logits: float = 0) -> int:
        return min(self._fit(tokens, tokens * logits, 2), self._enough(tokens))

    def writing_size(self, tokens: int, first: int) -> int:
        return min(self._fit(tokens, first, 2), self._enough(2))

    def replay_size(self, spans: Sequence[Span], blocks: float) -> int:
        tokens, targets = max(s.end for s in spans), max(s.end - s.first for s in spans)
        return min(self._fit(tokens, targets, self.model.depth), self._enough(tokens))


class _Writer:
    """A recurrent state cannot take a token back, so the rows start again and keep in step."""

    def __init__(self, runner: PlainRunner) -> None:
        self.runner, self.done, self.rows = runner, 0, 0
        self.cache: Any = None

    def begin(self, rows: Sequence[Tokens]) -> Pass:
        return self.runner.after(rows)

    def advance(
        self, keep: list[int], rows: Sequence[Tokens]
    ) -> tuple[Pass, list[tuple[int, int]]]:
        runner, model = self.runner, self.runner.model
        if not runner.cached:
            return runner.after(rows), [(index, len(row) - 1) for index, row in enumerate(rows)]
        if self.cache is None:
            self.cache = runner.cache_maker()(len(rows))
        elif len(keep) < self.rows:
            self.cache.reorder_cache(model.tensor(keep))
        first, self.done, self.rows = self.done, min(map(len, rows)), len(rows)
        tokens = model.tensor([row[first : self.done] for row in rows])
        places = model.tensor(range(first, self.done)).expand_as(tokens)
        step = PlainPass(model, tokens, places, len(runner.prefix), cache=lambda _: self.cache)
        reached = [index for index, row in enumerate(rows) if len(row) == self.done]
        return step, [(index, self.done - first - 1) for index in reached]

"""The fast engine: the model's own blocks, with our attention over remembered keys and values."""

from collections.abc import Container, MutableMapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from spellscope.errors import Unsupported
from spellscope.models.attention import NEVER, Memory, attend, head_major, join_rows
from spellscope.models.hooks import Path, setting
from spellscope.models.host import Host
from spellscope.models.passes import Pass, Resume, Span, Tokens

_IMPLEMENTATION = "spellscope"
_running: ContextVar["FastPass"] = ContextVar("pass")
AttentionInterface.register(_IMPLEMENTATION, lambda _, *a, **k: _running.get().attention(*a, **k))


@dataclass
class FastPass(Pass):
    """Rows that join at a layer cost nothing until then."""

    shared: Memory | None = None
    # The rows' earlier tokens, which this pass extends in place with its own.
    own: Memory | None = None

    def remembered(self) -> Memory:
        """The rows' own memory, this pass included."""
        assert self.own is not None
        return self.own._replace(positions=self._key_positions)

    def _forward(self, stack: ExitStack) -> Any:
        self._attended = 0
        self._origin: Tensor | None = None  # which first row each row is a copy of
        self._masks: dict[int | None, Tensor] = {}
        self._key_positions = self._positions = self.start + self.places
        if self.own is not None:
            self._key_positions = torch.cat([self.own.positions, self._positions], 1)
        stack.callback(_running.reset, _running.set(self))
        configs = self.model.anatomy.configs
        stack.enter_context(setting(configs, "_attn_implementation", _IMPLEMENTATION))
        return self.model.network(
            input_ids=self.tokens, position_ids=self._positions, use_cache=False
        )

    def _batch(self) -> tuple[int, int]:
        return self._joined, self.tokens.shape[1]

    def _join(self, layer: int, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        hidden = args[0]
        if layer in self.forks:
            copied = self.forks[layer]
            if self._origin is None:
                self._origin = torch.arange(len(self.tokens), device=copied.device)
            self._origin = torch.cat([self._origin, copied])
            hidden = torch.cat([hidden, hidden.detach()[copied.to(hidden.device)]])
        carried = self.model.anatomy.layout[layer - 1].carried
        args, kwargs = self._per_row(((hidden, *args[1:]), kwargs), carried)
        return args, kwargs

    def _per_row(self, value: Any, carried: Container[Path] = (), path: Path = ()) -> Any:
        """Extend what the model made for earlier rows, such as rotations, to their copies."""
        if self._origin is None:
            return value
        if isinstance(value, tuple):
            return tuple(self._per_row(v, carried, (*path, n)) for n, v in enumerate(value))
        if isinstance(value, MutableMapping):  # in place: blocks share keys and values so
            for name in list(value):
                value[name] = self._per_row(value[name], carried, (*path, name))
        elif isinstance(value, Tensor) and value.ndim > 1:
            by_row = len(value) == len(self.tokens) or path in carried
            if by_row and len(value) < len(self._origin):
                copied = self._origin[len(value) :].to(value.device)
                return torch.cat([value, value.detach()[copied]])
        return value

    def _leave(self, block: nn.Module, args: tuple, output: Any) -> None:
        if self._attended != self._layer:
            kind = self.model.anatomy.kind
            raise Unsupported(f"block {self._layer} of {kind} does not attend exactly once")
        super()._leave(block, args, output)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            keys = self._key_positions
            if self.shared is not None:
                keys = torch.cat([self.shared.positions.expand(len(keys), -1), keys], 1)
            distance = self._positions[:, :, None] - keys[:, None, :]
            visible = (distance >= 0) & (distance < (window or torch.inf))
            self._masks[window] = torch.where(visible, 0.0, -torch.inf)
        return self._per_row(self._masks[window])

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Stands in for the model's attention function."""
        self._attended += 1
        layer, key, value = self._layer, head_major(key), head_major(value)
        if self.own is not None:
            if layer in self.own.keys:
                key = torch.cat([self.own.keys[layer], key], 2)
                value = torch.cat([self.own.values[layer], value], 2)
            self.own.keys[layer], self.own.values[layer] = key, value
        if self.shared is None:
            shared = key[:, 0, :0], value[:, 0, :0]
        else:
            shared = self.shared.keys[layer], self.shared.values[layer]

        def show(scores: Tensor) -> None:
            if self.on_scores:
                # A sink shows only if it is part of the model's own softmax.
                (own,) = self.model.anatomy.layout[layer - 1].attention
                keys = mask.shape[-1] + own.extra_keys
                self.on_scores(layer, scores.transpose(0, 1)[..., :keys])

        mask = self._mask(sliding_window).to(query.device)
        scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
        return attend(query, shared, (key, value), mask, scaling, softcap, s_aux, show), None


class FastRunner:
    fork_cost, keeps_drafts = 0.5, True

    def __init__(self, model: Host, prefix: tuple[int, ...]) -> None:
        self.model, self.prefix = model, prefix

    @cached_property
    @torch.inference_mode(False)  # gradients may later pass by them
    @torch.no_grad()
    def memory(self) -> Memory:
        """The keys and values of the prefix."""
        model, tokens = self.model, self.prefix or (0,)  # none at all still needs their shapes
        positions, own, size = (
            model.tensor([range(len(tokens))]),
            self._empty_memory(1),
            len(self.prefix),
        )
        FastPass(model, model.tensor([tokens]), positions, 0, own=own).through(model.depth)
        keys, values = ({layer: t[:, 0, :size] for layer, t in side.items()} for side in own[:2])
        return Memory(keys, values, positions[:, :size])

    def _empty_memory(self, rows: int) -> Memory:
        return Memory({}, {}, self.model.tensor([]).view(rows, 0))

    def after(self, rows: Sequence[Tokens]) -> FastPass:
        tokens = self.model.padded(rows)
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return FastPass(self.model, tokens, places, len(self.prefix), self.memory)

    def recording(self, rows: Sequence[Tokens]) -> FastPass:
        step = self.after(rows)
        step.own = self._empty_memory(len(rows))
        return step

    def writer(self) -> "_Writer":
        return _Writer(self)

    def resumer(self, spans: Sequence[Span]) -> Resume:
        return _Contexts(self, spans).resume

    def batch_size(self, tokens: int, logits: float = 0, kept_bytes: int = 0) -> int:
        fit = self.model.tokens_that_fit(kept_bytes, logits)
        return max(min(fit, self.model.max_tokens) // tokens, 1)

    def writing_size(self, tokens: int, first: int) -> int:
        # Growing a layer's keys and values copies them, but only that layer's.
        kept = 8 * sum(keys.shape[0] * keys.shape[2] for keys in self.memory.keys.values())
        fit = self.model.tokens_that_fit(int(1.25 * kept * tokens / first), 1)
        return min(fit // first, self.model.max_tokens // 2)

    def replay_size(self, spans: Sequence[Span], blocks: float) -> int:
        hidden = self.model.anatomy.hidden
        each = max(3 * u.active + (2 + u.routed) * hidden for u in self.model.anatomy.units)
        kept = int(blocks * (each * self.model.dtype.itemsize + 16 * hidden))
        return self.batch_size(max(end - first for _, first, end in spans), 1, kept)


class _Writer:
    """Each row remembers its own tokens, so a step runs one token a row."""

    def __init__(self, runner: FastRunner) -> None:
        self.runner, self.steps = runner, list[FastPass]()

    def begin(self, rows: Sequence[Tokens]) -> Pass:
        self.steps.append(self.runner.recording(rows))
        return self.steps[-1]

    def advance(
        self, keep: list[int], rows: Sequence[Tokens]
    ) -> tuple[Pass, list[tuple[int, int]]]:
        model, start = self.runner.model, len(self.runner.prefix)
        keys, values, positions = join_rows([step.remembered() for step in self.steps])
        if len(keep) < len(positions):
            kept = model.tensor(keep)
            for side in (keys, values):
                for layer, states in side.items():
                    side[layer] = states.index_select(1, kept.to(states.device))
            positions = positions[kept]
        tokens = model.tensor([row[-1:] for row in rows])
        places = model.tensor([[len(row) - 1] for row in rows])
        # Padding, and draft tokens that were taken back.
        own = Memory(keys, values, positions.masked_fill(positions >= start + places, NEVER))
        self.steps = [FastPass(model, tokens, places, start, self.runner.memory, own)]
        return self.steps[0], [(row, 0) for row in range(len(rows))]


class _Contexts:
    """What comes before each span is recorded once, and only the span runs again."""

    def __init__(self, runner: FastRunner, spans: Sequence[Span]) -> None:
        self.runner, model = runner, runner.model
        contexts: dict[tuple[int, ...], int] = {}
        for tokens, first, _ in spans:
            contexts[tokens] = max(contexts.get(tokens, 1), first)
        recording = runner.recording([tokens[:end] for tokens, end in contexts.items()])
        with torch.no_grad():
            recording.through(model.depth)
        self.context = recording.remembered()
        number = {tokens: index for index, tokens in enumerate(contexts)}
        self.line = model.tensor([number[span.tokens] for span in spans])
        self.first = model.tensor([span.first for span in spans])
        self.length = model.tensor([end - first for _, first, end in spans])
        self.inputs = model.padded([tokens[first:end] for tokens, first, end in spans])

    def resume(self, chosen: Tensor) -> tuple[Pass, Tensor]:
        offsets = torch.arange(int(self.length[chosen].max()), device=chosen.device)
        tokens, places = self.inputs[chosen, : len(offsets)], self.first[chosen, None] + offsets
        start = len(self.runner.prefix)
        step = FastPass(self.runner.model, tokens, places, start, self._visible(chosen))
        return step, torch.zeros_like(chosen)

    def _visible(self, chosen: Tensor) -> Memory:
        """The prefix and the lines of the `chosen` spans, each seeing only its own past."""
        line, memory = self.line[chosen], self.runner.memory
        first, last = int(line.min()), int(line.max()) + 1
        positions = self.context.positions[first:last]
        own = line[:, None] == torch.arange(first, last, device=line.device)
        earlier = positions < len(self.runner.prefix) + self.first[chosen, None, None]
        positions = torch.where(own[:, :, None] & earlier, positions, NEVER).flatten(1)
        keys, values = (
            {n: torch.cat([prefix[n], lines[n][:, first:last].flatten(1, 2)], 1) for n in prefix}
            for prefix, lines in zip(memory[:2], self.context[:2], strict=True)
        )
        before = memory.positions.expand(len(chosen), -1)
        return Memory(keys, values, torch.cat([before, positions], 1))

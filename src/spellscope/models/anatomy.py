"""The one place that knows how architectures are laid out. It goes by structure, not by class."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from spellscope.config import AnatomyOverride
from spellscope.errors import Unsupported
from spellscope.models.devices import is_out_of_memory
from spellscope.models.engines import Engine
from spellscope.models.experts import expert_shape
from spellscope.models.hooks import Path, setting
from spellscope.models.sites import Site, find_site
from spellscope.models.trace import SIZES, Axes, Visit, find_axes, is_hollow, trace
from spellscope.models.units import Units

_RECURRENT = re.compile("Mamba|SSM|Rwkv|Recurrent|DeltaNet|LSTM|Conv1d|ShortConv|Compressor")
_MASKED = -1e3  # no real score is this low
# Mamba-2 pads a sequence to whole chunks, and needs memory by their square. Any size is exact.
_CHUNK = 16


def require_decoder(config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder:
        raise Unsupported(f"{config.model_type} is an encoder-decoder, not a causal language model")


def _lists_in(root: nn.Module) -> list[Any]:
    """Its lists of modules, largest first."""
    lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
    return sorted(lists, key=lambda own: -sum(weight.numel() for weight in own.parameters()))


class Attention(NamedTuple):
    module: nn.Module  # it takes the softmax
    heads: int
    extra_keys: int  # after the tokens' own, such as a learnt sink


class Block(NamedTuple):
    """What a block takes, does and gives."""

    # Its inputs that differ by row and token: its states, and in some models an embedding of
    # the token, or an earlier block's keys.
    carried: dict[Path, Axes]
    attention: list[Attention]
    axes: Axes  # of its states
    streams: tuple[int, ...]  # the other sizes of its states
    extras: int | None  # see `Visit`


@dataclass
class Anatomy:
    """Where a model keeps its blocks, attention and neurons. It needs no weights.

    It is found by running the model on a few tokens, so a model that has one does run.
    """

    network: PreTrainedModel
    override: AnatomyOverride

    def __post_init__(self) -> None:
        require_decoder(self.network.config)
        self.config = self.network.config.get_text_config()
        self.kind: str = self.network.config.model_type
        self.blocks = self._find_blocks()
        self.hidden: int = self.config.hidden_size
        self.vocabulary: int = self.network.get_input_embeddings().weight.shape[0]
        held = (getattr(module, "config", None) for module in self.network.modules())
        self.configs = list({id(c): c for c in held if isinstance(c, PreTrainedConfig)}.values())
        parts = list(dict.fromkeys(inner for block in self.blocks for inner in block.modules()))
        self.mixtures = [module for module in parts if expert_shape(module)]
        self._chunked = [m for m in parts if hasattr(m, "chunk_size") and hasattr(m, "A_log")]
        self._visits, second = (self._trace(size) for size in SIZES)
        self.layout = [self._describe(*pair) for pair in zip(self._visits, second, strict=True)]
        if len({(block.axes, block.streams) for block in self.layout}) > 1:
            raise Unsupported(f"the states of {self.kind} change shape from block to block")
        first, last = self._visits[0].inputs, self._visits[-1].inputs
        kept = self.layout[0].carried.keys() & self.layout[-1].carried.keys()
        if any(
            first[path].numel() < last[path].numel() and last[path][-1] == self.hidden
            for path in kept
        ):
            raise Unsupported(
                f"{self.kind} gathers earlier states beside its blocks' outputs, so a block's "
                "output is not a layer's state"
            )

    @property
    def state_width(self) -> int:
        """Of a block's output. It is a multiple of `hidden` if there are several streams."""
        return torch.Size(self.layout[0].streams).numel()

    @property
    def heads(self) -> list[int]:
        """How many query heads each block has; 0 where it has no softmax attention."""
        return [sum(own.heads for own in block.attention) for block in self.layout]

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer, heads in enumerate(self.heads, 1) if heads]

    @cached_property
    def attention_only(self) -> bool:
        """Whether tokens reach each other by attention alone, so that a mask can hide one."""
        parts = (type(module).__name__ for block in self.blocks for module in block.modules())
        return all(self.heads) and not any(map(_RECURRENT.search, parts))

    @property
    def engine(self) -> Engine:
        """The fastest engine that the structure allows. The self-check has the last word."""
        attention = [own.module for block in self.layout for own in block.attention]
        code = {sys.modules.get(type(module).__module__) for module in attention}
        interface = all(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in code)
        stack = len(attention) == len(self.blocks) and self.layout[0].axes == (0, 1)
        return "fast" if self.attention_only and interface and stack else "plain"

    @cached_property
    def sites(self) -> list[Site]:
        """Each block's neurons. It raises `Unsupported` for a model whose neurons are hidden."""
        path = self.override.ffn_output
        named = [dict(block.named_modules()).get(path or None) for block in self.blocks]
        if path and all(module is None for module in named):
            raise Unsupported(f"anatomy.ffn_output: {self.kind} has no module {path!r}")
        try:
            pairs = zip(self._visits, named, strict=True)
            return [find_site(visit, self.hidden, module) for visit, module in pairs]
        except Unsupported as cause:
            raise Unsupported(
                f"{self.kind} {cause}. Without its neurons, leave neurons and ablation out of "
                "this model's stages."
            ) from None

    @property
    def units(self) -> list[Units]:
        return [site.units for site in self.sites]

    @property
    def no_neurons(self) -> str | None:
        """Why it has no `units`, if so. It is then refused for the neuron stages alone."""
        try:
            return None if self.units else "it has no blocks"
        except Unsupported as cause:
            return str(cause)

    @property
    def neurons(self) -> int:
        """The number of neurons in the widest block."""
        return max(units.width for units in self.units)

    @contextmanager
    def own_code(self) -> Iterator[None]:
        """The model's eager attention: SDPA leaves things out, such as Gemma 2's cap."""
        eager = setting(self.configs, "_attn_implementation", "eager")
        with eager, setting(self._chunked, "chunk_size", _CHUNK):
            yield

    def _find_blocks(self) -> list[nn.Module]:
        depth = getattr(self.config, "num_hidden_layers", None)
        if depth is None:
            raise Unsupported(f"{self.kind} is not one stack of blocks: it has no number of layers")
        if path := self.override.blocks:
            stacks: list[Any] = [dict(self.network.named_modules()).get(path)]
            if not isinstance(stacks[0], nn.ModuleList):
                raise Unsupported(f"anatomy.blocks: {self.kind} has no list of modules {path!r}")
        else:
            stacks = _lists_in(self.network.get_decoder()) or _lists_in(self.network)
        if fitting := [stack for stack in stacks if len(stack) == depth]:
            return list(fitting[0])
        if not stacks:
            raise Unsupported(f"found no list of blocks in {self.kind}")
        raise Unsupported(
            f"{self.kind} counts {depth} layers in a list of {len(stacks[0])} blocks, so a layer's "
            "number would not name one state"
        )

    def _trace(self, size: tuple[int, int]) -> list[Visit]:
        try:
            with self.own_code(), setting(self.configs, "_experts_implementation", "eager"):
                visits, head = trace(self.network.eval(), self.blocks, size)
        except Exception as error:  # unknown model code can fail in any way
            if is_out_of_memory(error):
                raise
            raise Unsupported(f"{self.kind} does not run on tokens alone: {error!r}") from error
        if [visit.block for visit in visits] != self.blocks:
            raise Unsupported(
                f"{self.kind} does not run each of its blocks once and in order, so a layer's "
                "number would not name one state"
            )
        if [shape[:2] for shape in head] != [size]:
            raise Unsupported(f"{self.kind} does not send each token through one output head")
        return visits

    def _describe(self, first: Visit, second: Visit) -> Block:
        axes = find_axes(first.output, second.output)
        if axes is None:
            raise Unsupported(f"the blocks of {self.kind} do not keep one state for each token")
        both = first.inputs.keys() & second.inputs.keys()
        carried = {path: find_axes(first.inputs[path], second.inputs[path]) for path in both}
        streams = tuple(size for axis, size in enumerate(first.output) if axis not in axes)
        known = {path: found for path, found in carried.items() if found}
        return Block(known, self._find_attention(first, second), axes, streams, first.extras)

    def _find_attention(self, first: Visit, second: Visit) -> list[Attention]:
        """Softmaxes over [rows, heads, tokens, keys], whose keys grow with the tokens."""
        (rows, tokens), (_, more) = SIZES
        found = []
        for (owner, scores), (_, other) in zip(first.softmaxes, second.softmaxes, strict=False):
            if scores.ndim < 3 or (scores.shape[-2], other.shape[-2]) != (tokens, more):
                continue
            if not tokens <= scores.shape[-1] < other.shape[-1]:
                continue
            # Without weights, a mask that is kept in a buffer is unknown.
            known = not (owner._buffers and is_hollow(self.network))
            if known and (scores[..., 0, 1:tokens] > _MASKED).any():
                raise Unsupported(f"{self.kind} attends to later tokens, so it is not causal")
            heads = scores.shape[:-2].numel() // rows
            found.append(Attention(owner, heads, scores.shape[-1] - tokens))
        return found

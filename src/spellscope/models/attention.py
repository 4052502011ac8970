"""Attention over keys that all rows share, followed by keys of each row's own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

NEVER = 2**30  # the position of a key that no query may see


class Memory(NamedTuple):
    """The float32 keys and values of earlier tokens, by layer.

    Shared memory is [kv heads, tokens, head width], with positions [1 or rows, tokens].
    A row's own is [kv heads, rows, tokens, head width], with positions [rows, tokens].
    """

    keys: dict[int, Tensor]
    values: dict[int, Tensor]
    positions: Tensor


def join_rows(parts: list[Memory]) -> Memory:
    """Several batches' own memories as one. It empties the parts, so nothing is held twice."""
    if len(parts) == 1:
        return parts[0]
    longest = max(part.positions.shape[1] for part in parts)

    def join(sides: list[dict[int, Tensor]]) -> dict[int, Tensor]:
        return {
            layer: torch.cat([fill(side.pop(layer)) for side in sides], 1) for layer in [*sides[0]]
        }

    def fill(states: Tensor) -> Tensor:
        return pad(states, (0, 0, 0, longest - states.shape[2]))

    positions = [pad(p.positions, (0, longest - p.positions.shape[1]), value=NEVER) for p in parts]
    keys, values = join([part.keys for part in parts]), join([part.values for part in parts])
    return Memory(keys, values, torch.cat(positions))


def head_major(states: Tensor) -> Tensor:
    """[rows, heads, tokens, width] as contiguous float32 [heads, rows, tokens, width]."""
    swapped = states.transpose(0, 1)
    return swapped.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def attend(
    query: Tensor,  # [rows, heads, tokens, width]
    shared: tuple[Tensor, Tensor],
    own: tuple[Tensor, Tensor],
    bias: Tensor,  # [rows, tokens, shared + own keys]
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,  # [heads]: a learnt score that takes weight and gives nothing
    on_scores: Callable[[Tensor], None],  # [kv heads, rows, group, tokens, keys], to change
) -> Tensor:
    """The output [rows, tokens, heads, width].

    The shared keys are never copied for a row, nor any key for a head of its group.
    """
    rows, heads, tokens, _ = query.shape
    kv_heads, split, _ = shared[0].shape
    grouped = query.unflatten(1, (kv_heads, -1)).transpose(0, 1)
    grouped = grouped.to(torch.float32, memory_format=torch.contiguous_format).flatten(2, 3)
    alone = own[0].shape[2] == 1  # one key: a batch of tiny matrix products would be slower

    far = (grouped.flatten(1, 2) @ shared[0].mT).unflatten(1, (rows, -1))
    near = (grouped * own[0]).sum(-1, keepdim=True) if alone else grouped @ own[0].mT
    scores = torch.cat([far, near], -1).unflatten(2, (-1, tokens))
    if softcap:
        scores, scaling = torch.tanh(scores * (scaling / softcap)), softcap
    scores = torch.add(bias[:, None], scores, alpha=scaling)
    keys = scores.shape[-1]
    if sinks is not None:
        sinks = sinks.float().view(kv_heads, 1, -1, 1, 1).expand(-1, rows, -1, tokens, 1)
        scores = torch.cat([scores, sinks], -1)
    on_scores(scores)

    weights = scores.softmax(-1).flatten(2, 3)
    far, near = (weights if sinks is None else weights[..., :keys]).split([split, keys - split], -1)
    output = (far.flatten(1, 2) @ shared[1]).unflatten(1, (rows, -1))
    output = torch.addcmul(output, near, own[1]) if alone else output + near @ own[1]
    output = output.unflatten(2, (-1, tokens)).permute(1, 3, 0, 2, 4)
    output = output.to(query.dtype, memory_format=torch.contiguous_format).contiguous()
    return output.reshape(rows, tokens, heads, -1)

"""Routed experts, run so that their neurons can be read and changed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from spellscope.models.products import linear

# Gets the neurons [tokens, routed * width] and their experts [tokens, routed], which ascend.
Expose = Callable[[Tensor, Tensor], Tensor]


def expert_shape(module: nn.Module) -> tuple[int, int] | None:
    """How many experts, and how wide, if `module` keeps them as transformers' interface does."""
    down = getattr(module, "down_proj", None)
    if not (hasattr(module, "has_gate") and isinstance(down, Tensor) and down.ndim == 3):
        return None
    return len(down), down.shape[1 if module.is_transposed else 2]


def routing(*args: Tensor, **kwargs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The states, the chosen experts and their weights, from the arguments of such a module."""
    states, *choice = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    chosen, weights = sorted(choice, key=Tensor.is_floating_point)
    return states, chosen, weights


def run_experts(module: Any, expose: Expose | None, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Stands in for the module's `forward`. Each expert makes one product for all its tokens."""
    states, chosen, weights = routing(*args, **kwargs)
    tokens, routed = chosen.shape
    chosen, order = chosen.sort(-1)
    experts, by_expert = chosen.flatten().sort(stable=True)
    by_token, counts = by_expert.argsort(), experts.bincount().tolist()

    def project(inputs: Tensor, name: str) -> Tensor:
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias", None)
        parts = [(expert, part) for expert, part in enumerate(inputs.split(counts)) if len(part)]
        output = torch.cat([linear(x, weight[e], None, module.is_transposed) for e, x in parts])
        return output if bias is None else output + bias[experts]

    inputs = states.index_select(0, by_expert // routed)
    if module.has_gate:
        neurons = module._apply_gate(project(inputs, "gate_up_proj"))
    else:
        neurons = module.act_fn(project(inputs, "up_proj"))
    if expose:
        exposed = expose(neurons.index_select(0, by_token).view(tokens, -1), chosen)
        neurons = exposed.reshape(neurons.shape).index_select(0, by_expert)
    output = project(neurons, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        output = module._apply_post_expert_norm(output, experts)
    output = output.index_select(0, by_token).view(tokens, routed, -1)
    return (output * weights.gather(-1, order)[..., None]).sum(1).to(states.dtype)

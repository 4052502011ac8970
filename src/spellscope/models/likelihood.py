"""The log-probability of given tokens. Its gradient takes no memory of its own."""

from typing import Any

import torch
from torch import Tensor


class _LogProbability(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.logs, ctx.targets = logits.log_softmax(-1, dtype=torch.float32), targets[:, None]
        return ctx.logs.gather(1, ctx.targets)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logs, gradient = vars(ctx).pop("logs"), gradient[:, None]
        return logs.exp_().mul_(-gradient).scatter_add_(1, ctx.targets, gradient), None


def log_probability(logits: Tensor, targets: Tensor) -> Tensor:
    """[n] from [n, vocabulary] and [n]. Gradients can go back through it once."""
    return _LogProbability.apply(logits, targets)

"""Many small classifiers trained at once, as batched matrix products."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spellscope.config import ProbeSettings
from spellscope.errors import SpellscopeError
from spellscope.models.products import onednn_linear, suits_onednn


class Fit(NamedTuple):
    """One probe to train. Its seed alone fixes its start and its order of examples."""

    features: Tensor  # [words, width]
    labels: Tensor  # [words]
    train: Tensor  # indices
    test: Tensor
    seed: int

    def schedule(self, batch_size: int) -> tuple[int, int]:
        """Steps in an epoch and examples in a step. Even steps avoid a noisy, tiny last one."""
        steps = -(-len(self.train) // batch_size)
        return steps, -(-len(self.train) // steps)


class Trained(NamedTuple):
    predictions: np.ndarray  # for `test`
    epochs: int


def standardize(features: Tensor, train: Tensor) -> Tensor:
    features = features.float()
    known = features[train]
    mean = known.mean(0)
    deviation = known.sub_(mean).square_().mean(0).sqrt_()
    # A feature that is constant but for rounding would otherwise be blown up into noise.
    return (features - mean).div_(deviation.where(deviation > 1e-6 * mean.abs(), 1))


def initial_weights(widths: Sequence[int], generator: torch.Generator) -> list[Tensor]:
    """Each layer's weight [out, in] and bias [1, out], drawn as `nn.Linear` draws them."""
    return [
        torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        for inputs, outputs in pairwise(widths)
        for shape in ((outputs, inputs), (1, outputs))
    ]


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of one probe's matrices, or of a batch of them. The weight is [out, in]."""
    if inputs.ndim == 2:
        return onednn_linear(inputs, weight, bias)
    output = torch.bmm(inputs, weight.mT)
    return output if bias is None else output.add_(bias)


def _tanh_(values: Tensor) -> Tensor:
    if suits_onednn(values):  # such a CPU's own tanh takes three times as long
        return values.mul_(2).sigmoid_().mul_(2).sub_(1)
    return values.tanh_()


def _forward(inputs: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """The input of each layer, then the logits."""
    values = [inputs]
    for n in range(0, len(weights), 2):
        output = _linear(values[-1], weights[n], weights[n + 1])
        values.append(_tanh_(output) if n + 2 < len(weights) else output)
    return values


def _unbatched(weights: Sequence[Tensor]) -> list[Tensor]:
    """Views of a lone probe's weights as oneDNN takes them: matrices, and vectors for biases."""
    return [weight[0, 0] if n % 2 else weight[0] for n, weight in enumerate(weights)]


class _Probes:
    """The weights of the probes still in training. Adam keeps them in float32."""

    def __init__(self, weights: list[Tensor], rate: float, dtype: torch.dtype) -> None:
        self.rate, self.dtype, self.steps = rate, dtype, weights[0].new_zeros(())
        moments = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
        self.state = [weights, *moments]
        self.keep(torch.arange(len(weights[0]), device=weights[0].device))

    def keep(self, rows: Tensor) -> None:
        self.state = [[tensor[rows] for tensor in tensors] for tensors in self.state]
        first = self.state[0][0]
        self.alone = len(first) == 1 and self.dtype == torch.float32 and suits_onednn(first)
        self.master, self.means, self.squares = (
            _unbatched(tensors) if self.alone else tensors for tensors in self.state
        )
        self.weights = [weight.to(self.dtype) for weight in self.master]

    def predict(self, row: int, inputs: Tensor) -> Tensor:
        own = [weight[row : row + 1].to(self.dtype) for weight in self.state[0]]
        return _forward(inputs[None], own)[-1][0].argmax(-1)

    def epoch(self, data: Tensor, order: Tensor, labels: Tensor, real: Tensor) -> Tensor:
        """Each probe's summed loss. All but `data` are [steps, probes, examples]."""
        picked = labels[..., None]
        pulls = self.steps.new_zeros(*order.shape, self.master[-1].shape[-1])
        pulls.scatter_(-1, picked, (real / -real.sum(-1, keepdim=True))[..., None])
        batch = data.new_empty(order[0].numel(), data.shape[1])
        inputs = batch if self.alone else batch.unflatten(0, order.shape[1:])
        logs = []
        for rows, pull in zip(order.flatten(1), pulls[:, 0] if self.alone else pulls, strict=True):
            torch.index_select(data, 0, rows, out=batch)
            logs.append(self._step(inputs, pull))
        return -(torch.stack(logs).view_as(pulls).gather(-1, picked)[..., 0] * real).sum((0, 2))

    def _step(self, inputs: Tensor, pull: Tensor) -> Tensor:
        """One update, where `pull` is the loss's gradient by the log-probabilities it returns."""
        *values, logits = _forward(inputs, self.weights)
        logs, narrow = logits.log_softmax(-1, dtype=torch.float32), self.dtype != torch.float32
        error = torch._log_softmax_backward_data(pull, logs, -1, torch.float32)
        error = error.to(self.dtype) if narrow else error
        gradients: list[Tensor] = []
        for layer in reversed(range(len(values))):
            by_bias = error.sum(-2, keepdim=not self.alone)
            gradients[:0] = _linear(error.mT, values[layer].mT), by_bias
            if layer:
                error = _linear(error, self.weights[2 * layer].mT)
                error = torch.ops.aten.tanh_backward.default(error, values[layer])
        gradients = [gradient.float() for gradient in gradients] if narrow else gradients
        state = self.master, gradients, self.means, self.squares
        self.steps += 1
        torch._fused_adam_(*state, [], [self.steps] * len(gradients), lr=self.rate, **_ADAM)
        if narrow:
            torch._foreach_copy_(self.weights, self.master)
        return logs


_ADAM: dict = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


@torch.no_grad()
def train(
    fits: Sequence[Fit],
    classes: int,
    settings: ProbeSettings,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Trained]:
    """Train `fits` of one shape and schedule. Each stops by its own training loss."""
    words, width = fits[0].features.shape
    chosen = settings.size(words)
    steps, size = fits[0].schedule(chosen.batch_size)
    data = torch.empty(len(fits), words, width, device=device, dtype=dtype)
    source = resident = None
    for row, fit in enumerate(fits):
        if fit.features is not source or resident is None:
            source, resident = fit.features, fit.features.to(device)
        data[row] = standardize(resident, fit.train.to(device))
    labels = torch.stack([fit.labels for fit in fits]).to(device)

    def padded(indices: Tensor) -> Tensor:
        return torch.nn.functional.pad(indices, (0, steps * size - len(indices))).to(device)

    known = torch.stack([padded(fit.train) for fit in fits])
    counts = torch.tensor([len(fit.train) for fit in fits], device=device)

    hidden = [chosen.hidden] * 2 if settings.kind == "mlp" else []
    # Fits of one fold draw the same numbers, so each draw is made once.
    streams = [(fit.seed, len(fit.train)) for fit in fits]
    generators = {stream: torch.Generator().manual_seed(stream[0]) for stream in set(streams)}
    starts = {
        stream: [weight.to(device) for weight in initial_weights([width, *hidden, classes], draw)]
        for stream, draw in generators.items()
    }
    weights = [torch.stack(layer) for layer in zip(*map(starts.__getitem__, streams), strict=True)]
    probes = _Probes(weights, chosen.learning_rate, dtype)

    active = torch.arange(len(fits), device=device)
    best, stalled = torch.full((len(fits),), torch.inf, device=device), torch.zeros_like(active)
    trained: dict[int, Trained] = {}
    for epoch in range(1, settings.max_epochs + 1):
        shuffles = {
            stream: padded(torch.randperm(stream[1], generator=draw))
            for stream, draw in generators.items()
        }
        order = known[active].gather(
            1, torch.stack([shuffles[streams[i]] for i in active.tolist()])
        )
        real = torch.arange(steps * size, device=device) < counts[active, None]
        order, real = (
            own.view(-1, steps, size).transpose(0, 1).contiguous()
            for own in (order + words * active[:, None], real)
        )
        loss = probes.epoch(data.flatten(0, 1), order, labels.take(order), real) / counts[active]
        if not loss.isfinite().all():
            raise SpellscopeError("A probe's training loss is not finite.")
        stalled = torch.where(loss > best - settings.min_improvement, stalled + 1, 0)
        best = best.minimum(loss)
        done = (stalled >= settings.patience) | (epoch == settings.max_epochs)
        for row in done.nonzero()[:, 0].tolist():
            index = int(active[row])
            predictions = probes.predict(row, data[index, fits[index].test.to(device)])
            trained[index] = Trained(predictions.cpu().numpy(), epoch)
        if done.all():
            break
        if done.any():
            active, best, stalled = active[~done], best[~done], stalled[~done]
            probes.keep(~done)
    return [trained[index] for index in range(len(fits))]

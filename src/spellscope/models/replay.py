"""Replays of a query token with one layer's neurons scaled.

Each (layer, scale) is one more row of its query, which joins the batch at its own layer. One
backward pass then gives the gradients of all of them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from spellscope.models.devices import in_batches
from spellscope.models.likelihood import log_probability
from spellscope.models.model import Model
from spellscope.models.passes import Span
from spellscope.models.units import NONE
from spellscope.text.alignment import Line


class Replay:
    """Replays of `queries`: (line, character position) pairs, line by line."""

    def __init__(
        self, model: Model, prefix: tuple[int, ...], queries: Sequence[tuple[Line, int]]
    ) -> None:
        self.model, self.runner, self.units = model, model.runner(prefix), model.anatomy.units
        # A target of several tokens is replayed with all but its last.
        self.spans = [Span(q.tokens, q.slots[n].query, q.slots[n].end - 1) for q, n in queries]
        self.resume = self.runner.resumer(self.spans)
        self.targets = model.padded([line.target(n) for line, n in queries])
        self.length = model.tensor([span.end - span.first for span in self.spans])
        self.width = max(units.active for units in self.units)
        # [queries, layers, routed]: where each query went, in the layers that were replayed.
        shape = len(queries), model.depth, max(units.routed for units in self.units)
        self.experts = torch.full(shape, NONE, device=model.device)

    def evaluate(self, query: Tensor, layer: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """Return the integrand [requests, active neurons] and the target probability [requests].

        The integrand is the clean activation times the gradient of the probability, so its sum over
        neurons is the derivative of the probability with respect to `scale`. The arguments are CPU
        vectors with an entry for each request, in ascending order of `query`.
        """
        scores = torch.zeros(len(query), self.width, device=self.model.device)
        with torch.enable_grad():
            probabilities = self._in_batches(query, layer, scale, scores)
        return scores, probabilities

    @torch.no_grad()
    def probabilities(self, query: Tensor, layer: Tensor, scale: Tensor) -> Tensor:
        """[requests]: the target's probability, for the same arguments."""
        return self._in_batches(query, layer, scale, None)

    def _in_batches(
        self, query: Tensor, layer: Tensor, scale: Tensor, scores: Tensor | None
    ) -> Tensor:
        def work(batch: Sequence[int]) -> Tensor:
            part = slice(batch[0], batch[-1] + 1)
            own = None if scores is None else scores[part]
            return self._run(query[part], layer[part], scale[part], own)

        blocks = self.model.depth + 1 - float(layer.float().mean())
        size = self.runner.replay_size(self.spans, blocks)
        return torch.cat(list(in_batches(range(len(query)), size, work)))

    def _run(self, query: Tensor, layer: Tensor, scale: Tensor, scores: Tensor | None) -> Tensor:
        device = self.model.device
        chosen, clean = query.unique(return_inverse=True)
        step, firsts = self.resume(chosen.to(device))
        # A scale of 1 needs no row of its own: the clean row serves every layer.
        row, origin = clean.clone(), [torch.arange(len(chosen))]
        scales, requests = {}, {}
        for number in layer.unique().tolist():
            here = layer == number
            scaled = here & (scale != 1)
            row[scaled] = sum(map(len, origin)) + torch.arange(int(scaled.sum()))
            origin.append(clean[scaled])
            step.forks[number], scales[number] = clean[scaled].to(device), scale[here].to(device)
            requests[number] = torch.stack([here.nonzero()[:, 0], row[here], clean[here]]).to(
                device
            )
        chosen, leaves = chosen.to(device), list[Tensor]()

        def scale_neurons(number: int, neurons: Tensor, experts: Tensor | None) -> Tensor | None:
            if number not in requests:
                return None
            request, own_row, clean_row = requests[number]
            at = own_row.to(neurons.device), firsts[clean_row].to(neurons.device)
            activation = neurons.data[at].to(device, torch.float32)
            # In place and unseen by autograd: no gradient that anyone reads flows further back
            # through a scaled row.
            scaled = activation * scales[number][:, None]
            neurons.data[at] = scaled.to(neurons.device, neurons.dtype)
            if scores is None:
                return neurons
            if not neurons.requires_grad:
                neurons = neurons.detach().requires_grad_()
                leaves.append(neurons)
            units = self.units[number - 1]
            routed = units.active - units.dense
            slots = slice(routed, units.active) if experts is None else slice(routed)
            same = None
            if experts is not None:
                went = experts[: len(chosen)][torch.arange(len(chosen)), firsts.to(experts.device)]
                first_seen = self._note_experts(chosen, number, went.to(device))
                same = first_seen[clean_row, :, None] == experts[at].to(device)[:, None]

            def record(gradient: Tensor) -> None:
                score = activation * gradient[at].to(device)
                if same is not None:
                    score = (same.float() @ score.unflatten(1, (units.routed, -1))).flatten(1)
                scores[request, slots] = score

            neurons.register_hook(record)
            return neurons

        step.on_neurons = scale_neurons
        clean_of = torch.cat(origin).to(device)
        owner = chosen[clean_of]
        offsets = torch.arange(int(self.length[chosen].max()), device=device)
        rows, columns = (offsets < self.length[owner, None]).nonzero().T
        logits = step.logits(rows, firsts[clean_of[rows]] + columns)
        targets = self.targets[owner[rows], columns]
        each = log_probability(logits, targets)
        del logits
        joint = each.new_zeros(len(owner), len(offsets)).index_put((rows, columns), each)
        probability = joint.sum(1).exp()
        if scores is not None:
            probability.sum().backward(inputs=leaves)
        return probability.detach()[row.to(device)]

    def _note_experts(self, queries: Tensor, layer: int, experts: Tensor) -> Tensor:
        """The experts [queries, routed] that they were first seen to go to.

        Rounding can settle a router's tie the other way in another row. Scores are matched to
        these experts, so that none lands on another expert's neuron.
        """
        known = self.experts[queries, layer - 1, : experts.shape[1]]
        known = torch.where(known == NONE, experts, known)
        self.experts[queries, layer - 1, : experts.shape[1]] = known
        return known

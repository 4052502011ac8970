"""The method, slowly and literally: one whole sequence at a time through the plain model."""

from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from transformers import GenerationConfig

from spellscope.measure.training import initial_weights


def blocks(network):
    base = network.base_model
    return base.h if hasattr(base, "h") else base.layers


def activation(network, layer):
    """The activation function itself, where the library takes the output projection's input."""
    mlp = blocks(network)[layer - 1].mlp
    return next(getattr(mlp, n) for n in ("act_fn", "act", "activation_fn") if hasattr(mlp, n))


@contextmanager
def hooks(*handles):
    with ExitStack() as stack:
        for handle in handles:
            stack.enter_context(handle)
        yield


def forward(network, ids, **options):
    return network(input_ids=torch.tensor([ids], device=network.device), use_cache=False, **options)


def states(network, ids):
    """[layers, tokens, hidden]: each block's output."""
    kept = []
    with hooks(
        *(b.register_forward_hook(lambda _, a, out: kept.append(out)) for b in blocks(network))
    ):
        forward(network, ids)
    return torch.cat(kept)


def generate(scope, line, room):
    """The text after the colon, by `generate`."""
    network, tokenizer = scope.model.network, scope.prompt.tokenizer
    ids = torch.tensor([scope.prompt.prefix + line.tokens[: line.start + 1]], device=network.device)
    config = GenerationConfig(do_sample=False, max_new_tokens=room, pad_token_id=0, use_cache=False)
    written = network.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config)
    written = written[0, len(scope.prompt.prefix) + line.span.stop :].tolist()
    asked = line.start + 1 - line.span.stop
    ends = [i for i, token in enumerate(written) if i >= asked and token in scope.prompt.stops]
    text = tokenizer.decode(written[: min(ends, default=None)])
    return text.partition(":")[2].split(",")[0].split("\n")[0].strip()


def forced(scope, line):
    """Whether each position's target is the top choice, given the gold prefix."""
    start = len(scope.prompt.prefix)
    best = forward(scope.model.network, scope.prompt.prefix + line.tokens).logits[0].argmax(-1)
    return {n: tuple(best[start + a : start + b - 1].tolist()) for n, (a, b) in line.slots.items()}


def attribution(scope, line, position, layer, steps=20):
    """Equation 2 of the paper."""
    network, (query, end) = scope.model.network, line.slots[position]
    ids, at = scope.prompt.prefix + line.tokens[: end - 1], len(scope.prompt.prefix) + query
    clean = []
    with activation(network, layer).register_forward_hook(
        lambda _, a, out: clean.append(out[0, at])
    ):
        forward(network, ids)
    total = 0
    for k in range(1, steps + 1):
        scaled = (clean[0] * k / steps).requires_grad_()

        def replace(_, args, out, scaled=scaled):
            return torch.cat([out[:, :at], scaled[None, None], out[:, at + 1 :]], 1)

        with activation(network, layer).register_forward_hook(replace):
            probabilities = forward(network, ids).logits[0, at:].softmax(-1)
        joint = torch.stack(
            [p[t] for p, t in zip(probabilities, line.target(position), strict=True)]
        )
        total = total + torch.autograd.grad(joint.prod(), scaled)[0]
    return clean[0] * total / steps


def ablated(network, neurons, first):
    """Zero `neurons` [layers, width] at every token from index `first` on."""

    def zero(layer):
        def hook(_, args, out):
            out = out.clone()
            out[:, first:, torch.from_numpy(neurons[layer - 1])] = 0
            return out

        return activation(network, layer).register_forward_hook(hook)

    return hooks(*(zero(layer) for layer in range(1, len(neurons) + 1)))


def attention(scope, line):
    """[layers, 2]: the renormalized and the raw weight on the word."""
    return head_attention(scope, line).mean(1)


def head_attention(scope, line):
    """[layers, heads, 2]"""
    start = len(scope.prompt.prefix)
    output = forward(scope.model.network, scope.prompt.prefix + line.tokens, output_attentions=True)
    rows = torch.cat(output.attentions)[:, :, [start + index for index in line.readers]]
    raw = rows[..., [start + index for index in line.span]].sum(-1)
    renormalized = raw / rows[..., 1:].sum(-1) if start + line.span.start else raw
    return torch.stack([renormalized.mean(2), raw.mean(2)], 2)


def word_hidden(network, word, first_layer):
    """From `first_layer` on, no later token can attend to the tokens at the indices `word`."""

    def mask(_, args, kwargs):
        hidden = kwargs["attention_mask"].clone()
        hidden[:, :, word[-1] + 1 :, word] = torch.finfo(hidden.dtype).min
        return args, kwargs | {"attention_mask": hidden}

    later = blocks(network)[first_layer - 1 :]
    return hooks(*(block.register_forward_pre_hook(mask, with_kwargs=True) for block in later))


def word_swapped(network, word, first_layer, donor_ids):
    """The input of every block from `first_layer` on is the donor's at the indices `word`."""
    later, theirs = blocks(network)[first_layer - 1 :], {}
    with hooks(
        *(b.register_forward_pre_hook(lambda b, a: theirs.update({b: a[0]})) for b in later)
    ):
        forward(network, donor_ids)

    def swap(block, args):
        hidden = args[0].clone()
        hidden[:, word] = theirs[block][:, word]
        return hidden, *args[1:]

    return hooks(*(block.register_forward_pre_hook(swap) for block in later))


def probe(fit, classes, settings):
    """One probe with autograd and `optim.Adam`. Returns its predictions and its epochs."""
    known = fit.features[fit.train]
    inputs = (fit.features - known.mean(0)) / known.std(0, correction=0)
    size = settings.size(len(fit.labels))
    widths = [inputs.shape[1], *[size.hidden] * 2 * (settings.kind == "mlp"), classes]
    generator = torch.Generator().manual_seed(fit.seed)
    start, layers = initial_weights(widths, generator), []
    for weight, bias in zip(start[::2], start[1::2], strict=True):
        layers += [nn.Linear(*weight.shape[::-1]), nn.Tanh()]
        layers[-2].load_state_dict({"weight": weight, "bias": bias[0]})
    network = nn.Sequential(*layers[:-1])
    optimizer = torch.optim.Adam(network.parameters(), size.learning_rate)
    best, stalled, epochs = torch.inf, 0, 0
    while stalled < settings.patience and epochs < settings.max_epochs:
        order, total = fit.train[torch.randperm(len(fit.train), generator=generator)], 0
        for batch in order.split(fit.schedule(size.batch_size)[1]):
            loss = nn.functional.cross_entropy(network(inputs[batch]), fit.labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch) / len(order)
        stalled = stalled + 1 if total > best - settings.min_improvement else 0
        best, epochs = min(best, total), epochs + 1
    return network(inputs[fit.test]).argmax(1).numpy(), epochs


def gold_log_probability(scope, line, hidden=()):
    """Of the line's letters, if the (layer, head) pairs in `hidden` cannot see the word."""
    network, start = scope.model.network, len(scope.prompt.prefix)

    def mask(layer):
        def hook(_, args, kwargs):
            own = kwargs["attention_mask"].repeat(1, network.config.num_attention_heads, 1, 1)
            first, last = start + line.span.start, start + line.span.stop
            own[:, [head for at, head in hidden if at == layer], last:, first:last] = -torch.inf
            return args, kwargs | {"attention_mask": own}

        return blocks(network)[layer - 1].register_forward_pre_hook(hook, with_kwargs=True)

    with hooks(*map(mask, {layer for layer, _ in hidden})):
        logs = forward(network, scope.prompt.prefix + line.tokens).logits[0, start:].log_softmax(-1)
    places = [at for query, end in line.slots.values() for at in range(query, end - 1)]
    return float(sum(logs[at, line.tokens[at + 1]] for at in places))

"""Each stage as a competent user of other tools would write it, for Llama-like models.

They are batched, sorted by length, and compute no needless logits or weight gradients.
"""

import copy
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import nn

from spellscope.measure.spelling import EXTRA_LETTERS

BATCH = {"cpu": 64, "cuda": 512}


@contextmanager
def attending(network, implementation):
    network.set_attn_implementation(implementation)
    # Given a sliced last token and frozen weights, torch would copy the head once for each row.
    with network.lm_head.register_forward_pre_hook(lambda _, args: args[0].contiguous()):
        yield
    network.set_attn_implementation("eager")


def batches(scope, lines):
    size = BATCH[scope.model.device.type]
    lines = sorted(lines, key=lambda line: len(line.tokens))
    return [lines[start : start + size] for start in range(0, len(lines), size)]


def captum_attributions(scope, line, position, steps):
    """[layers, neurons]. All the steps of a layer are one batch."""
    from captum.attr import IntegratedGradients

    network = scope.model.network
    ids = scope.model.tensor([scope.prompt.prefix + line.tokens[: line.slots[position].query + 1]])
    modules, clean = [block.mlp.act_fn for block in network.model.layers], []

    def probability(module, neurons):
        def replace(_, args, output):
            return torch.cat([output[:, :-1], neurons[:, None].to(output.dtype)], 1)

        with module.register_forward_hook(replace):
            logits = network(ids.expand(len(neurons), -1), logits_to_keep=1, use_cache=False).logits
        return logits[:, 0].float().softmax(-1)

    with attending(network, "sdpa"):
        with ExitStack() as stack:
            for module in modules:
                keep = module.register_forward_hook(
                    lambda _, a, out: clean.append(out[:, -1].float())
                )
                stack.enter_context(keep)
            network.model(ids, use_cache=False)
        scores = [
            IntegratedGradients(partial(probability, module)).attribute(
                neurons, target=line.target(position)[0], n_steps=steps, method="riemann_right"
            )
            for module, neurons in zip(modules, clean, strict=True)
        ]
    return torch.cat(scores).detach().float().cpu()


def _through_five_queries(scope, lines):
    size = BATCH[scope.model.device.type]
    return scope.model.tensor([scope.prompt.prefix + line.tokens[:6] for line in lines]).split(size)


@torch.inference_mode()
def transformers_states(scope, lines):
    """[words, layers, 5, hidden]. The last layer has passed the final norm."""
    network, kept = scope.model.network, []
    with attending(network, "sdpa"):
        for ids in _through_five_queries(scope, lines):
            states = network.model(ids, output_hidden_states=True, use_cache=False).hidden_states
            kept.append(torch.stack([layer[:, -5:] for layer in states[1:]], 1).cpu())
    return torch.cat(kept)


def nnsight_states(scope, lines):
    import nnsight

    # A second model object on the same weights, so that nnsight's hooks slow nothing else.
    network = scope.model.network
    if not hasattr(scope, "traced"):
        scope.traced = nnsight.NNsight(
            copy.deepcopy(network.model, {id(w): w for w in network.parameters()})
        )
        scope.traced._module.set_attn_implementation("sdpa")
    kept = []
    for ids in _through_five_queries(scope, lines):
        with torch.no_grad(), scope.traced.trace(ids, use_cache=False):
            states = torch.stack([block.output[:, -5:] for block in scope.traced.layers], 1).save()
        kept.append(states.cpu())
    return torch.cat(kept)


@torch.inference_mode()
def generate(scope, lines, extra=EXTRA_LETTERS):
    """Each word's output. A row stops at a comma or newline, and a batch at its longest word."""
    network, tokenizer, outputs = scope.model.network, scope.prompt.tokenizer, {}
    stops = [tokenizer.encode(text, add_special_tokens=False)[-1] for text in (",", "\n")]
    with attending(network, "sdpa"):
        for batch in batches(scope, lines):
            ids = scope.model.tensor([scope.prompt.prefix + line.tokens[:2] for line in batch])
            written = network.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=len(batch[-1].word) + extra + 1,
                eos_token_id=stops,
                pad_token_id=stops[0],
            )
            for line, row in zip(batch, written[:, ids.shape[1] :].tolist(), strict=True):
                text = tokenizer.decode(row[: len(line.word) + extra + 1])
                outputs[line.word] = scope.prompt.form.read(text)
    return [outputs[line.word] for line in lines]


@torch.inference_mode()
def generate_and_force(scope, lines):
    """`generate`, and whether each letter is right given the gold ones before it."""
    network, word, right = scope.model.network, len(scope.prompt.prefix), {}
    with attending(network, "sdpa"):
        for batch in batches(scope, lines):
            ids = scope.model.padded([scope.prompt.prefix + line.tokens[:-1] for line in batch])
            kept = ids.shape[1] - word - 2
            said = network(ids[:, :-1], logits_to_keep=kept, use_cache=False).logits.argmax(-1)
            for line, row in zip(batch, (said == ids[:, word + 2 :]).tolist(), strict=True):
                right[line.word] = row[: len(line.word)]
    return generate(scope, lines), [right[line.word] for line in lines]


def generate_ablated(scope, lines, neurons):
    def zero(columns, _, args):
        args[0][:, -1, columns] = 0  # the colon in the first pass, then each new token

    with ExitStack() as stack:
        for block, chosen in zip(scope.model.network.model.layers, neurons, strict=True):
            if chosen.any():
                hook = partial(zero, scope.model.tensor(np.flatnonzero(chosen)))
                stack.enter_context(block.mlp.down_proj.register_forward_pre_hook(hook))
        return generate(scope, lines, extra=0)


@torch.inference_mode()
def eager_attention(scope, lines):
    """[layers]: the mean renormalized weight on the word."""
    word, total = len(scope.prompt.prefix), 0
    for batch in batches(scope, lines):
        ids = scope.model.padded([scope.prompt.prefix + line.tokens[:-1] for line in batch])
        weights = scope.model.network.model(ids, output_attentions=True, use_cache=False).attentions
        rows = torch.stack([layer[:, :, word:] for layer in weights]).float()
        share = (rows[..., word] / rows[..., 1:].sum(-1)).mean(2)
        counts = scope.model.tensor([[len(line.tokens) - 1] for line in batch])
        real = torch.arange(share.shape[2], device=counts.device) < counts
        total = total + (share * real / counts).sum((1, 2))
    return (total / len(lines)).cpu().numpy()


@torch.inference_mode()
def knock_out_each(scope, lines, heads):
    """For each (layer, head), the mean change in the letters' log-probability without the word."""
    network, word = scope.model.network, len(scope.prompt.prefix)
    ids = scope.model.padded([scope.prompt.prefix + q.tokens[: 2 + len(q.word)] for q in lines])
    letters = scope.model.tensor([[len(line.word)] for line in lines])
    real = torch.arange(ids.shape[1] - word - 2, device=ids.device) < letters

    def log_probability():
        logits = network(ids[:, :-1], logits_to_keep=real.shape[1], use_cache=False).logits
        each = logits.float().log_softmax(-1).gather(2, ids[:, word + 2 :, None])[..., 0]
        return float((each * real).sum(1).mean())

    def hide(head, _, args, kwargs):
        mask = kwargs["attention_mask"].repeat(1, network.config.num_attention_heads, 1, 1)
        mask[:, head, word + 1 :, word] = -torch.inf
        return args, kwargs | {"attention_mask": mask}

    with attending(network, "eager"):
        clean, effects = log_probability(), []
        for layer, head in heads:
            attention = network.model.layers[layer - 1].self_attn
            with attention.register_forward_pre_hook(partial(hide, head), with_kwargs=True):
                effects.append(log_probability() - clean)
    return effects


def cross_validate(fit, problems):
    """The mean accuracy of `fit(train features, labels, test features)` over problems and folds."""
    right = [
        fit(features[folds != fold], labels[folds != fold], features[folds == fold])
        == labels[folds == fold]
        for features, labels, folds in problems
        for fold in np.unique(folds)
    ]
    return np.concatenate(right).mean()


def sklearn_probe(settings, size, known, labels, unknown):
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    classifier = MLPClassifier(
        (size.hidden,) * 2,
        activation="tanh",
        alpha=0,
        batch_size=min(size.batch_size, len(labels)),
        learning_rate_init=size.learning_rate,
        max_iter=settings.max_epochs,
        tol=settings.min_improvement,
        n_iter_no_change=settings.patience - 1,  # it stops one epoch after this many
        random_state=0,
    )
    pipeline = make_pipeline(StandardScaler(), classifier).fit(known.float().numpy(), labels)
    return pipeline.predict(unknown.float().numpy())


def torch_probe(device, settings, size, known, labels, unknown):
    known, labels = known.to(device).float(), torch.tensor(labels, device=device)
    mean, deviation = known.mean(0), known.std(0) + 1e-8
    known, width = (known - mean) / deviation, size.hidden
    torch.manual_seed(0)
    layers = [nn.Linear(known.shape[1], width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    network = nn.Sequential(*layers, nn.Linear(width, 26)).to(device)
    optimizer = torch.optim.Adam(network.parameters(), size.learning_rate, fused=True)
    best, stalled = np.inf, 0
    for _ in range(settings.max_epochs):
        total = 0
        for batch in torch.randperm(len(known), device=device).split(size.batch_size):
            loss = nn.functional.cross_entropy(network(known[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total = total + loss.detach() * len(batch) / len(known)
        stalled = stalled + 1 if float(total) > best - settings.min_improvement else 0
        best = min(best, float(total))
        if stalled == settings.patience:
            break
    return network((unknown.to(device) - mean) / deviation).argmax(1).cpu().numpy()

"""The literal versions for any architecture: one whole sequence through the untouched model.

They find neurons by the names that transformers gives them, where the library goes by structure.
"""

import re
import sys
from collections.abc import Mapping
from unittest import mock

import torch
from literal import forward, hooks
from torch.func import functional_call

_FFN_OUTPUT = re.compile(
    r"((mlp|mlp_block|mixer|ffn|feed_forward|shared_experts?|shared_mlp)\."
    r"(down_proj|c_proj|fc2|fc_out|dense_4h_to_h|w2|Wo|output_linear|proj_down|value|2)|^fc2)$"
)
_MIXER_OUTPUT = re.compile(r"(mixer|mamba)\.(out_proj|o_proj)$")


def _first(output):
    return output if torch.is_tensor(output) else output[0]


def _tensors(value):
    if torch.is_tensor(value):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return (
        [t for inner in value for t in _tensors(inner)] if isinstance(value, tuple | list) else []
    )


def parts(block):
    """The block's routed experts and its dense output projection. One of them may be None."""
    named = {
        name: module for name, module in block.named_modules() if not re.search("norm|router", name)
    }
    experts = next((module for name, module in named.items() if name.endswith(".experts")), None)
    dense = [module for name, module in named.items() if _FFN_OUTPUT.search(name)]
    if not dense and experts is None:
        dense = [module for name, module in named.items() if _MIXER_OUTPUT.search(name)]
    assert len(dense) <= 1
    return experts, dense[0] if dense else None


def _routed_neurons(experts):
    if experts is None:
        return 0
    return len(experts.down_proj) * experts.down_proj.shape[1 if experts.is_transposed else 2]


def width(block):
    experts, dense = parts(block)
    inputs = 0 if dense is None else getattr(dense, "in_features", None) or dense.nx
    return _routed_neurons(experts) + inputs


def scaled(block, factors, tokens, seen=None):
    """Multiply the block's neurons by `factors` [neurons] at the slice `tokens`.

    An expert's neuron is scaled by its column of the output weights, in the model's own code.
    `seen` collects what the block's parts were given there.
    """
    (experts, dense), handles, seen = parts(block), [], [] if seen is None else seen
    routed = _routed_neurons(experts)

    def scale_dense(_, args):
        flat = args[0].flatten(0, -2).clone()
        seen.append(flat[tokens].detach().clone())
        flat[tokens] = args[0].flatten(0, -2)[tokens] * factors[routed:]
        return flat.view(args[0].shape)

    def scale_experts(module, args, output):
        if module.down_proj is not weight:
            return output
        seen.append(args[0][tokens].detach())
        columns = factors[:routed].view(len(weight), -1).unsqueeze(2 if module.is_transposed else 1)
        output = output.clone()
        own = tuple(arg[tokens] for arg in args)
        output[tokens] = functional_call(module, {"down_proj": weight * columns}, own)
        return output

    if dense is not None:
        handles.append(dense.register_forward_pre_hook(scale_dense))
    if experts is not None:
        weight = experts.down_proj
        handles.append(experts.register_forward_hook(scale_experts))
    return hooks(*handles)


def attribution(scope, line, position, layer, steps):
    """Equation 2 of the paper, for every neuron of the layer."""
    network, block = scope.model.network, scope.model.anatomy.blocks[layer - 1]
    query, end = line.slots[position]
    ids, at = scope.prompt.prefix + line.tokens[: end - 1], len(scope.prompt.prefix) + query
    total, given = 0, []
    for k in range(1, steps + 1):
        factors = torch.full((width(block),), k / steps, device=network.device, requires_grad=True)
        given.append([])
        with scaled(block, factors, slice(at, at + 1), given[-1]):
            probabilities = forward(network, ids).logits[0, at:].float().softmax(-1)
        joint = probabilities[range(end - query - 1), line.target(position)].prod()
        total = total + torch.autograd.grad(joint, factors)[0]
    # A factor is a share of the clean activation only if no part of the layer feeds another.
    torch.testing.assert_close(given[0], given[-1])
    return total / steps


def ablated(blocks, neurons, first):
    """Zero `neurons` [layers, widest] at every token from index `first` on."""
    kept = ~torch.from_numpy(neurons)
    pairs = zip(blocks, kept.to(next(blocks[0].parameters()).device), strict=True)
    return hooks(*(scaled(b, row[: width(b)], slice(first, None)) for b, row in pairs))


def outputs(network, blocks, ids):
    """Each block's output, in the shape that it has."""
    kept = []

    def keep(_, args, output):
        kept.append(_first(output).clone())

    with hooks(*(block.register_forward_hook(keep) for block in blocks)):
        forward(network, ids)
    return kept


def at_token(states, tokens, index):
    return states.select(list(states.shape).index(tokens), index)


def lens(network, blocks, ids, states):
    """The logits if the last block gave `states`."""

    def replace(_, args, output):
        return states if torch.is_tensor(output) else (states, *output[1:])

    with blocks[-1].register_forward_hook(replace):
        return forward(network, ids).logits[0]


def attention(network, ids, word, readers):
    """[layers with attention, 2]: the renormalized and the raw weight on the word."""
    found = getattr(forward(network, ids, output_attentions=True), "attentions", None) or ()
    square = [
        w for w in found if w is not None and w.ndim == 4 and w.shape[2] == len(ids) <= w.shape[3]
    ]
    rows = [weights[0][:, [word + index for index in readers]] for weights in square]
    return torch.tensor(
        [[(w[..., word] / w[..., 1:].sum(-1)).mean(), w[..., word].mean()] for w in rows]
    )


def _with_inputs_from(network, blocks, other, ids, mix, **options):
    """The logits of `ids` when `mix(ours, theirs)` edits each of the `blocks`' input tensors."""
    theirs = {}

    def keep(block, args, kwargs):
        theirs[block] = [tensor.clone() for tensor in _tensors((args, kwargs))]

    def edit(block, args, kwargs):
        for pair in zip(_tensors((args, kwargs)), theirs[block], strict=True):
            mix(*pair)

    with hooks(*(block.register_forward_pre_hook(keep, with_kwargs=True) for block in blocks)):
        other()
    with hooks(*(block.register_forward_pre_hook(edit, with_kwargs=True) for block in blocks)):
        return forward(network, ids, **options).logits[0]


def word_swapped(network, blocks, ids, word, donor):
    """The logits if all that `blocks` are given at index `word` is the `donor` token's."""
    theirs = (*ids[:word], donor, *ids[word + 1 :])

    def mix(ours, other):
        if len(ids) in ours.shape and not torch.equal(ours, other):
            at_token(ours, len(ids), word).copy_(at_token(other, len(ids), word))

    return _with_inputs_from(network, blocks, lambda: forward(network, theirs), ids, mix)


def word_hidden(network, blocks, ids, word):
    """The logits if no later token can attend to index `word` in `blocks`."""
    code = sys.modules[type(blocks[0]).__module__]
    if not hasattr(code, "eager_attention_forward"):
        return _word_padded(network, blocks, ids, word)
    attend, inside = code.eager_attention_forward, {m for block in blocks for m in block.modules()}

    def masked(module, query, key, value, attention_mask, *args, **kwargs):
        if module in inside:
            attention_mask = attention_mask.clone()
            attention_mask[..., word + 1 :, word] = -torch.inf
        return attend(module, query, key, value, attention_mask, *args, **kwargs)

    with mock.patch.object(code, "eager_attention_forward", masked):
        return forward(network, ids).logits[0]


def _word_padded(network, blocks, ids, word):
    """For older attention code: `blocks` get the model's own mask for a padded word."""
    ones = torch.ones(1, len(ids), dtype=torch.long, device=network.device)
    padded = ones.index_fill(1, ones.new_tensor(word), 0)

    def mix(ours, other):
        if ours.ndim == 4 and ours.shape[1] == 1 and ours.shape[3] == len(ids):
            ours.data = other

    def other():
        return forward(network, ids, attention_mask=padded)

    return _with_inputs_from(network, blocks, other, ids, mix, attention_mask=ones)

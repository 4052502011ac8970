"""Attribution inside routed experts, beside a loop over the model's own forward pass.

python -m benchmarks.mixture

The model is a Qwen3-MoE with random weights, in float32, and every step is evaluated.
"""

import argparse
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.stages import POSITIONS, Race, relative, run_race
from spellscope import Scope
from spellscope.measure import attribute
from spellscope.models.devices import choose_device
from spellscope.models.model import Model
from tests import tiny

STEPS = 20
SHAPE = {
    "num_hidden_layers": 12,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 192,
    "vocab_size": 16384,
}


def random_mixture(**changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **SHAPE | changes))


def literal_loop(scope, line, position):
    """[layers, active neurons]: a forward and a backward pass for each layer and step."""
    network = scope.model.network
    ids = scope.model.tensor([scope.prompt.prefix + line.tokens[: line.slots[position].query + 1]])
    scores = []
    for block in network.model.layers:
        experts, total = block.mlp.experts, 0
        for step in range(1, STEPS + 1):
            factors = []

            def scale(_, args, output, step=step, factors=factors):
                factors.append(torch.full_like(output[0], step / STEPS, requires_grad=True))
                return output * factors[-1]

            def rerun_query(module, args, output, scale=scale):
                # The module's eager code calls its activation once for each expert, in order.
                with module.act_fn.register_forward_hook(scale):
                    last = type(module).forward.__wrapped__(module, *(arg[-1:] for arg in args))
                return torch.cat([output[:-1], last])

            with experts.register_forward_hook(rerun_query):
                logits = network(ids, logits_to_keep=1, use_cache=False).logits[0, 0]
            probability = logits.softmax(-1)[line.target(position)[0]]
            total = total + torch.cat(torch.autograd.grad(probability, factors))
        scores.append(total / STEPS)
    return torch.stack(scores).cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    with choose_device("auto"):
        network = random_mixture()
    scope = Scope(Model(network).use("fast"), tiny.tokenizer())
    words = scope.tokens(tiny.WORDS[: args.words], neurons=True)
    line, layers = scope.prompt.lines(words)[0], range(1, scope.model.depth + 1)

    def run(words, positions):
        result = attribute(scope.model, scope.prompt, words, layers, positions, STEPS, tolerance=0)
        return result.scores[result.queries.index((line.word, 3))]

    many = len(words) * len(POSITIONS)
    ours = {
        "1 at once": partial(run, {line.word: words[line.word]}, [3]),
        f"{many} at once": partial(run, words, POSITIONS),
    }
    theirs = {"literal loop": partial(literal_loop, scope, line, 3)}
    race = Race("one attribution", ours, theirs, relative, (1e-3, 1e-3), {f"{many} at once": many})
    size = f"{network.num_parameters() / 1e6:.0f}M parameters"
    print(size, scope.model.provenance(), f"{torch.get_num_threads()} threads")
    agreed = run_race("attribution", race, scope.model, args.repeats)
    raise SystemExit(0 if agreed else "The answers disagree.")


if __name__ == "__main__":
    main()

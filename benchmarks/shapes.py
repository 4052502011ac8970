"""Models with random weights in a given shape, which need no network."""

import random
from string import ascii_lowercase

import torch
import yaml
from transformers import AutoModelForCausalLM, LlamaConfig

from spellscope import Scope
from spellscope.models.model import Model
from tests import tiny

# Layers, hidden width, FFN width, heads, key heads, vocabulary, words.
SHAPES = {
    "8b": (32, 4096, 14336, 32, 8, 128256, 19724),
    "small": (4, 64, 192, 4, 2, 1024, 200),
    "wordy": (2, 32, 96, 4, 2, 10_500, 10_000),
}


def random_scope(shape, device, dtype):
    depth, hidden, neurons, heads, key_heads, vocabulary, count = SHAPES[shape]
    draw = random.Random(0)
    # Lengths from 5 with a mean near 7.5, as in real vocabularies.
    lengths = [5 + min(int(draw.expovariate(1 / 3)), 10) for _ in range(count)]
    words = ["".join(draw.choices(ascii_lowercase, k=length)) for length in lengths]
    # Every embedding row gets a token to decode to.
    extra = [f" {number}" for number in range(vocabulary - count - 400)]
    config = LlamaConfig(
        num_hidden_layers=depth,
        hidden_size=hidden,
        intermediate_size=neurons,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    with device:
        network = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    return Scope(Model(network), tiny.tokenizer(extra, words=words))


def write_study(folder, scope, **settings):
    """Save the model, and return the path of a config that studies it on one task."""
    scope.model.network.save_pretrained(folder / "model")
    scope.prompt.tokenizer.save_pretrained(folder / "model")
    models = [{"name": "random", "source": str(folder / "model")}]
    config = {"models": models, "tasks": [{"name": "space"}]} | settings
    (folder / "study.yaml").write_text(yaml.safe_dump(config))
    return folder / "study.yaml"

"""Teaches a toy model to spell the 300 words of checkpoints.yaml, and saves it three times."""

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from spellscope import Scope
from spellscope.config import DatasetSettings
from spellscope.models.model import Model
from spellscope.text.dataset import build_dataset, sample

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
network = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=4, **shape))
scope = Scope(Model(network), tokenizer)
prefix, shown = scope.prompt.prefix, scope.prompt.form.alphabet.demonstrations
words = sample(build_dataset(scope.vocabulary, DatasetSettings(), shown, seed=0).words, 300)
rows = [torch.tensor(prefix + line.tokens) for line in scope.prompt.lines(words)]
tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
optimizer = torch.optim.Adam(network.requires_grad_().parameters(), 0.003, fused=True)

for step in range(601):
    if step in (0, 200, 600):
        network.save_pretrained(f"checkpoints/step{step}")
    batch = tokens[torch.randperm(len(rows))[:24]]
    answers = batch[:, len(prefix) + 2 :]
    states = network.model(batch.clamp(min=0)).last_hidden_state[:, len(prefix) + 1 : -1]
    logits = network.lm_head(states[answers >= 0])
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits, answers[answers >= 0]).backward()
    optimizer.step()

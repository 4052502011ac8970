"""Teaches SmolLM2-135M to spell with a small LoRA, and saves it twice for adapter.yaml."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from spellscope.config import DatasetSettings, Task
from spellscope.text.alignment import Prompt
from spellscope.text.dataset import build_dataset, held_out
from spellscope.text.prompt import Format
from spellscope.text.vocabulary import word_tokens

BASE, STEPS, BATCH = "HuggingFaceTB/SmolLM2-135M", 30, 8

torch.manual_seed(0)
settings, tokenizer = DatasetSettings(), AutoTokenizer.from_pretrained(BASE)
prompt = Prompt(tokenizer, Format(Task(), settings.alphabet))
vocabulary = word_tokens(tokenizer, settings.alphabet)
dataset = build_dataset(vocabulary, settings, settings.alphabet.demonstrations, seed=0).words
# A study samples from the start of this order, so these words are not among its first thousand.
lines = prompt.lines(held_out(dataset, 1000, STEPS * BATCH))

lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
network = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), lora)
optimizer = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], 0.001)

for step in range(1, STEPS + 1):
    rows = [torch.tensor(prompt.prefix + line.tokens) for line in lines[step - 1 :: STEPS]]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    answers = tokens[:, len(prompt.prefix) + 2 :]
    logits = network(tokens.clamp(min=0), logits_to_keep=answers.shape[1] + 1).logits[:, :-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step in (10, STEPS):
        print(f"step {step}: loss {loss.item():.2f}")
        network.save_pretrained(f"adapters/step{step}")

"""Tiny random models of each architecture, and a tokenizer made for them."""

import functools
import random
from string import ascii_lowercase

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from spellscope import Scope
from spellscope.models.model import Model

_random = random.Random(0)
WORDS = sorted({"".join(_random.choices("aeilnost", k=_random.randint(5, 8))) for _ in range(120)})
GERMAN = ["Größe", "können", "Bäume", "fröhlich", "Straße"]
KANA = ["さくら", "ありがとう", "テスト"]

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
# Windows are shorter than the prompt, and caps low enough to bite.
ARCHITECTURES = {
    "llama": {},
    "gemma": {},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {},
    "mistral": {"sliding_window": 7},
    "phi3": {"sliding_window": 12},
    "olmo2": {},
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt2": {},
}


def tokenizer(extra=(), bos=True, eos=False, words=WORDS):
    """Byte-level BPE with a token for each word and for each spaced letter of a-z."""
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [f" {word}" for word in [*ascii_lowercase, ":", "hello", "world", "orange", *words]]
    texts += ["hello", "null", " null", " false", *(f" {word}" for word in GERMAN), *KANA, *extra]
    pieces = [level.pre_tokenize_str(text)[0][0] for text in texts]
    vocabulary = dict.fromkeys(["<s>", "</s>", *sorted(level.alphabet()), *pieces])
    ids = {piece: index for index, piece in enumerate(vocabulary)}
    backend = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    split = pre_tokenizers.Split(Regex(r"[ /]?\p{L}+| ?[^\s\p{L}]|\s"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, level])
    backend.decoder = decoders.ByteLevel()
    template = " ".join(["<s>"] * bos + ["$A"] + ["</s>"] * eos)
    backend.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def config(kind="llama", **changes):
    shape = _SHAPE | ARCHITECTURES.get(kind, {})
    if kind == "gpt2":
        shape = {"n_embd": 32, "n_layer": 3, "n_head": 4}
    # More embedding rows than tokens, as Qwen has. Large weights make every part matter.
    common = {"vocab_size": 448, "initializer_range": 0.2, "max_position_embeddings": 256}
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return AutoConfig.for_model(kind, **shape | common | special | changes)


def network(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config(kind, **changes), attn_implementation="eager")


def scope(
    kind="llama", task=None, alphabet="english", text=None, device="cpu", engine="auto", **changes
):
    model = Model(network(kind, **changes).to(device)).use(engine)
    return Scope(model, text or tokenizer(), task, alphabet)


def save(folder, model=None):
    (model or network()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def train(model, steps, seed=0):
    """Teach a tiny model to spell WORDS, so that its outputs are partly right."""
    prompt = Scope(Model(model), tokenizer()).prompt
    ids = {word: prompt.tokenizer.encode(f" {word}", add_special_tokens=False)[0] for word in WORDS}
    rows = [torch.tensor(prompt.prefix + line.tokens) for line in prompt.lines(ids)]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    inputs = labels.clamp(min=0)
    labels[:, : len(prompt.prefix) + 2] = -100
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam(model.requires_grad_().parameters(), 0.01)
    for _ in range(steps):
        batch = torch.randperm(len(rows))[:40]
        optimizer.zero_grad()
        model(input_ids=inputs[batch], labels=labels[batch]).loss.backward()
        optimizer.step()
    return model.requires_grad_(False)


CHAT = (
    "{{ bos_token }}Today is {{ strftime_now('%d %b %Y') }}.{% for turn in messages %}"
    "<|{{ turn.role }}|>\n{{ turn.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


@functools.cache
def trained_tokenizer(kind):
    """A small `byte-level` or `sentencepiece` BPE, in which WORDS take from one token to many."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, letters = decoders.ByteLevel(), [*map(chr, range(33, 127)), "Ċ", "Ġ"]
    else:
        pieces = [pre_tokenizers.Metaspace(prepend_scheme="first")]
        pieces += [pre_tokenizers.Split(Regex(r"▁?\p{L}+|▁?[^\p{L}]"), "isolated")]
        backend.pre_tokenizer = pre_tokenizers.Sequence(pieces)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        letters = [*map(chr, range(33, 127)), "\n", "▁"]
    turns = [f"<|{name}|>" for name in ("system", "user", "assistant", "end")]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>", "<unk>", *turns], initial_alphabet=letters
    )
    common = [*WORDS[::25], *ascii_lowercase, "yes", "no"] * 20
    backend.train_from_iterator([f'{word} {word} "{word}' for word in common + WORDS], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT, **special)

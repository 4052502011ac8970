"""Tokenizers as training leaves them, and the token that starts a prompt."""

import io
import json

import pytest
import sentencepiece
import tiny
from folders import POINTER, edit_json, load, truncate
from tokenizers.processors import TemplateProcessing

from spellscope import Scope
from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.models.loading import load_tokenizer
from spellscope.models.model import Model
from spellscope.text.alignment import Prompt

WORDS = tiny.WORDS[:6]


def pad(tokenizer):
    tokenizer.pad_token = "</s>"
    tokenizer(["a", "b c"], padding="max_length", truncation=True, max_length=9)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_callers_padding_changes_nothing_and_is_left_alone(when):
    clean, tokenizer = tiny.scope(), tiny.tokenizer()
    if when == "before":
        pad(tokenizer)
    state = tokenizer.backend_tokenizer.to_str()
    scope = tiny.scope(text=tokenizer)
    if when == "after":
        pad(tokenizer)
        pad(scope.prompt.tokenizer)
        state = tokenizer.backend_tokenizer.to_str()
    assert scope.spell(WORDS).equals(clean.spell(WORDS))
    for prompt in (scope.prompt, Prompt(tokenizer, clean.prompt.form)):
        assert prompt.prefix == clean.prompt.prefix
        assert prompt.lines({"false": 0}) == clean.prompt.lines({"false": 0})
    assert tokenizer.backend_tokenizer.to_str() == state


def test_padding_and_dropout_saved_in_the_files_are_ignored(tmp_path):
    tokenizer = tiny.tokenizer()
    pad(tokenizer)
    tokenizer.backend_tokenizer.model.dropout = 0.5
    tokenizer.save_pretrained(tiny.save(tmp_path))
    assert load(tmp_path).prompt.prefix == tiny.scope().prompt.prefix


@pytest.mark.parametrize(
    ("kind", "own", "setting", "token", "origin"),
    [
        ("gemma", False, "auto", "<s>", "restored"),
        ("gemma3_text", False, "auto", "<s>", "restored"),
        ("gemma", True, "auto", "<s>", "tokenizer"),
        ("gemma", True, False, None, "setting"),
        ("gemma", False, False, None, "setting"),
        ("llama", False, "auto", None, "tokenizer"),
        ("llama", False, True, "<s>", "setting"),
        ("llama", True, True, "<s>", "tokenizer"),
    ],
)
def test_the_bos(tmp_path, kind, own, setting, token, origin):
    network, tokenizer = tiny.network(kind), tiny.tokenizer(bos=own)
    network.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "text")
    loaded = load(tmp_path / "model", tokenizer=str(tmp_path / "text"), bos=setting)
    wanted = tiny.scope(text=tiny.tokenizer(bos=bool(token))).prompt.prefix
    for scope in (loaded, Scope(Model(network), tokenizer, bos=setting)):
        assert (scope.prompt.prefix, scope.prompt.bos) == (wanted, (token, origin))
        assert scope.prompt.tokenizer.encode("a").count(0) == bool(token)
    assert tokenizer.encode("a").count(0) == own


def test_a_bos_that_the_tokenizer_no_longer_names_comes_from_the_config():
    tokenizer = tiny.tokenizer(bos=False)
    tokenizer.bos_token = None
    assert tiny.scope("gemma", text=tokenizer).prompt.prefix == tiny.scope().prompt.prefix
    with pytest.raises(SpellscopeError, match="needs a BOS"):
        tiny.scope("gemma", text=tokenizer, bos_token_id=None)


def test_llama_3_gets_its_bos_back():
    tokenizer = tiny.tokenizer(bos=False)
    tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
    assert tiny.scope(text=tokenizer).prompt.bos == ("<|begin_of_text|>", "restored")


def test_a_bos_that_only_the_settings_ask_for(tmp_path):
    tiny.tokenizer(bos=False).save_pretrained(tiny.save(tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=True)
    assert load(tmp_path).prompt.bos == ("<s>", "restored")


def test_a_doubled_bos_is_made_single():
    tokenizer = tiny.tokenizer()
    twice = TemplateProcessing(single="<s> <s> $A", special_tokens=[("<s>", 0)])
    tokenizer.backend_tokenizer.post_processor = twice
    assert tiny.scope(text=tokenizer).prompt.prefix == tiny.scope().prompt.prefix


def test_a_byte_level_vocabulary_under_llamas_class_keeps_its_spaces(tmp_path):
    edit_json(tiny.save(tmp_path) / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert load(tmp_path).prompt.prefix == tiny.scope().prompt.prefix


@pytest.fixture(scope="module")
def pieces():
    """A SentencePiece model like Llama 2's."""
    text = [f"{word} : {' '.join(word)}," for word in [*tiny.WORDS[:9], "hello", "world", "orange"]]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text * 5),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizer"}])
def test_only_a_tokenizer_model(tmp_path, pieces, settings):
    tiny.network().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    scope, own = load(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=pieces)
    shots = scope.prompt.form.demonstrations()
    assert list(scope.prompt.prefix) == own.encode(shots, add_bos=True)
    assert scope.tokens(["hello"]) == {"hello": own.piece_to_id("▁hello")}
    truncate(tmp_path / "tokenizer.model")
    with pytest.raises(SpellscopeError, match="tokenizer.model is truncated"):
        load(tmp_path)
    (tmp_path / "tokenizer.model").write_text(POINTER)
    with pytest.raises(SpellscopeError, match="tokenizer.model is a Git LFS pointer"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_tokenizer_file_is_named(tmp_path, name):
    truncate(tiny.save(tmp_path) / name)
    with pytest.raises(SpellscopeError, match=f"{name} is truncated"):
        load(tmp_path)
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(SpellscopeError, match=f"{name} is a Git LFS pointer"):
        load_tokenizer(tmp_path, ModelEntry(name="any", source="any"))


@pytest.mark.parametrize("kind", ["llama", "gemma", "gpt2", "qwen2"])
def test_no_tokenizer_is_made_up(tmp_path, kind):
    tiny.network(kind).save_pretrained(tmp_path)
    with pytest.raises(SpellscopeError, match="no tokenizer files"):
        load(tmp_path)


def test_a_tokenizer_of_a_larger_model_is_refused():
    with pytest.raises(SpellscopeError, match="more tokens than the model's 300"):
        tiny.scope(vocab_size=300).spell(WORDS)

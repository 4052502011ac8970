"""Vocabularies, prompts, alignment and word lists."""

import os
import unicodedata
from pathlib import Path

import pytest
import tiny

from spellscope.config import Alphabet, DatasetSettings, ModelEntry, Task
from spellscope.errors import SpellscopeError
from spellscope.models.loading import load_config, load_tokenizer
from spellscope.text import wordlist
from spellscope.text.alignment import Prompt
from spellscope.text.dataset import build_dataset, held_out, sample
from spellscope.text.prompt import Format
from spellscope.text.sequences import count_common_prefix
from spellscope.text.vocabulary import decode_in_place, word_tokens

ENGLISH = Alphabet.model_validate("english")
ENTRY = ModelEntry(name="any", source="any")
TABLE_1 = {"llama3-8b": (19724, 128256), "qwen2.5-7b": (18973, 152064), "amber": (6130, 32000)}


@pytest.fixture(scope="module", params=TABLE_1)
def folder(request):
    if "SPELLSCOPE_TOKENIZERS" not in os.environ:
        pytest.skip("SPELLSCOPE_TOKENIZERS does not name a folder with the paper's tokenizers")
    return Path(os.environ["SPELLSCOPE_TOKENIZERS"], request.param)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(folder, ENTRY)


@pytest.fixture(scope="module")
def dataset(tokenizer):
    return build_dataset(
        word_tokens(tokenizer, ENGLISH), DatasetSettings(), ENGLISH.demonstrations, 0
    ).words


def test_table_1(folder, dataset):
    assert (len(dataset), load_config(folder, ENTRY).vocab_size) == TABLE_1[folder.name]
    assert set(dataset.word[~dataset.used]) == set(ENGLISH.demonstrations)


@pytest.mark.parametrize(("separator", "closing"), [(" ", ","), ("/", "/,")])
def test_every_word_aligns(folder, tokenizer, dataset, separator, closing):
    def spelled(word):
        return f"{word} :{separator}{separator.join(word)}{closing}"

    prompt = Prompt(tokenizer, Format(Task(separator=separator), ENGLISH))
    shots = " ".join(map(spelled, ["hello", "world", "orange"]))
    lines = prompt.lines(sample(dataset))
    natural = tokenizer([f"{shots} {spelled(line.word)}" for line in lines]).input_ids
    assert prompt.prefix.count(tokenizer.bos_token_id) == (folder.name != "qwen2.5-7b")
    texts = dict(enumerate(decode_in_place(tokenizer, [[i] for i in range(len(tokenizer))])))
    for line, ids in zip(lines, natural, strict=True):
        # Amber prefers several pieces for a few of its own tokens. The word must still be one.
        assert list(prompt.prefix) == ids[: len(prompt.prefix)]
        assert list(line.tokens[1:]) == ids[1 - len(line.tokens) :]
        assert texts[line.tokens[0]] == f" {line.word}"
        for n, letter in enumerate(line.word, 1):
            assert [texts[token].strip(separator) for token in line.target(n)] == [letter]


@pytest.mark.parametrize(
    ("name", "word"), [("russian", "щёлкать"), ("kana", "ぬいぐるみ"), ("german", "Größe")]
)
@pytest.mark.parametrize("separator", [" ", "/"])
def test_the_query_is_the_last_token_that_no_letter_changes(tokenizer, name, word, separator):
    form = Format(Task(separator=separator), Alphabet.model_validate(name))
    prompt = Prompt(tokenizer, form)
    (line,) = prompt.lines({word: 0})
    for n, slot in line.slots.items():
        texts = [f"a :{form.answer(word[: n - 1] + letter)}," for letter in form.alphabet.letters]
        encodings = tokenizer(texts, add_special_tokens=False).input_ids
        common = encodings[0][: count_common_prefix(*encodings)]
        assert list(line.tokens[1 : slot.query + 1]) == common[1:]
        assert decode_in_place(tokenizer, [line.tokens[1 : slot.end]])[0].endswith(word[n - 1])


def test_a_token_with_two_letters_is_refused(tokenizer):
    with pytest.raises(SpellscopeError, match="holds two characters"):
        Prompt(tokenizer, Format(Task(separator=""), ENGLISH)).lines({"token": 0})


@pytest.mark.parametrize("bos", [True, False])
def test_a_bos_exactly_when_the_tokenizer_adds_one_and_never_an_eos(bos):
    prompt = Prompt(tiny.tokenizer(bos=bos, eos=True), Format(Task(), ENGLISH))
    assert (prompt.prefix.count(0), prompt.prefix.count(1)) == (bos, 0)


@pytest.mark.parametrize(
    ("task", "text", "answer"),
    [
        ({"shots": 1}, "hello : h e l l o,", "f a l s e"),
        ({"shots": 1, "kind": "reverse"}, "hello : o l l e h,", "e s l a f"),
        ({"kind": "nth"}, "hello 2 : e, world 4 : l, orange 1 : o,", "f"),
        ({"demonstrations": ["ab"], "separator": ", "}, "ab :, a, b,;", ", f, a, l, s, e,"),
        ({"demonstrations": ["ab"], "separator": "\n"}, "ab :\na\nb,", "f\na\nl\ns\ne"),
    ],
)
def test_formats(task, text, answer):
    form = Format(Task(**task), ENGLISH)
    letters = form.questions("false")[0].letters
    assert form.demonstrations() == text
    assert form.read(form.answer(letters) + form.terminator + " more") == answer
    assert form.pieces(answer)[: len(letters)] == list(letters)


def test_samples_are_seeded_nested_and_alike_across_vocabularies():
    def order(words, seed=0, **settings):
        return build_dataset(dict.fromkeys(words, 0), DatasetSettings(**settings), [], seed).words

    whole = list(sample(order(tiny.WORDS)))
    assert list(sample(order(tiny.WORDS[::-1], max_words=10))) == whole[:10]
    assert list(sample(order(whole[::2]))) == whole[::2]
    assert list(sample(order(tiny.WORDS, seed=1))) != whole
    assert list(sample(order(tiny.WORDS), 10**6)) == whole
    assert set(held_out(order(tiny.WORDS), 100, None)) == set(whole[100:])
    assert not held_out(order(tiny.WORDS), None, 5)
    with pytest.raises(SpellscopeError, match="dataset is empty: no token"):
        order(tiny.WORDS, min_length=30)


FILES = {
    "plain": "null\nfalse\nGröße\n",
    "windows": "\ufeffnull\r\n\r\n  false \t\r\nGröße",
    "old mac": "null\rfalse\rGröße",
    "decomposed": unicodedata.normalize("NFD", "null\nfalse\nGröße"),
    "heading": "Word\nnull\nfalse\nGröße",
    "title": "My words, 2026\n\nword\nnull\nfalse\nGröße",
    "trailing commas": "null,\nfalse,\nGröße,",
    "csv": 'id,word,note\n1,null,"a, b"\n2, "false","two\nlines"\n,,\n3,Größe,',
    "tsv": "word\tcount\nnull\t1,5\nfalse\t2\nGröße\t3",
    "semicolons": "Wortliste;;\n\nid; WORD ;rate\n1;null;0,5\n2;false;1,5\n3;Größe;2,0",
    "quoted": '"null"\n"false"\n"Größe"',
    "counts": "null 900\nfalse  80\nGröße 7",
    "counts first": "    900 null\n     80 false\n      7 Größe",
    "ranks and rates": "1\tnull\t0,5\n2\tfalse\t1e-3\n3\tGröße\t12%",
    "thousands": "null 1,900\nfalse 1,080\nGröße 7",
    "counts in csv": "null, 900\nfalse, 80\nGröße, 7",
    "counts with a heading": "word count\nnull 900\nfalse 80\nGröße 7",
    "counts with a title": "Counts\nnull 900\nfalse 80\nGröße 7",
    "numbered": "1. null\n2. false\n3. Größe",
    "hunspell": "3\nnull/SM\n# rare\nfalse\nGröße/n po:noun",
    "hunspell without flags": "3\nnull\nfalse\nGröße",
    "hunspell without a count": "null/SM\nfalse/1,2\nGröße",
}


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_word_lists_as_people_keep_them(tmp_path, text):
    (tmp_path / "words").write_bytes(text.encode())
    assert wordlist.read_word_list(tmp_path / "words").words == ["null", "false", "Größe"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n\n", "holds no words"),
        (b"id,term\n1,null", "none is named 'word'"),
        (b"word,word\na,b", "two columns"),
        (b"null NOUN 9\nfalse ADJ 8", "none is named 'word'"),
        (b"null,false,true", "none is named 'word'"),
        (b'word,n\n"null,1\ntrue,3\nfalse",2\n', "quotation mark on line 2"),
        (b'word,n\n\nnull,"1\ntrue,3\nfalse,"2\n', "quotation mark on line 3"),
        (b'word,n\nnull,"1\nfalse,2\n', "quotation mark"),
        ("null\n".encode("utf-16"), "UTF-8"),
        ("Größe".encode("latin-1"), "UTF-8"),
        (b"a" * 2000, "larger than the limit"),
    ],
)
def test_unclear_word_lists_are_refused(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(wordlist, "MAX_BYTES", 1000)
    (tmp_path / "words").write_bytes(content)
    with pytest.raises(SpellscopeError, match=cause):
        wordlist.read_word_list(tmp_path / "words")


@pytest.mark.parametrize(
    ("text", "words", "skipped"),
    [
        ('null\n"false\ntrue\nsize"\nlast', ["null", '"false', "true", 'size"', "last"], []),
        ("null\nand/or\nword of mouth\nword", ["null", "and/or", "word of mouth", "word"], []),
        ("word 9\nnull 8", ["word", "null"], []),
        ('null\t9\n"\t8\nword\t7\n"\t6', ["null", '"', "word", '"'], []),
        ("null 9\nice cream 8\n2020 7\ntrue 6", ["null", "true"], ["ice cream 8", "2020 7"]),
        ("2\nnull/S\nand\\/or/S", ["null", "and/or"], ["2"]),
        ("Mine\nid,word\n1,null\n2,\ntrue", ["null"], ["Mine", "2,", "true"]),
        ("don't\nword\nnull", ["null"], ["don't", "word"]),
    ],
)
def test_every_line_is_an_entry_or_is_reported(tmp_path, text, words, skipped):
    (tmp_path / "words").write_text(text)
    found = wordlist.read_word_list(tmp_path / "words")
    assert (found.words, [line for line, _ in found.skipped]) == (words, skipped)
    dropped = build_dataset(
        {"null": 0}, DatasetSettings(min_length=4), [], 0, words, None, found[1]
    )[1]
    assert sorted(["null", *dropped.word]) == sorted(words + skipped)

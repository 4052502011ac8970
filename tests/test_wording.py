"""Words of several tokens, templates, chat and questions, against the literal versions."""

import os
import random
from collections import Counter
from pathlib import Path

import literal
import numpy as np
import pytest
import tiny
import torch
from pydantic import ValidationError
from torch.testing import assert_close

from spellscope import Scope
from spellscope.analysis.mistakes import classify
from spellscope.config import Alphabet, DatasetSettings, ModelEntry, ProbeSettings, Task
from spellscope.errors import SpellscopeError
from spellscope.measure import attention_to_word, attribute, hidden_states, logit_lens
from spellscope.measure.causal import block, swap
from spellscope.measure.probes import Targets, predict_from_prefix
from spellscope.measure.spelling import Decoder
from spellscope.models import passes
from spellscope.models.loading import load_tokenizer
from spellscope.models.model import Model
from spellscope.text.alignment import Prompt
from spellscope.text.dataset import build_dataset, held_out, sample, with_columns
from spellscope.text.donors import pair_up
from spellscope.text.folds import assign_folds
from spellscope.text.given import items_for
from spellscope.text.items import word_of
from spellscope.text.prompt import Format
from spellscope.text.vocabulary import decode_in_place

ENGLISH, LAYERS = Alphabet.model_validate("english"), [1, 2, 3]
CANDIDATES = sorted({(word * 2)[:size] for word in tiny.WORDS for size in range(3, 11)})
TASKS = {
    "default": Task(shots=2),
    "template": Task(template='Spell "{word}" as{answer}.\n', separator="-", shots=1),
    "chat": Task(template="Spell {word}.{answer}", chat=True, system="Be brief.", shots=1),
    "count": Task(kind="count", shots=2),
    "nothing before the word": Task(shots=0),
}


@pytest.fixture(
    params=[
        (task, *rest)
        for task in TASKS
        for rest in (("byte-level", "fast"), ("sentencepiece", "fast"), ("byte-level", "plain"))
    ],
    ids="-".join,
)
def case(request, device):
    """A scope, and two words for each number of tokens from 1 to 4."""
    task, kind, engine = request.param
    model = Model(tiny.network().to(device)).use(engine)
    bos = task != "nothing before the word"
    scope = Scope(model, tiny.trained_tokenizer(kind), TASKS[task], bos=bos)
    placed, chosen = scope.prompt.place(CANDIDATES), []
    for count in (1, 2, 3, 4):
        first, *others = (word for word in placed if len(placed[word].tokens) == count)
        chosen += [first, next(word for word in others if word[0] != first[0])]
    words = [
        (word, first[0])
        for first, second in zip(chosen[::2], chosen[1::2], strict=True)
        for word in (first, second)
    ]
    return scope, scope.tokens(words if task == "count" else chosen, neurons=True)


def test_states_attention_and_attributions(case):
    scope, words = case
    model, prompt, start = scope.model, scope.prompt, len(scope.prompt.prefix)
    n = 3 if prompt.form.spells else 1
    states = hidden_states(model, prompt, words, [0, *LAYERS], [n])
    scores = attribute(model, prompt, words, [2], [n], steps=2, tolerance=0).scores
    weights = attention_to_word(model, prompt, words)
    assert len(logit_lens(model, prompt, words, LAYERS, [n])) == 3 * len(words)
    for row, line in enumerate(prompt.lines(words)):
        plain = literal.states(model.network, prompt.prefix + line.tokens).cpu()
        ours = torch.stack([states[layer, n][row] for layer in LAYERS])
        assert_close(ours, plain[:, start + line.slots[n].query], atol=2e-4, rtol=1e-4)
        embedding = model.network.model.embed_tokens.weight[line.tokens[line.span[-1]]]
        assert_close(states[0, n][row], embedding.cpu())
        ours = weights[weights.word == word_of(line.word)][["weight", "raw_weight"]]
        np.testing.assert_allclose(ours, literal.attention(scope, line).cpu(), rtol=1e-3, atol=1e-7)
        plain = literal.attribution(scope, line, n, 2, steps=2).cpu()
        assert (scores[row, 0] - plain).norm() < 1e-3 * plain.norm()


def test_decoding_hiding_and_swapping(case, monkeypatch):
    scope, words = case
    model, prompt, start = scope.model, scope.prompt, len(scope.prompt.prefix)
    lines = prompt.lines(words)

    def logits(tokens):
        return literal.forward(model.network, prompt.prefix + tuple(tokens)).logits[0, start:]

    for attempt in Decoder(model, prompt).decode(lines, draft=True):
        asked = attempt.line.start
        assert (
            logits(attempt.tokens[:-1])[asked:].argmax(-1).tolist() == attempt.tokens[asked + 1 :]
        )

    # A random model gets no letter right, so the tables would agree whatever it computed.
    seen, greedy = [], passes.greedy
    monkeypatch.setattr(passes, "greedy", lambda values: seen.append(values) or greedy(values))
    for line, donor in zip(lines[::2], lines[1::2], strict=True):
        word = [start + index for index in line.span]
        block(model, prompt, {line.word: words[line.word]}, [2])
        with literal.word_hidden(model.network, word, 2):
            assert_close(seen.pop(), logits(line.tokens)[line.start : -1], atol=1e-3, rtol=1e-3)
        swap(model, prompt, words, [(line.word, donor.word, 1)], [1, 2])
        with literal.word_swapped(model.network, word, 2, prompt.prefix + donor.tokens):
            halfway = logits(line.tokens)[line.start]
        expected = torch.stack([logits(donor.tokens)[line.start], halfway])
        assert_close(seen.pop()[::2], expected, atol=1e-3, rtol=1e-3)


@pytest.fixture(
    scope="module", params=["byte-level", "sentencepiece", "llama3-8b", "qwen2.5-7b", "amber"]
)
def tokenizer(request):
    if request.param in ("byte-level", "sentencepiece"):
        return tiny.trained_tokenizer(request.param)
    if "SPELLSCOPE_TOKENIZERS" not in os.environ:
        pytest.skip("SPELLSCOPE_TOKENIZERS does not name a folder with the paper's tokenizers")
    folder = Path(os.environ["SPELLSCOPE_TOKENIZERS"], request.param)
    loaded = load_tokenizer(folder, ModelEntry(name="any", source="any"))
    loaded.chat_template = tiny.CHAT.replace("{{ bos_token }}", "")
    return loaded


def test_any_word_in_any_template_is_tokenized_as_the_whole_text_is(tokenizer):
    draw, aligned = random.Random(0), 0
    dated = tokenizer.chat_template.replace("{{ strftime_now('%d %b %Y') }}", "01 Jan 2025")
    for _ in range(40):
        kind = draw.choice(["spell", "spell", "reverse", "nth", "count", "contains", "length"])
        field = {"nth": "{n} ", "count": "{letter} ", "contains": "{question}: "}.get(kind, "")
        front = draw.choice(["Spell ", 'The word "', "Q: {{x}} ", "Word:\n", "a\n\n", "( "])
        front, back = draw.choice([("Take " + field + front, ""), (front, " " + field + "is")])
        back += draw.choice([":", " =", '" ->', "?\nA:", ""])
        template = front + "{word}" + back + "{answer}" + draw.choice([",", ".\n", " ;", " END"])
        options = {"chat": draw.random() < 0.3 and bool(back), "shots": draw.randint(0, 3)}
        task = Task(kind=kind, template=template, separator=draw.choice([" ", " ", "/"]), **options)
        form = Format(task, ENGLISH)
        words = ["".join(draw.choices("aeinrstqz", k=draw.randint(2, 12))) for _ in range(5)]
        words += ["strawberry", "Paris", "garden"]
        try:
            prompt = Prompt(tokenizer, form)
            placed = prompt.place(words)
            lines = prompt.lines({i: placed[word_of(i)].tokens for i in items_for(form, placed)})
        except SpellscopeError as error:
            assert "cannot be aligned" in str(error), template
            continue
        aligned += 1
        for line in lines:
            word, (cue, letters, first, before) = word_of(line.word), line.question
            example = before + word + cue + form.answer(letters) + form.terminator
            if task.chat:
                texts = [*(text for turn in form.turns() for text in turn), "@"]
                turns = [
                    {"role": ("user", "assistant")[n % 2], "content": t}
                    for n, t in enumerate(texts)
                ]
                head = tokenizer.apply_chat_template(turns, tokenize=False, chat_template=dated)
                whole = tokenizer.encode(head.partition("@")[0] + example, add_special_tokens=False)
            else:
                whole = tokenizer.encode(" ".join([*(a + b for a, b in form.turns()), example]))
            actual = [*prompt.prefix, *line.tokens]
            if form.needs_end_mark(letters[0]):  # its last token is as a demonstration has it
                actual, whole = actual[:-1], whole[: len(actual) - 1]
            assert actual == whole, template
            spans = [
                line.tokens[line.span.start : end]
                for end in range(line.span.start + 1, line.span.stop + 1)
            ]
            grown = [text.lstrip(" ") for text in decode_in_place(tokenizer, spans)]
            assert grown[-1] == word
            assert list(placed[word].holders) == [
                sum(len(t) <= n for t in grown) for n in range(len(word))
            ]
            for n, letter in enumerate(letters, first):
                (so_far,) = decode_in_place(tokenizer, [line.tokens[: line.slots[n].end]])
                (target,) = decode_in_place(tokenizer, [line.target(n)])
                assert letter in target and len(so_far) - so_far.rindex(letter) <= len(target)
            (text,) = prompt.answers([line], [line.tokens])
            assert form.judge(form.read(text), letters)[0], template
    assert aligned >= 25


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"template": "{word} {colour}{answer},"}, "unknown field {colour}"),
        ({"template": "{word.__class__}{answer},"}, "unknown field"),
        ({"template": "{word!r}{answer},"}, "unknown field"),
        ({"template": "{word:>9999}{answer},"}, "unknown field"),
        ({"template": "{word {answer},"}, "unknown field|brace"),
        ({"template": "{word} {word}{answer},"}, "{word} once"),
        ({"template": "{answer} {word},"}, "last field"),
        ({"template": "{word} :{answer}"}, "put a mark"),
        ({"template": "{word} :{answer}/", "separator": "/"}, "cannot end an answer"),
        ({"template": "{word}?{answer},", "kind": "count"}, "needs {letter}"),
        ({"system": "Hi"}, "needs `chat: true`"),
    ],
)
def test_a_bad_template_is_refused_with_the_reason(task, cause):
    with pytest.raises(ValidationError, match=cause):
        Task(**task)


def test_what_cannot_be_aligned_or_asked_is_refused():
    with pytest.raises(SpellscopeError, match="no chat template"):
        tiny.scope(task=Task(chat=True))
    with pytest.raises(SpellscopeError, match="cannot be aligned"):
        tiny.scope(task=Task(template="{word}s :{answer},"), text=tiny.tokenizer(["as", " as"]))
    with pytest.raises(SpellscopeError, match="not a word"):
        tiny.scope().spell(["<b>x"])


def test_the_default_template_written_out_gives_the_same_tokens():
    scopes = [tiny.scope(task=Task(template=text)) for text in (None, "{word} :{answer},")]
    first, second = (s.prompt.prefix + s.prompt.lines(s.tokens("false"))[0].tokens for s in scopes)
    text = "hello : h e l l o, world : w o r l d, orange : o r a n g e, false : f a l s e,"
    assert list(first) == list(second) == tiny.tokenizer().encode(text)


def questions(task, words=tiny.WORDS):
    form = Format(task, ENGLISH)
    shown = [word_of(item) for item in form.shown]
    return form, build_dataset(dict.fromkeys(words, 0), DatasetSettings(), shown, 0, form=form)


@pytest.mark.parametrize("kind", ["count", "contains", "length"])
def test_every_sample_of_questions_is_balanced_and_rightly_answered(kind):
    form, (table, dropped) = questions(Task(kind=kind))
    assert table.answer.nunique() >= 2 and len(table) + len(dropped) == len(tiny.WORDS)
    for size in (10, 31, None):
        counts = Counter(table.answer[:size]).values()
        assert max(counts) - min(counts) <= 1
    for word, letter, answer in table[["word", "question", "answer"]].to_numpy():
        true = {"count": word.count(letter), "length": len(word), "contains": "no"}[kind]
        assert answer == ("yes" if kind == "contains" and letter in word else str(true))
    pairs = pair_up(form, sample(table, 10), sample(table), 1)
    assert pairs and all(form.given(a, 1) == form.given(b, 1) for a, b in pairs)
    assert all(form.gold(a) != form.gold(b) for a, b in pairs)


@pytest.mark.parametrize("kind", ["contains", "length"])
def test_the_majority_control_of_balanced_answers_is_at_chance(kind):
    form, (table, _) = questions(Task(kind=kind))
    items = list(sample(table))
    targets = Targets.at(1, form, items, assign_folds(items, ProbeSettings(folds=10), 0))
    right = np.mean(predict_from_prefix(targets, 0) == targets.labels)
    assert right == pytest.approx(1 / table.answer.nunique(), abs=0.04)


def test_a_capital_counts_as_its_letter():
    for kind, letter, answer in (
        ("count", "s", "3"),
        ("count", "S", "3"),
        ("contains", "s", "yes"),
    ):
        form = Format(Task(kind=kind), ENGLISH)
        assert form.gold(*items_for(form, [("Stress", letter)])) == (answer,)
    assert items_for(form, [("Sun", "s")])[0].endswith("yes")
    assert list(tiny.scope(task=Task(kind="count")).spell(("hello", "l")).answer) == ["2"]


def test_every_repeat_shows_every_count():
    tasks = [Task(kind="count").repeated(repeat, ENGLISH, 0) for repeat in range(1, 8)]
    forms = [Format(task, ENGLISH) for task in tasks]
    assert all("3" in {form.gold(item)[0] for item in form.shown} for form in forms)
    assert len({form.demonstrations() for form in forms}) == len(forms)


def test_stray_answers_cost_no_other_questions_and_columns_follow_their_question(tmp_path):
    rows = [(word, "first", "yes", "a") for word in tiny.WORDS]
    rows += [(word, "last", "no", "b") for word in tiny.WORDS[:-8]]
    rows += [(word, "last", ("No", "maybe")[n > 2], "b") for n, word in enumerate(tiny.WORDS[-8:])]
    (tmp_path / "q.csv").write_text(
        "\n".join(map(",".join, [("word", "question", "answer", "type"), *rows]))
    )
    task = Task(questions_file=tmp_path / "q.csv")
    form, (table, _) = questions(task)
    assert set(table.answer) == {"yes", "no"} and len(table) == 2 * (115 - 4)
    words, asked, _, kinds = zip(*rows, strict=True)
    table = with_columns(table, {"word": words, "question": asked}, {"type": kinds})
    assert set(zip(table.question, table.type, strict=True)) == {("first", "a"), ("last", "b")}
    assert Format(task.repeated(2, ENGLISH, 0), ENGLISH).shown != form.shown


def test_the_users_questions_stay_text_and_a_words_questions_stay_together(tmp_path):
    asked = {"{word.__class__} {{ 7*7 }}, first of": 0, "last of": -1}
    rows = [f'{word};"{q}";{word[at]}' for word in tiny.WORDS for q, at in asked.items()]
    (tmp_path / "q.csv").write_bytes("\r\n".join(["\ufeffWord;Question;Answer", *rows]).encode())
    task = Task(questions_file=tmp_path / "q.csv")
    form, (table, _) = questions(task)
    assert len(form.shown) == 4 and not {*map(word_of, form.shown)} & set(table.word)
    folds = assign_folds(list(sample(table)), ProbeSettings(folds=3), 0)
    assert (
        table.word.duplicated().any()
        and table.assign(f=folds).groupby("word").f.nunique().max() == 1
    )
    assert not {*map(word_of, held_out(table, 50, None))} & set(table.word[:50])
    scope = tiny.scope(task=task)
    assert list(scope.spell(tiny.WORDS[:1]).question) == list(asked)
    line = scope.prompt.lines(scope.tokens(tiny.WORDS[:1]))[0]
    assert scope.prompt.tokenizer.decode(line.tokens).startswith(" {word.__class__} {{ 7*7 }},")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("word,question\nstone,why", "needs the headings"),
        ("word,question,answer\nstone,why,a\nstone,why,b", "two answers"),
        ("word,question,answer\nstone,why,\n", "needs an answer"),
        ('word,question,answer\nstone,why,"a;b"\nnotes,why,c', "holds what ends an answer"),
        ("word,question,answer\nstone,why,a\nnotes,why,a", "cannot be balanced"),
    ],
)
def test_a_bad_file_of_questions_names_its_fault(tmp_path, text, cause):
    (tmp_path / "q.csv").write_text(text)
    with pytest.raises(SpellscopeError, match=cause):
        tiny.scope(task=Task(questions_file=tmp_path / "q.csv"))


@pytest.mark.parametrize("separator", [" ", "/"])
@pytest.mark.parametrize(
    ("pieces", "kind"),
    [
        ("s t o n e", "right"),
        ("stone", "the word echoed"),
        ("st o ne", "letters in chunks"),
        ("s t n e", "a letter dropped"),
        ("s t o o n e", "a letter added"),
        ("s o t n e", "two letters swapped"),
        ("s t a n e", "a letter replaced"),
        ("s a a n e", "several letters wrong"),
        ("h e l l o", "a demonstration copied"),
        ("o r a n g e", "a demonstration copied"),
        ("world", "a demonstration copied"),
        ("s-t-o-n-e", "another format"),
        ("S T O N E", "another format"),
        ("", "another format"),
        ("I am sorry", "another format"),
    ],
)
def test_mistakes(separator, pieces, kind):
    form = Format(Task(separator=separator), ENGLISH)
    assert classify(form, "stone", form.answer(pieces.split()).strip()) == kind


def test_near_miss_is_not_a_copied_demonstration():
    form = Format(Task(demonstrations=["orange", "strawberry"]), ENGLISH)
    assert classify(form, "oranges", "o r a n g e") == "a letter dropped"
    assert classify(form, "cat", "s t r a w b e") == "a demonstration copied"

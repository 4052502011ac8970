"""Templates, answers, alphabets and files that could be misread."""

import json
import unicodedata

import literal
import pandas as pd
import pytest
import tiny
import torch
from tokenizers import normalizers

from spellscope import Scope
from spellscope.analysis.breakdown import _column_groups, _parse_numbers
from spellscope.analysis.mistakes import classify
from spellscope.config import Alphabet, ProbeSettings, Task
from spellscope.errors import SpellscopeError
from spellscope.measure.probes import Targets
from spellscope.models.model import Model
from spellscope.text import questions
from spellscope.text.folds import assign_folds
from spellscope.text.prompt import Format
from spellscope.text.question_file import read_questions
from spellscope.text.wordlist import read_word_list

ENGLISH = Alphabet.model_validate("english")
JAMO = "".join(map(chr, [*range(0x1100, 0x1113), *range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]))


def write_questions(directory, rows, heading="word,question,answer"):
    path = directory / "questions.csv"
    path.write_text("\n".join([heading, *map(",".join, rows)]))
    return path


def create_scripted_scope(task, transitions, tokenizer=None):
    """Return a scope whose model follows each token of `transitions` by its value."""
    tokenizer = tokenizer or tiny.tokenizer()
    network = tiny.network(hidden_size=448, head_dim=8, tie_word_embeddings=False)
    network.requires_grad_(False)
    network.model.embed_tokens.weight.copy_(torch.eye(448))
    for block in network.model.layers:
        block.self_attn.o_proj.weight.mul_(1e-3)
        block.mlp.down_proj.weight.mul_(1e-3)
    network.lm_head.weight.mul_(1e-3)
    for pair in transitions.items():
        token, following = (tokenizer.encode(text, add_special_tokens=False)[-1] for text in pair)
        network.lm_head.weight[following, token] = 1
    return Scope(Model(network), tokenizer, task)


def get_gold_verdicts(scope, words):
    """Return how each line is judged if the model writes exactly the gold tokens."""
    lines = scope.prompt.lines(scope.tokens(words))
    written = [x.tokens[:-1] if x.tokens[-1] in scope.prompt.stops else x.tokens for x in lines]
    texts = scope.prompt.answers(lines, written)
    form = scope.prompt.form
    return [form.judge(form.read(t), x.question.letters) for t, x in zip(texts, lines, strict=True)]


@pytest.mark.parametrize(("short", "long"), [("1", "10"), ("1", "1st"), ("+", "+-")])
def test_target_includes_its_end_mark(tmp_path, short, long):
    rows = [(word, "q", (short, long)[index % 2]) for index, word in enumerate(tiny.WORDS)]
    task = Task(questions_file=write_questions(tmp_path, rows))
    tokenizer = tiny.tokenizer()
    answer = [tokenizer.decode([i]) for i in tokenizer.encode(f"? {long};")[1:]]
    scope = create_scripted_scope(task, dict(zip(answer, answer[1:], strict=False)))
    words = tiny.WORDS[10:12]
    table = scope.spell(words)
    assert list(table.output) == [long, long]
    assert list(table.correct) == list(table.forced.str[0]) == [False, True]
    lens = scope.lens(words).query("layer == 3").set_index("answer")
    assert lens.probability[short] < 0.01 < 0.9 < lens.probability[long]
    assert not lens.correct[short]


@pytest.mark.parametrize(
    ("task", "target"),
    [
        (Task(kind="count"), ["2", "."]),
        (Task(kind="count", template="{letter} {word}:{answer} :)"), ["2", " :"]),
        (Task(kind="count", template="{letter} {word}?{answer}", chat=True), ["2", "<|end|>"]),
        (Task(kind="contains"), [" yes"]),
    ],
)
def test_end_mark_follows_the_template(task, target):
    tokenizer = tiny.trained_tokenizer("byte-level") if task.chat else tiny.tokenizer([" yes"])
    scope = tiny.scope(task=task, text=tokenizer)
    (line,) = scope.prompt.lines(scope.tokens([("hello", "l")]))
    assert [tokenizer.decode([token]) for token in line.target(1)] == target
    assert get_gold_verdicts(scope, [("hello", "l")]) == [(True, [True])]


def create_chat_scope(
    assistant="", generation="", content="turn.content", condition="true", **task
):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        f"{{% for turn in messages %}}{{% if {condition} %}}[{{{{ turn.role }}}}]"
        f"{{% if turn.role == 'assistant' %}}{assistant}{{% endif %}}{{{{ {content} }}}}</s>"
        "{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}[assistant]{generation}{{% endif %}}"
    )
    task = Task(template="Spell {word}.{answer}", chat=True, shots=1, **task)
    return tiny.scope(task=task, text=tokenizer)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ({"assistant": "<channel>final<message>"}, "<channel>final<message>"),
        ({"assistant": "<thought></thought>", "generation": "<thought>"}, "<thought></thought>"),
        ({"generation": "<think></think>"}, "<think></think>"),
        ({"content": "turn.content[0].text"}, ""),
        ({"content": "turn.content | map(attribute='text') | join"}, ""),
    ],
)
def test_answer_is_measured_where_the_template_puts_it(template, expected):
    scope = create_chat_scope(**template)
    (line,) = scope.prompt.lines(scope.tokens(["false"]))
    prompt = scope.prompt.tokenizer.decode(scope.prompt.prefix + line.tokens[: line.start + 1])
    assert prompt.endswith(f"h e l l o</s>[user]Spell false.</s>[assistant]{expected}")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ({"generation": "<thought>"}, "<thought>"),
        ({"generation": "<think>"}, "<think>"),
        ({"generation": "[THINK]", "assistant": "[THINK]"}, "THINK"),
        ({"generation": "Let me reason: "}, "Let me reason"),
        ({"condition": "turn.role != 'system'", "system": "Be brief."}, "ignores `system`"),
        ({"condition": "loop.last or loop.revindex == 2"}, "earlier turns"),
    ],
)
def test_chat_template_that_ignores_a_setting_is_rejected(template, cause):
    with pytest.raises(SpellscopeError, match=cause):
        create_chat_scope(**template)


def test_question_that_quotes_its_word_is_rejected(tmp_path):
    rows = [("first", "the first letter of", "f"), ("stone", "the first letter of", "s")]
    task = Task(questions_file=write_questions(tmp_path, rows))
    assert set(Format(task, ENGLISH).file) == {"first", "stone"}
    write_questions(tmp_path, [*rows, ("notes", "How many n are in 'Notes'?", "1")])
    with pytest.raises(SpellscopeError, match="line 4 contains its word 'notes'"):
        _ = Format(task, ENGLISH).file


@pytest.mark.parametrize(
    ("word", "letter", "expected"),
    [("ΟΔΟΣ", "Σ", 1), ("σοφός", "Σ", 2), ("Straße", "s", 1), ("STRAẞE", "ß", 1), ("İki", "İ", 1)],
)
def test_letters_are_counted_one_to_one(word, letter, expected):
    assert questions.ask("count", word, letter).answer == str(expected)
    for asked in questions.options("contains", word, "σςsßiİx", seed=0):
        assert len(asked.question) == 1
        is_present = asked.question.casefold() in [character.casefold() for character in word]
        assert (asked.answer == "yes") == is_present


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC(), normalizers.NFKC()], ids=repr)
@pytest.mark.parametrize(
    ("letters", "typed", "expected"),
    [
        (JAMO, "한글", unicodedata.normalize("NFD", "한글")),
        (JAMO, unicodedata.normalize("NFD", "한글"), unicodedata.normalize("NFD", "한글")),
        ("ㅎㅏㄴㄱ", "ㅎㅏㄴㄱ", "ㅎㅏㄴㄱ"),
        ("caf" + "e\u0301", "café", "cafe\u0301"),
        ("cafe" + "e\u0301", "cafe\u0301", "café"),
        ("\u0958\u0915\u093fताब", "\u0915\u093c\u093fताब", "\u0958\u093fताब"),
        ("abcकिताब", "किताब", "किताब"),
    ],
)
def test_words_are_spelled_in_the_users_letters(normalizer, letters, typed, expected):
    tokenizer = tiny.tokenizer()
    if normalizer:
        tokenizer.backend_tokenizer.normalizer = normalizer
    alphabet = {"letters": letters, "demonstrations": [typed]}
    scope = tiny.scope(alphabet=alphabet, text=tokenizer, max_position_embeddings=512)
    assert list(scope.tokens([typed])) == scope.prompt.form.shown == [expected]
    assert get_gold_verdicts(scope, [typed]) == [(True, [True] * len(expected))]
    dropped_letter = " ".join(expected[:-1])
    assert classify(scope.prompt.form, expected, dropped_letter) == "a letter dropped"


def test_letters_that_the_tokenizer_merges_are_rejected():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    scope = tiny.scope(text=tokenizer)
    assert get_gold_verdicts(scope, ["false"])[0][0]
    with pytest.raises(SpellscopeError, match="cannot tell 'F' from 'f'"):
        scope.spell(["False"])


def test_combining_marks_need_no_alphabet(tmp_path):
    assert len(tiny.scope().spell(["किताब"]).free[0]) == 5
    (tmp_path / "words").write_text("किताब 900\nपानी 80\nहिंदी 7")
    assert read_word_list(tmp_path / "words").words == ["किताब", "पानी", "हिंदी"]


def test_alphabet_of_3000_letters():
    letters = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
    words = [letters[index : index + 3] for index in range(0, 2997, 3)]
    alphabet = {"letters": letters, "demonstrations": words[:1], "word_head": True}
    scope = tiny.scope(alphabet=alphabet)
    (line,) = scope.prompt.lines(scope.tokens(words[-1:]))
    # Their first bytes differ, so the query is the space before the letter.
    assert [len(line.target(position)) for position in (1, 2, 3)] == [3, 3, 3]
    forced = [t == line.target(n) for n, t in literal.forced(scope, line).items()]
    assert scope.spell(words[-1:]).forced[0] == forced
    targets = Targets.at(2, scope.prompt.form, words, assign_folds(words, ProbeSettings(), 0))
    assert len(targets.given_as_features().unique(dim=0)) == len(words)


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("word,count,type\nstone,80,noun\n\nplanet,1,200,noun", 4),
        ("word,count,type\nstone,80,noun\nplanet,1,200,", 3),
        ("word;count\n1;stone;80\n2;planet;90", 2),
        ("word count\nstone 80\nplanet 1 200", 3),
        ("planet,1,200\nstone,80\nnotes,70", 1),
    ],
)
def test_row_with_extra_cells_is_rejected(tmp_path, text, line_number):
    (tmp_path / "words.csv").write_text(text)
    with pytest.raises(SpellscopeError, match=f"line {line_number} has . cells"):
        read_word_list(tmp_path / "words.csv")


def test_trailing_delimiter_on_every_row_is_accepted(tmp_path):
    (tmp_path / "words.csv").write_text("word,count\nstone,80,\nplanet,90,")
    assert read_word_list(tmp_path / "words.csv").columns == {"count": ["80", "90"]}


@pytest.mark.parametrize(
    ("heading", "question", "cause"),
    [
        ("word,questions,answer", "why", "line 1, and has word, questions, answer"),
        ("word,question,answer", "", "line 3 needs a question"),
    ],
)
def test_missing_questions_are_rejected(tmp_path, heading, question, cause):
    path = write_questions(tmp_path, [("stone", "why", "a"), ("notes", question, "b")], heading)
    with pytest.raises(SpellscopeError, match=cause):
        tiny.scope(task=Task(questions_file=path))


def test_answers_that_differ_in_case_stay_apart(tmp_path):
    rows = [("Bridge", "initial", "B"), ("bread", "initial", "b"), ("stone", "initial", "s")]
    form = Format(Task(questions_file=write_questions(tmp_path, rows)), ENGLISH)
    assert form.alternatives == ["B", "b", "s"]
    assert form.judge("B", ["B"])[0] and not form.judge("b", ["B"])[0]


@pytest.mark.parametrize("marker", ["NA", "n/a", "-", "#N/A", "?"])
@pytest.mark.parametrize("pattern", ["{}00", "{},000", "{},5"])
def test_missing_value_marker_keeps_a_column_numeric(marker, pattern):
    values = [pattern.format(number) for number in range(1, 41)]
    groups = _column_groups(pd.Series([*values, marker, None], dtype="str"))
    assert list(groups.cat.codes) == [*sorted([0, 1, 2, 3] * 10), -1, -1]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.txt"])
def test_json_lines_equal_csv(tmp_path, name):
    rows = [{"word": w, "question": "length, of", "answer": len(w)} for w in ["Größe", "null!"]]
    (tmp_path / name).write_text("\r\n".join(map(json.dumps, rows)) + "\n\n")
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    actual, expected = (read_word_list(tmp_path / file) for file in (name, "rows.csv"))
    assert actual[:3] == expected[:3]
    (tmp_path / name).write_text('{"word": "a"}\n{"word": "b"')
    with pytest.raises(SpellscopeError, match="line 2 is not a JSON object"):
        read_word_list(tmp_path / name)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,200", "35"], [1200, 35]),
        (["1.200", "35"], [1200, 35]),
        (["1\xa0200\xa0300", "1'200", "３５"], [1200300, 1200, 35]),
        (["1.234,5", "0,25"], [1234.5, 0.25]),
        (["1,234.5", "0.25"], [1234.5, 0.25]),
        (["3.125", "2.500"], [3.125, 2.5]),
        (["3.125", "2.5", "−4", "1e3"], [3.125, 2.5, -4, 1000]),
        (["3,125", "2,5"], [3.125, 2.5]),
    ],
)
def test_numbers_are_parsed_as_spreadsheets_write_them(cells, expected):
    assert list(_parse_numbers(pd.Series(cells))) == expected


@pytest.mark.parametrize(("last", "expected"), [("10.0", ["2", "10"]), ("2.5", ["2.0", "2.5"])])
def test_integer_answers_written_as_floats_are_integers(tmp_path, last, expected):
    (path := tmp_path / "questions.csv").write_text(f"word,answer\nplanet,2.0\ngarden,{last}\n")
    rows = read_questions(path, Alphabet.model_validate("english"), needs_question=False)
    assert [row.answer for (row,) in rows.values()] == expected

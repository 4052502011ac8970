"""Any word, a chat task and questions through the whole workflow."""

import numpy as np
import pandas as pd
import pytest
import tiny
from studies import SPACE, changed, snakemake

from spellscope import Scope
from spellscope.analysis.results import Results

MARKUP = "<script>{{ 7*7 }}</script>"
CHAT = {"name": "chat", "template": "Spell {word}.{answer}", "chat": True, "system": MARKUP}
CHAT |= {"shots": 1, "stages": ["spelling"]}
WORDS = [*tiny.WORDS, "Stone"]
STUDY = changed(
    tasks=[SPACE | {"stages": ["spelling", "probes"]}, CHAT, {"name": "count", "kind": "count"}],
    positions=[1, 2, 4],
    dataset={"tokens": "any"},
    probes={"max_epochs": 3},
    neurons={"words": 4, "steps": 2},
    jobs={"layers_per_job": None},
    report={"group_by": "rank", "dpi": 100},
    **{stage: {"words": 12} for stage in ("ablation", "attention", "lens", "causal", "heads")},
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wording")
    tiny.network().save_pretrained(folder / "model")
    tiny.trained_tokenizer("sentencepiece").save_pretrained(folder / "model")
    rows = [f"{word},{rank}" for rank, word in enumerate(WORDS)]
    (folder / "words.csv").write_text("\n".join(["word,rank", *rows]))
    snakemake(folder, STUDY)
    return folder


def test_the_dataset_keeps_tokens_and_columns_and_results_equal_the_librarys(folder):
    run, scope = Results(folder / "results/tiny/space"), Scope.load(folder / "model")
    dataset = run.table("dataset").set_index("word").loc[WORDS]
    assert list(dataset["rank"].astype(int)) == list(range(len(WORDS)))
    assert {1, 2, 3, 4} <= set(dataset.tokens)
    for word, ids in dataset.token_ids.items():
        assert scope.prompt.tokenizer.decode(ids).strip() == word
    spelled = run.table("spelling")
    assert list(spelled.output) == list(scope.spell(spelled.word).output)


def test_breakdowns_are_those_of_their_words(folder):
    run, figures = Results(folder / "results/tiny/space"), folder / "results/figures"
    dataset, probes = run.table("dataset").set_index("word"), run.table("probe_words")
    probes = probes.query("layer == 2 & position >= 2").join(dataset, on="word")
    opens_last = [
        h[n - 1] == h[-1] != h[n - 2] for h, n in probes[["letter_tokens", "position"]].to_numpy()
    ]
    groups = {
        "by_tokens": ("2", probes.tokens == 2),
        "by_place": ("opens the last token", np.array(opens_last)),
        "by_column": ("0 to 30", probes["rank"].astype(int) <= 30),
    }
    for name, (group, rows) in groups.items():
        drawn = pd.read_csv(figures / f"{name}-space.csv", dtype={"group": str})
        drawn = drawn[(drawn.group == group) & (drawn.layer == 2)].accuracy.item()
        assert drawn == pytest.approx(probes[rows].groupby("position").correct.mean().mean())
    rows = pd.read_csv(folder / "results/tables/breakdown.csv").query("Task == 'count'")
    assert set(rows["Word read (blocking)"]) == {"too few words"}  # its sample has 12
    assert pd.read_csv(figures / "mistakes-chat.csv")["count"].sum() == len(WORDS)


def test_a_question_has_one_position_and_its_floor(folder):
    run = Results(folder / "results/tiny/count")
    assert set(run.table("probes").position) == set(run.table("lens").position) == {1}
    answers = run.table("spelling").answer
    assert run.summary["majority_floor"] == pytest.approx(1 / answers.nunique())
    assert set(run.table("alphabet_neurons").letter) <= set(answers)
    assert run.summary["reading_heads"] is None  # 12 words name no heads
    assert run.summary["largest_gain"] and run.summary["reading_when_swapped"]
    page = (folder / "results/report.html").read_text()
    assert (
        "Always answering" in page
        and "<script" not in page
        and "49" not in run.summary["example"]["tokens"]
    )


def test_random_weights_get_no_verdict_on_any_task(folder):
    findings = pd.read_csv(folder / "results/tables/findings.csv")
    assert set(findings.Task) == {"space", "chat", "count"}
    assert set(findings.Verdict) == {"does not apply", "not run", "too few words"}
    page = (folder / "results/report.html").read_text()
    assert "100% of the probes hit probes.max_epochs" in page and "(±1 layer)" in page


def test_check_marks_the_word_and_the_queries(folder):
    printed = snakemake(folder, STUDY, "check")
    chat = printed[printed.index("task chat") : printed.index("task count")]
    assert "] '.' '<|end|>' '\\n' '<|assistant|>' '\\n'?\n  answer:" in chat and "[' " in chat


def test_a_chat_task_can_leave_out_a_model_that_has_no_chat_template(folder, trained_folder):
    models = [{"name": "base", "source": str(trained_folder)}, *STUDY["models"]]
    tasks = [CHAT | {"models": ["tiny"]}, STUDY["tasks"][0]]
    printed = snakemake(folder, STUDY | {"models": models, "tasks": tasks}, "check")
    assert "base, task space" in printed and "base, task chat" not in printed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tasks": [CHAT]}, "no chat template"),
        ({"tasks": [SPACE | {"template": "{word}{colour}{answer},"}]}, "unknown field {colour}"),
        ({"tasks": [SPACE], "dataset": {"min_length": 30}}, "The dataset is empty"),
        ({"report": {"group_by": "rank"}}, "no word file has the column 'rank'"),
    ],
)
def test_bad_input_fails_before_any_weights_load(study, change, cause):
    loaded = set(study.glob("logs/try_model/**/*"))
    assert cause in snakemake(study, changed(**change), succeeds=False)
    assert set(study.glob("logs/try_model/**/*")) == loaded

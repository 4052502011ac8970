"""What each change reruns, with real jobs. The end result must be that of a fresh study."""

import copy
import os
import re
import shutil
from pathlib import Path

import tiny
from snakemake.utils import update_config
from studies import (
    CONFIG,
    MODEL,
    SLASH,
    SPACE,
    assert_same_tables,
    changed,
    pending,
    prepare,
    ran,
    rules,
    up_to_date,
)

import spellscope

CONTROLS = {"extract_states", "train_controls", "gather_controls"}
PROBES = CONTROLS | {"train_probes", "gather_probes", "probe_embeddings", "gather_embeddings"}
NEURONS = {"attribute_neurons", "rank_neurons", "gather_neurons"}
ABLATION = {"ablate_neurons", "gather_ablation"}
LENS, CAUSAL = {"read_lens", "gather_lens"}, {"intervene", "gather_causal"}
SPELLING = {"check_task", "try_model", "spell_words"}
MEASURED = (
    SPELLING | PROBES | NEURONS | ABLATION | LENS | CAUSAL | {"weigh_attention", "weigh_heads"}
)
LOADING = {"check_model", "fetch_weights"}

DASH = SLASH | {"separator": "-", "stages": ["spelling"]}
BACK = {"name": "back", "kind": "reverse", "stages": ["spelling"], "models": ["tiny"]}
OTHER = MODEL | {"name": "other", "stages": ["spelling"]}
ONLY_TINY = {"models": ["tiny"]}

# Each change adds to those before it: the rules that run, and a pattern that their jobs match.
# The broad ones come first, so that no later one hides a stale result by making it anew.
CHANGES = [
    ({"jobs": {"layers_per_job": None, "positions_per_job": 4}}, set(), ""),
    ({"cluster": {"gpu_type": "h100", "time_factor": 3}, "device": "auto"}, set(), ""),
    ({"tasks": [SPACE, DASH], "device": "cpu"}, SPELLING | {"build_dataset"}, "slash"),
    ({"seed": 1}, MEASURED | {"build_dataset"}, ""),
    (
        {"models": [MODEL, OTHER], "tasks": [SPACE, DASH | ONLY_TINY]},
        SPELLING | LOADING | {"build_dataset"},
        "other",
    ),
    ({"tasks": [BACK, SPACE, DASH | ONLY_TINY]}, SPELLING | {"build_dataset"}, "back"),
    (
        {"positions": [1, 2, 3, 4]},
        PROBES | NEURONS | ABLATION | LENS | CAUSAL,
        "4-4$|^gather",
    ),
    ({"neurons": {"words": 9}}, NEURONS | ABLATION, ""),
    (
        {"probes": {"hidden": 8, "controls": False}},
        PROBES - {"train_controls", "gather_controls"},
        "",
    ),
    ({"probes": {"controls": True}}, CONTROLS, ""),
    ({"neurons": {"top_fraction": 0.2}}, {"rank_neurons", "gather_neurons"}, ""),
    ({"neurons": {"consensus": 0.5}}, {"gather_neurons"}, ""),
]


def test_the_table_of_reruns(study, finished, trained_folder, tmp_path):
    config = copy.deepcopy(CONFIG)
    for change, expected, pattern in CHANGES:
        update_config(config, change)
        jobs = {job for job in ran(study, config, "summaries") if "summarize" not in job}
        assert rules(jobs) == expected, change
        assert all(re.search(pattern, job) for job in jobs), jobs
    logs = [log.read_text() for log in study.glob("logs/attribute_neurons/**/*.log")]
    assert any("3 of 9 words to attribute" in log for log in logs)

    fresh = prepare(tmp_path / "fresh", trained_folder)
    ran(fresh, config, "summaries")
    assert_same_tables(study / "results", fresh / "results", and_more=True)

    # Going back measures nothing, and what the first settings lack is withdrawn.
    assert ran(study, CONFIG) == set()
    assert_same_tables(study / "results", finished / "results")
    assert not (study / "results/other").exists()
    assert ran(study, changed(report={"style": "whitegrid", "dpi": 50})) == {"draw_report"}


def test_a_new_word_file_or_checkpoint(study, trained_folder, tmp_path):
    (study / "words.csv").touch()
    assert up_to_date(study, changed(models=[MODEL | {"gpus": 2}]))
    other = tiny.save(tmp_path / "other", tiny.network(seed=1))
    shutil.copy(other / "model.safetensors", study / "model")
    assert rules(pending(study, CONFIG, "summaries")) == MEASURED | LOADING | {"summarize"}
    (study / "words.csv").write_text("\n".join(tiny.WORDS[1:]))
    assert "build_dataset" in rules(ran(study, CONFIG, "attention"))

    fresh = prepare(tmp_path / "fresh", other)
    shutil.copy(study / "words.csv", fresh)
    ran(fresh, CONFIG, "attention")
    assert_same_tables(study / "results", fresh / "results", and_more=True)


def test_an_upgrade_reruns_the_step_and_what_reads_from_it(study, tmp_path):
    package = shutil.copytree(Path(spellscope.__file__).parent, tmp_path / "new/spellscope")
    upgraded = {"env": os.environ | {"PYTHONPATH": str(package.parent)}}
    with (package / "steps.py").open("a") as steps:
        steps.write('STEPS["read_lens"] = STEPS["read_lens"]._replace(version=0)\n')
    assert rules(ran(study, CONFIG, "summaries", **upgraded)) == LENS | {"summarize"}
    with (package / "analysis/intervals.py").open("a") as analysis:
        analysis.write("RESAMPLES = 100\n")
    again = rules(pending(study, CONFIG, **upgraded))
    assert {rule for rule in again if "gather" not in rule} == {
        "rank_neurons",
        "summarize",
        "draw_report",
    }


def test_kept_states_serve_a_new_probe_setting_whatever_its_tiles(study):
    assert not list(study.glob("work/*/*/extract_states-*/*"))
    config = changed(tasks=[SPACE], probes={"kind": "linear", "controls": False})
    ran(study, config, "--until", "train_probes", "--notemp")
    config = changed(tasks=[SPACE], probes={"hidden": 8}, jobs={"layers_per_job": 1})
    assert rules(pending(study, config, "probes")) == PROBES - {"extract_states"}
    assert up_to_date(study, CONFIG)  # although its states are now newer than its probes


def test_a_copy_that_lost_the_times_of_its_files_measures_nothing(study):
    for age, path in enumerate(sorted(study.glob("work/**/*.*"), reverse=True)):
        os.utime(path, (age, age), follow_symlinks=False)
    assert pending(study, CONFIG) == set()

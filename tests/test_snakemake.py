"""The workflow as Snakemake's users steer it: by rule name, as a module, and from a wheel."""

import os
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import yaml
from studies import (
    CONFIG,
    ROOT,
    SPACE,
    SPELLING,
    changed,
    pending,
    prepare,
    ran,
    rules,
    snakemake,
    up_to_date,
)

from spellscope.steps import GATES, STEPS

PAPER = yaml.safe_load((ROOT / "config/paper.yaml").read_text())
OFFLINE = {"env": os.environ | {"HF_HUB_OFFLINE": "1"}}


@pytest.mark.parametrize(
    ("jobs", "tiles"), [({}, 16), ({"layers_per_job": 1, "positions_per_job": 1}, 600)]
)
def test_the_papers_study_is_planned_offline_and_without_torch(tmp_path, jobs, tiles):
    no_torch = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"
    names = pending(tmp_path, PAPER | {"jobs": PAPER["jobs"] | jobs}, before=no_torch, **OFFLINE)
    assert sum(name.startswith("attribute_neurons") for name in names) == tiles
    assert "draw_report" in names


def test_the_number_of_rules_is_small(tmp_path):
    listed = snakemake(tmp_path, PAPER, "--list-rules", **OFFLINE)
    names = re.findall(r"^(\w+)(?: \(.*)?$", listed, re.MULTILINE)
    assert set(STEPS) - {"chunks"} < set(names) and len(names) <= 60


def test_a_rule_reads_only_from_steps_that_its_key_covers(finished, monkeypatch):
    from spellscope.config import parse_config
    from spellscope.study.survey import survey

    graph = snakemake(finished, CONFIG, "--rulegraph")
    names = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph))
    edges = {(names[a], names[b]) for a, b in re.findall(r"(\d+) -> (\d+)", graph)}
    assert ("extract_states", "train_probes") in edges
    monkeypatch.chdir(finished)
    run = survey(parse_config(CONFIG)).first
    assert not [(a, b) for a, b in edges if b in STEPS and a not in {*run.lineage(b), *GATES}]


def test_rules_are_steered_by_name(study):
    config = changed(tasks=[SPACE])
    assert rules(ran(study, config, "lens", "--forcerun", "read_lens")) == {
        "read_lens",
        "gather_lens",
    }
    forced = rules(pending(study, config, "summaries", "--forcerun", "train_probes"))
    assert {"train_probes", "gather_probes", "summarize"} < forced
    assert not forced & {"spell_words", "try_model"}
    asked = ["--set-resources", "spell_words:mem_mb=1234", "--set-threads", "spell_words=3"]
    listed = snakemake(
        study, changed(seed=1), "--until", "spell_words", *asked, "-n", "--cores", "8"
    )
    assert "mem_mb=1234" in listed and "threads: 3" in listed and "read_lens" not in listed


def test_a_run_is_quiet_and_ends_with_its_results(finished):
    printed = (finished / "printed.txt").read_text()
    assert len(printed) < 4000 and re.search(r"\d+ of \d+ jobs in .*, about .* left", printed)
    assert "Dropped: " in printed and "1 not a single token" in printed
    assert "tiny (space) gets" in printed
    assert printed.rstrip().endswith(f"The report is {finished}/results/report.html")
    assert up_to_date(finished, CONFIG)
    assert pd.read_csv(next(finished.glob("logs/train_probes/**/*.tsv")), sep="\t").s.item() > 0


def test_snakemakes_own_report_has_the_figures(study):
    snakemake(study, CONFIG, "--report", "own.html")
    assert "layer_probes-space.pdf" in (study / "own.html").read_text()


def test_another_workflow_loads_this_one(trained_folder, tmp_path):
    prepare(tmp_path, trained_folder)
    (tmp_path / "Snakefile").write_text(f"""
configfile: "theirs.yaml"

module spellscope:
    snakefile: "{ROOT}/workflow/Snakefile"
    config: config
    prefix: "spelling"

use rule * from spellscope as spellscope_*

rule count:
    default_target: True
    input: "spelling/results/tiny/space/spelling.parquet", "spelling/results/report.html"
    output: config["counted"]
    run:
        import pandas
        open(output[0], "w").write(str(len(pandas.read_parquet(input[0]))))
""")

    def run(words):
        config = changed(tasks=[SPELLING], spelling={"words": words}, counted="count.txt")
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(config))
        line = [sys.executable, "-m", "snakemake", "--cores", "2", "--max-threads", "1"]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert (tmp_path / "count.txt").read_text() == str(words)
        return done.stderr

    run(10)
    assert "Nothing to be done" in run(10)
    assert "spellscope_try_model" not in run(20)
    assert "spellscope_spell_words" not in run(10)
    assert not {"work", "results", "logs"} & {path.name for path in tmp_path.iterdir()}


def test_the_wheel_runs_a_study_in_a_folder_of_its_own(trained_folder, tmp_path):
    site, folder = tmp_path / "site", prepare(tmp_path / "study", trained_folder)
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--quiet"]
    options = ["--no-deps", "--no-build-isolation", "--no-cache", "--target", site]
    subprocess.run([*install, *options, ROOT], check=True)
    installed = {"env": os.environ | {"PYTHONPATH": str(site)}, "cwd": folder, "check": True}
    subprocess.run([site / "bin/spellscope", "init"], **installed)
    (folder / "config/config.yaml").write_text(yaml.safe_dump(changed(tasks=[SPELLING])))
    (folder / "more.yaml").write_text("spelling: {words: 7}")
    line = [site / "bin/spellscope", "run", "--max-threads", "1", "--configfile", "more.yaml"]
    printed = subprocess.run(line, capture_output=True, text=True, **installed).stderr
    assert str(site / "spellscope/bundle/Snakefile") in printed
    assert "of 7 words" in (folder / "results/report.html").read_text()


def test_the_manuals_new_stage_runs(study, tmp_path):
    clone, manual = tmp_path / "clone", (ROOT / "docs/development.md").read_text()
    for folder in ("src", "workflow", "config", "envs", "profiles"):
        shutil.copytree(ROOT / folder, clone / folder)
    blocks = re.findall(r"^(In `\w+` of )?`([\w./]+)`.*:\n\n```python\n([^`]+)```", manual, re.M)
    before = {"steps.py": '    "spell_words"', "__init__.py": "    jobs: JobSettings"}
    for registered, name, code in blocks:
        path = clone / name
        mark = before.get(path.name)
        path.write_text(path.read_text().replace(mark, code + mark) if registered else code)
    assert len(blocks) == 5
    ours = [
        "--snakefile",
        clone / "workflow/Snakefile",
        "--workflow-profile",
        clone / "profiles/default",
    ]
    environment = os.environ | {"PYTHONPATH": str(clone / "src")}
    config = changed(tasks=[SPACE], norms={"words": 7})
    assert rules(ran(study, config, "summaries", *ours, env=environment)) == {
        "measure_norms",
        "summarize",
    }
    assert len(pd.read_parquet(study / "results/tiny/space/norms.parquet")) == 7


def test_make_notices_a_venv_that_another_python_made(tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(tmp_path / "an unloaded module/python3.9")
    line = ["make", "--file", ROOT / "Makefile", "python"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "made by another Python" in done.stdout

"""Results that releases stored, from the tiny model and studies.CONFIG.

Commit 7c4539e wrote `format1/`, and commit 3e4e803 wrote `format1_0.2.0/`.
"""

import json
import os
import shutil

import pandas as pd
import pytest
from studies import ROOT, SPELLING, changed, prepare, snakemake, spellscope

from spellscope.analysis.results import Results
from spellscope.config import parse_config
from spellscope.store import fingerprint, write_json
from spellscope.study.released import take_over
from spellscope.study.survey import survey

RELEASED = ROOT / "tests/format1/results"


def test_its_results_open_and_redraw(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "results")
    run = Results(folder / "tiny/space")
    assert run.summary["breakthrough_layer"] == 3 and len(run.table("probes")) == 36
    spellscope("report", folder)
    ours, theirs = (pd.read_csv(f / "tables/headlines.csv") for f in (folder, RELEASED))
    pd.testing.assert_frame_equal(ours[theirs.columns], theirs)
    page = (folder / "report.html").read_text()
    assert page.count("<img") >= 19 and "donors that start with other letters" in page
    take_over(tmp_path, dry_run=False)  # redrawn, and with no work/, they are still kept
    assert (tmp_path / "results-0.1.0/tiny/space/probes.parquet").exists()


def test_results_of_0_2_0_open_whole_and_redraw(tmp_path):
    stored = ROOT / "tests/format1_0.2.0/results"
    directory = shutil.copytree(stored, tmp_path / "results")
    for path in stored.glob("*/*/*.parquet"):
        table = Results(directory / path.parent.relative_to(stored)).table(path.stem)
        pd.testing.assert_frame_equal(table, pd.read_parquet(path))
    spellscope("report", directory)
    actual, expected = (pd.read_csv(d / "tables/headlines.csv") for d in (directory, stored))
    pd.testing.assert_frame_equal(actual[expected.columns], expected)
    findings = pd.read_csv(directory / "tables/findings.csv")
    assert len(findings) == len(pd.read_csv(stored / "tables/findings.csv"))
    for figure in ("embedding_probes", "ablation_curve", "head_knockouts"):
        assert (directory / f"figures/{figure}-space.pdf").exists()


def test_a_run_says_that_it_measures_again_and_deletes_nothing(trained_folder, tmp_path):
    shutil.copytree(RELEASED, prepare(tmp_path, trained_folder) / "results")
    write_json(cell := tmp_path / "work/tiny/space/cells/lens/N01.parquet", "old")
    config = changed(tasks=[SPELLING])
    assert "will be measured again" in snakemake(tmp_path, config, "--dry-run")
    printed = snakemake(tmp_path, config)
    assert printed.index("will be measured again") < printed.index("Job stats")
    for path in RELEASED.rglob("*.*"):
        kept = tmp_path / "results-0.1.0" / path.relative_to(RELEASED)
        assert kept.read_bytes() == path.read_bytes()
    assert cell.exists() and not (tmp_path / "results/tiny/slash").exists()
    assert "measured again" not in snakemake(tmp_path, config)
    spellscope("clean", "--delete", "-d", tmp_path, "--configfile", tmp_path / "study.yaml")
    assert not cell.exists() and (tmp_path / "results-0.1.0/study.json").exists()


@pytest.mark.parametrize("kept", ["work", "results"])
def test_its_pinned_commits_carry_over(tmp_path, kept):
    source, commit = "some/model", "a" * 40
    if kept == "work":
        asked = fingerprint([fingerprint([source, "main"])] * 2)
        write_json(
            stamp := tmp_path / "work/tiny/.model/settings/pin_model.0.json", {"files": asked}
        )
        os.utime(stamp, (0, 0))
        pin = dict.fromkeys(["weights", "tokenizer"], [source, commit])
        write_json(tmp_path / "work/tiny/.model/pin.json", pin)
    else:
        summary = json.loads((RELEASED / "tiny/space/summary.json").read_text())
        summary["settings"]["model"]["source"] = source
        summary |= {"model_commit": commit, "tokenizer_commit": commit}
        write_json(tmp_path / "results/tiny/space/summary.json", summary)

    def revisions(**changes):
        model = {"name": "tiny", "source": source, "layers": 3} | changes
        study = survey(parse_config({"models": [model]}), tmp_path, offline=True)
        return {place.revision for place in study.facts["tiny"].places.values()}

    assert revisions() == {commit}
    assert revisions(revision="step1000") == {"step1000"}

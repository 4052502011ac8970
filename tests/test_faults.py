"""Kills, purges and changes of mind, none of which may leave a stale result or lose a good one."""

import json
import os
import shutil
import time

import pandas as pd
import psutil
import pytest
import tiny
from studies import (
    CONFIG,
    MODEL,
    SPACE,
    SPELLING,
    assert_same_tables,
    changed,
    pending,
    prepare,
    ran,
    rules,
    snakemake,
    spellscope,
    stopped_in,
    up_to_date,
)

from spellscope.analysis.gathering import read_tiles
from spellscope.errors import SpellscopeError
from spellscope.store import write_json, write_table


def table(folder, name):
    return pd.read_parquet(folder / f"results/tiny/space/{name}.parquet")


def test_flipping_word_head_attributes_the_same_words_anew(trained_folder, tmp_path):
    prepare(tmp_path, trained_folder)
    tiny.tokenizer(extra=tiny.WORDS[:4]).save_pretrained(tmp_path / "model")
    (tmp_path / "words.csv").write_text("\n".join(tiny.WORDS[:4]))
    means = []
    for head in (True, False):
        alphabet = {"letters": "adeghilnorstw", "demonstrations": ["hello"], "word_head": head}
        small = {"tasks": [SPACE], "jobs": {"layers_per_job": None}}
        snakemake(tmp_path, changed(**small, dataset={"alphabet": alphabet}), "neurons")
        means.append(table(tmp_path, "neurons").mean_attribution)
    assert (means[0] - means[1]).abs().max() > 0.1 * means[0].abs().max()


def test_a_living_run_holds_the_folder_and_its_leftover_job_harms_no_later_one(study):
    first, second, third = (changed(tasks=[SPACE], spelling={"words": n}) for n in (10, 20, 30))
    with stopped_in("spell_words", study, first, "spelling") as (driver, job):
        assert pending(study, third, "spelling") == {"spell_words tiny space"}
        assert "Another run is at work" in snakemake(study, second, "spelling", succeeds=False)
        driver.kill()
        driver.wait()
        snakemake(study, second, "spelling")
        job.resume()
        while job.is_running() and job.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    assert len(table(study, "spelling")) == 20 and up_to_date(study, second, "spelling")
    assert pending(study, third, "spelling") == {"spell_words tiny space"}
    assert ran(study, first, "spelling") == set()  # the leftover's work counts
    assert len(table(study, "spelling")) == 10


def test_a_run_on_another_host_holds_the_folder_until_it_falls_silent(study):
    write_json(record := study / "work/.runs/other.json", ["login2", os.getpid(), 0, None])
    assert "on login2. If it was killed" in snakemake(study, CONFIG, "check", succeeds=False)
    os.utime(record, (0, 0))
    snakemake(study, CONFIG, "check")


def test_a_killed_attribution_job_resumes_and_fewer_words_delete_none(study, finished):
    more = changed(neurons={"words": 100}, jobs={"layers_per_job": None, "words_per_chunk": 1})

    def chunks():
        return set(study.glob("work/tiny/space/chunks-*/L3_N3/*.safetensors"))

    with stopped_in("attribute_neurons", study, more, "neurons") as (_, job):
        job.resume()
        while len(chunks()) < 6:
            time.sleep(0.01)
    done = 6 + len(chunks()) - 2  # two chunks held the first six words
    assert done < 100
    snakemake(study, more, "neurons")
    logs = [log.read_text() for log in study.glob("logs/attribute_neurons/**/*.log")]
    assert any(f"\n{100 - done} of 100 words to attribute" in log for log in logs)

    assert ran(study, CONFIG) == set() and len(chunks()) == 96
    assert_same_tables(study / "results", finished / "results")
    assert pending(study, more, "neurons") == set()


def test_check_with_another_dataset_invalidates_nothing(study):
    one = {"tasks": [SPELLING]}
    snakemake(study, changed(**one, dataset={"max_words": 50}), "check")
    printed = snakemake(study, changed(**one, dataset={"min_length": 30}), "check", succeeds=False)
    assert "build_dataset tiny space failed: The dataset is empty" in printed
    assert up_to_date(study, CONFIG)


def test_a_page_never_mixes_two_settings(study):
    page = (study / "results/report.html").read_bytes()
    snakemake(study, changed(neurons={"consensus": 0.2}), "neurons")
    assert "under other settings" in spellscope("report", study / "results", succeeds=False)
    assert (study / "results/report.html").read_bytes() == page


def test_a_checkpoint_that_is_overwritten_midway_gives_no_result(study, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.network(seed=1))
    config = changed(tasks=[SPACE], spelling={"words": 10})
    with stopped_in("spell_words", study, config, "spelling") as (driver, job):
        shutil.copy(other / "model.safetensors", study / "model")
        job.resume()
        assert "The files of tiny changed during the run" in driver.communicate()[0]
    assert len(list(study.glob("work/tiny/space/spell_words-*/*"))) == 1
    assert len(table(study, "spelling")) == 120


def test_every_tile_takes_the_precision_of_the_trial_whatever_its_own_hardware(study):
    auto = {"models": [MODEL | {"dtype": "auto"}], "tasks": [SPACE], "positions": [1]}
    config = changed(**auto, probes={"dtype": "auto", "controls": False, "max_epochs": 1})
    before = set(study.glob("work/tiny/space/try_model-*/trial.json"))
    snakemake(study, config, "--until", "try_model")
    (path,) = set(study.glob("work/tiny/space/try_model-*/trial.json")) - before
    trial, other = json.loads(path.read_text()), {"float32": "bfloat16", "bfloat16": "float32"}
    # As if the trial had run on the other kind of hardware.
    chosen = {name: other[trial["decided"][name]] for name in ("dtype", "probe_dtype")}
    write_json(path, trial | {"decided": trial["decided"] | chosen})
    snakemake(study, config, "probes")
    runs = table(study, "probes").attrs["runs"]
    used = {"dtype" if "transformers" in run else "probe_dtype": run["dtype"] for run in runs}
    assert len(runs) == 2 and used == chosen


def test_tiles_of_two_precisions_make_no_table(tmp_path):
    for layer, dtype in enumerate(("float32", "bfloat16")):
        write_table(tmp_path / dtype, pd.DataFrame({"layer": [layer]}), trial=dtype, runs=[])
    with pytest.raises(SpellscopeError, match="differ in precision"):
        read_tiles(tmp_path.iterdir(), ["layer"])


def test_removed_stages_are_withdrawn_and_the_users_files_stay(study):
    results = study / "results"
    own = [results / "figures/spelling-mine.pdf", results / "tiny/slash/notes.txt"]
    own += [results / "figures/lens-space.pdf"]  # one of ours that they have edited
    for path in own:
        path.write_text("mine")
    snakemake(study, changed(tasks=[SPELLING]))
    spellscope("report", results)
    assert all(path.read_text() == "mine" for path in own)
    assert {path.name for path in (results / "tiny").glob("*/*.parquet")} == {
        "dataset.parquet",
        "spelling.parquet",
    }
    assert not list(results.glob("figures/*slash*")) and not list(results.glob("figures/causal*"))


def test_a_redraw_that_fails_leaves_the_old_report(study):
    def report():
        files = [study / "results/report.html", *study.glob("results/figures/*")]
        return {path: path.read_bytes() for path in files}

    before = report()
    published = study / "results/tiny/space/lens.parquet"
    published.write_bytes(published.read_bytes()[:100])
    printed = spellscope("report", study / "results", succeeds=False)
    assert "lens.parquet is missing or damaged" in printed and "Traceback" not in printed
    assert report() == before


def test_deleted_or_damaged_results_come_back(study, finished):
    (study / "results/tiny/space/probes.parquet").unlink()
    (study / "results/tiny/space/lens.parquet").write_text("")
    (study / "results/tables/findings.csv").unlink()
    assert ran(study, CONFIG) == set()
    assert_same_tables(study / "results", finished / "results")
    assert (study / "results/tables/findings.csv").exists()


def test_lost_chunks_and_weights_rerun_nothing_that_is_finished(study, finished):
    purged, cut = (next(study.glob(f"work/*/*/chunks-*/{cell}/*")) for cell in ("L1_N1", "L2_N3"))
    purged.unlink()
    cut.write_bytes(cut.read_bytes()[:-8])
    next(study.glob("work/tiny/fetch_weights-*/*")).unlink()
    assert up_to_date(study, CONFIG)
    jobs = ran(study, changed(neurons={"top_fraction": 0.2}), "summaries")
    assert rules(jobs) == {"fetch_weights", "attribute_neurons", "rank_neurons"} | {
        "gather_neurons",
        "summarize",
    }
    ours, theirs = (table(folder, "neurons").mean_attribution for folder in (study, finished))
    pd.testing.assert_series_equal(ours, theirs, atol=1e-5)


def test_purged_weights_are_fetched_again(tmp_path):
    config = {"models": [{"name": "m", "source": "HuggingFaceTB/SmolLM2-135M"}]}
    own_cache = {"env": os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}}
    snakemake(tmp_path, config, "--until", "fetch_weights", **own_cache)
    (weights,) = tmp_path.glob("hub/*/snapshots/*/model.safetensors")
    assert "fetch_weights" not in rules(pending(tmp_path, config, **own_cache))
    weights.resolve().unlink()
    assert ran(tmp_path, config, "--until", "fetch_weights", **own_cache) == {"fetch_weights m"}
    assert weights.stat().st_size > 10**8
    shutil.rmtree(tmp_path / "hub")

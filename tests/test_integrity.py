"""No command loses a result or a user's file, or leaves a stale result."""

import copy
import errno
import os
import random
import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest
import tiny
from snakemake.utils import update_config
from studies import (
    CONFIG,
    MODEL,
    ROOT,
    SLASH,
    SPACE,
    SPELLING,
    assert_same_tables,
    changed,
    prepare,
    ran,
    rules,
    snakemake,
    spellscope,
    stopped_in,
)

from spellscope.analysis.results import Results
from spellscope.config import parse_config
from spellscope.configfile import read_config
from spellscope.errors import SpellscopeError
from spellscope.study import cgroups, repair, terminal
from spellscope.study.survey import survey


def snapshot_files(directory):
    """Return every entry's time and content, apart from the config."""
    paths = (path for path in directory.rglob("*") if path.name != "study.yaml")
    return {p: (p.lstat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}


def clean(study, *arguments, **options):
    config = ["--configfile", study / "study.yaml"]
    return spellscope("clean", "--directory", study, *config, *arguments, **options)


def test_clean_deletes_only_what_spellscope_wrote(study, tmp_path):
    scratch = (study / "work").rename(tmp_path / "scratch")
    (study / "work").symlink_to(scratch)
    (obsolete,) = scratch.glob("tiny/slash/train_probes-*")
    foreign_files = [
        scratch / "thesis/corpus/chunks/chapter.txt",
        scratch / "thesis/.draft.partial",
        scratch / "thesis/corpus" / f".{'0' * 32}.partial",
        scratch / "colleague/space" / f"spell_words-{'0' * 16}/spelling.parquet",
        scratch / "tiny/slash/chunks/notes.txt",
        obsolete / "notes.txt",
        obsolete / ".notes.partial",
    ]
    (leftover := obsolete / f".{'0' * 32}.partial").write_text("from a killed job")
    shared_chunks = tmp_path / "shared" / "L1_N1" / f"{'0' * 16}.safetensors"
    for path in [*foreign_files, shared_chunks]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("not ours")
    (link := scratch / "tiny/space" / f"chunks-{'0' * 16}").symlink_to(tmp_path / "shared")
    published = snapshot_files(study / "results")

    snakemake(study, changed(tasks=[SPACE]), "--dry-run")
    printed = clean(study)
    assert obsolete.name in printed and "0.1.0" not in printed and list(obsolete.glob("L*"))
    clean(study, "--delete")
    assert not list(obsolete.glob("L*")) and not leftover.exists() and not link.is_symlink()
    assert all(path.read_text() == "not ours" for path in [*foreign_files, shared_chunks])
    # The slash task is still published, so its tables keep their originals.
    assert snapshot_files(study / "results") == published
    assert list(scratch.glob("tiny/slash/gather_probes-*/probes.parquet"))


def test_clean_rejects_a_config_that_never_ran(study):
    snakemake(study, changed(tasks=[SPELLING], seed=1), "check")
    before = set(study.glob("[wr]*/[!.]*/**/*"))
    assert "has not run in this directory" in clean(study, "--delete", succeeds=False)
    assert set(study.glob("[wr]*/[!.]*/**/*")) == before


def test_truncated_table_is_recomputed(study, finished):
    (keyed,) = study.glob("work/tiny/space/gather_lens-*/lens.parquet")
    keyed.write_bytes(keyed.read_bytes()[:100])
    assert "gather_lens" in rules(ran(study, CONFIG, "summaries"))
    assert_same_tables(study / "results", finished / "results")


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("tiny/space/read_lens-*/*.parquet", "truncate"),
        ("tiny/space/rank_neurons-*/*.safetensors", "truncate"),
        ("tiny/space/try_model-*/trial.json", "truncate"),
        ("draw_report-*/report.html", "truncate"),
        ("draw_report-*/figures/lens-space.png", "truncate"),
        ("tiny/space/build_dataset-*/dropped.csv", "drop the last row"),
        ("tiny/space/spell_words-*/spelling.parquet", "overwrite a page"),
    ],
)
def test_damaged_output_is_detected(study, monkeypatch, pattern, damage):
    monkeypatch.chdir(study)
    settings = read_config(ROOT / "config/config.yaml")
    update_config(settings, CONFIG)
    resolved = survey(parse_config(settings))
    assert not repair.find_damaged_outputs(resolved)
    (path,) = (study / "work").glob(pattern)
    data = path.read_bytes()
    damaged = {
        "truncate": data[:-5],
        "drop the last row": b"".join(data.splitlines(keepends=True)[:-1]),
        "overwrite a page": data[:200] + b"x" + data[201:],
    }
    path.write_bytes(damaged[damage])
    assert repair.find_damaged_outputs(resolved) == {path.relative_to(study)}


def test_large_checkpoints_are_identified_by_content(tmp_path, monkeypatch):
    def get_key(source):
        config = parse_config({"models": [MODEL | {"source": source}]})
        return survey(config).first.key("spell_words")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("spellscope.models.hub._HASH_UP_TO_BYTES", 100_000)
    for seed, name in enumerate(("first", "second")):
        os.utime(tiny.save(tmp_path / name, tiny.network(seed=seed)) / "model.safetensors", (1, 1))
    shutil.copytree("first", "moved", copy_function=shutil.copyfile)
    first, second = get_key("first"), get_key("second")
    assert get_key("moved") == first != second
    shutil.copy2("second/model.safetensors", "first")
    assert get_key("first") == second


OTHER = {"name": "other", "source": "other", "dtype": "float32"}
TASK = SPELLING | {"stages": ["spelling", "lens"]}
CONFIG_CHANGES = [
    {"tasks": [TASK | {"shots": 2}]},
    {"tasks": [TASK | {"models": ["other"]}]},
    {"models": [MODEL]},
    {"models": [MODEL | {"bos": False}, OTHER]},
    {"models": [MODEL | {"source": "other"}, OTHER | {"source": "model"}]},
    {"dataset": {"shared": False}},
    {"dataset": {"min_length": 6}},
    {"dataset": {"max_words": 20}},
    {"positions": [2, 4]},
    {"lens": {"words": 7}},
    {"seed": 3},
]


def test_any_change_of_config_gives_a_fresh_runs_tables(trained_folder, tmp_path):
    def prepare_study(name):
        directory = prepare(tmp_path / name, trained_folder)
        tiny.network().save_pretrained(directory / "other")
        tiny.tokenizer(words=tiny.WORDS[:50]).save_pretrained(directory / "other")
        return directory

    base = changed(models=[MODEL, OTHER], tasks=[TASK], dataset={"shared": True})
    reused = prepare_study("reused")
    snakemake(reused, base | {"tasks": [TASK | {"models": ["tiny"]}]}, "summaries")
    generator = random.Random(0)
    for index, change_count in enumerate((0, 1, 2)):
        config = copy.deepcopy(base)
        for change in generator.sample(CONFIG_CHANGES, change_count):
            update_config(config, change)
        fresh = prepare_study(f"fresh{index}")
        for directory in (reused, fresh):
            snakemake(directory, config, "summaries")
        assert_same_tables(reused / "results", fresh / "results", and_more=True)


def test_word_file_is_keyed_by_its_suffix_too(study, monkeypatch):
    monkeypatch.chdir(study)
    shutil.copy("words.csv", "words.dic")
    configs = (CONFIG, changed(dataset={"words_file": "words.dic"}))
    assert len({survey(parse_config(config)).first.key("build_dataset") for config in configs}) == 2


def test_dry_run_changes_nothing(study, trained_folder, tmp_path):
    next(study.glob("work/*/*/chunks-*/L1_N1/*")).unlink()
    (study / "results/tiny/space/lens.parquet").write_text("edited")
    before = snapshot_files(study)
    printed = snakemake(study, changed(spelling={"words": 7}), "--dry-run")
    assert "output: results/tiny/space/lens.parquet" in printed and "are damaged" in printed
    assert snapshot_files(study) == before

    fresh = prepare(tmp_path / "fresh", trained_folder)
    before = snapshot_files(fresh)
    assert "draw_report" in snakemake(fresh, CONFIG, "--dry-run")
    assert snapshot_files(fresh) == before


def test_results_reject_tables_of_other_settings(study):
    opened_before = Results(study / "results/tiny/space")
    snakemake(study, changed(tasks=[SPACE], lens={"words": 7}), "lens")
    with pytest.raises(SpellscopeError, match="lens.parquet was measured under other settings"):
        Results(study / "results/tiny/space")
    with pytest.raises(SpellscopeError, match="other settings"):
        opened_before.table("lens")
    with pytest.raises(SpellscopeError, match="has no summary.json"):
        Results(study / "results/tiny")


@pytest.mark.parametrize("time_offset", [-1000, 1000], ids=["past", "future"])
def test_restored_label_is_republished_despite_equal_times(study, time_offset):
    first, second = (changed(models=[MODEL | {"label": x}], tasks=[SLASH]) for x in "AB")
    for config in (first, second):
        snakemake(study, config, "summaries")
    timestamp = int((study / "study.yaml").stat().st_mtime) + time_offset
    pattern = "results/**/*" if time_offset > 0 else "[wr]*/**/*"
    for path in study.glob(pattern):
        os.utime(path, (timestamp, timestamp))
    snakemake(study, first, "summaries")
    assert Results(study / "results/tiny/slash").label == "A"


def test_copy_that_followed_links_runs_and_ignores_the_users_modules(finished, tmp_path):
    study = shutil.copytree(finished, tmp_path / "copy", symlinks=False)
    for name in ("tokenize", "secrets", "torch"):
        (study / f"{name}.py").write_text("open('executed', 'w').close()")
    (study / "more.yaml").write_text("spelling: {words: 7}")
    line = [
        sys.executable,
        "-P",
        "-c",
        "from spellscope.cli import main; main()",
        "run",
        "spelling",
    ]
    subprocess.run([*line, "--configfile", "study.yaml", "more.yaml"], cwd=study, check=True)
    assert len(pd.read_parquet(study / "results/tiny/space/spelling.parquet")) == 7
    assert not (study / "executed").exists()


def test_ctrl_c_is_reported_as_an_interruption(study):
    config = changed(tasks=[SPACE], spelling={"words": 7})
    with stopped_in("spell_words", study, config, "spelling") as (driver, job):
        for process in (driver, job):
            process.send_signal(signal.SIGINT)
        job.resume()
        printed = driver.communicate(timeout=120)[0]
    assert "Interrupted after" in printed and "memory" not in printed and "failed" not in printed


def test_full_disk_is_reported_as_the_cause(study, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.chdir(study)
    assert "killed by a signal" in terminal.explain_failure("spell_words tiny space", None)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "No space left on device" in terminal.explain_failure("spell_words tiny space", None)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000", "pod/cpu.max": "max 100000"}, 3),
        ({"cpu,cpuacct/pod/cpu.cfs_quota_us": "400000"}, 4),
        ({"cpu,cpuacct/pod/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_default_core_count_follows_the_cpu_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {**files, "cpu,cpuacct/pod/cpu.cfs_period_us": "100000"}
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    contents["proc/self/cgroup"] = "3:cpu,cpuacct:/pod\n0::/pod\n"
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.count_usable_cores(tmp_path) == expected


def test_dry_run_needs_no_write_permission(study):
    # Permissions do not bind root, so the check that Snakemake makes is denied instead.
    deny_writes = (
        "import os; access = os.access\n"
        "os.access = lambda path, mode, **options: "
        "not (mode == os.W_OK and 'results' in str(path)) and access(path, mode, **options)"
    )
    printed = snakemake(study, changed(lens={"words": 7}), "--dry-run", before=deny_writes)
    assert "output: results/tiny/space/lens.parquet" in printed

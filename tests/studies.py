"""Running the workflow as a user does."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pandas as pd
import psutil
import tiny
import yaml

from spellscope.study import warm

# Where SLURM is installed but not running, every start of Snakemake would wait for it.
if "SPELLSCOPE_TEST_SLURM" not in os.environ:
    os.environ["SLURM_CONF"] = os.devnull

ROOT = Path(__file__).parents[1]
SPACE = {"name": "space", "separator": " "}
SPELLING = {"name": "space", "stages": ["spelling"]}
SLASH = {"name": "slash", "separator": "/", "stages": ["spelling", "probes"]}
MODEL = {"name": "tiny", "source": "model", "dtype": "float32"}
CONFIG = {
    "models": [MODEL],
    "tasks": [SPACE, SLASH],
    "positions": [1, 2, 3],
    "dataset": {"words_file": "words.csv"},
    "probes": {"hidden": 16, "learning_rate": 0.01, "max_epochs": 40, "dtype": "float32"},
    "neurons": {"words": 6, "top_fraction": 0.1, "tolerance": 0, "min_letter_examples": 2},
    "ablation": {"neurons": 10, "words": 30, "control_seeds": 2},
    "spelling": {"words": 400},
    "lens": {"words": 100},
    "causal": {"words": 40},
    "jobs": {"layers_per_job": 2, "words_per_chunk": 4},
    "device": "cpu",
}


def changed(**changes):
    """CONFIG with some keys replaced, and mappings merged."""
    merged = {
        key: CONFIG.get(key, {}) | new for key, new in changes.items() if isinstance(new, dict)
    }
    return CONFIG | changes | merged


def prepare(folder, model):
    shutil.copytree(model, folder / "model")
    words = [*tiny.WORDS, "hello", "zzzzzz", "=1+1", tiny.WORDS[0]]
    (folder / "words.csv").write_text("\n".join(["word", *words]))
    return folder


def command(folder, config, *arguments, before=""):
    (folder / "study.yaml").write_text(yaml.safe_dump(config))
    start = [sys.executable, "-c", f"{before}\nfrom snakemake.cli import main; main()"]
    where = ["--snakefile", ROOT / "Snakefile", "--directory", folder]
    return [*start, *where, *arguments, "--configfile", folder / "study.yaml"]


@cache
def shared_server():
    """One for the whole suite, where each run would start its own."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warm.start()
    return {warm.SERVER: os.environ.pop(warm.SERVER)} if warm.SERVER in os.environ else {}


def snakemake(folder, config, *arguments, succeeds=True, before="", **options):
    """Returns all that was printed."""
    cores = (
        []
        if {"--profile", "--executor", "--cores"} & set(arguments)
        else ["--cores", "2", "--max-threads", "1"]
    )
    if cores and "env" not in options:
        options["env"] = os.environ | shared_server()
    line = command(folder, config, *arguments, *cores, before=before)
    done = subprocess.run(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-6000:]
    return done.stdout


def _jobs(text):
    """Each job that Snakemake lists, as its rule and its wildcards, without the keys."""
    found = re.findall(r"^(?:local)?rule (\S+):\n((?: +.*\n)*)", text, re.MULTILINE)
    return {
        " ".join([rule, *re.findall(r"\b(?:model|task|layers|positions)=([^,\s]+)", details)])
        for rule, details in found
        if not rule.startswith("publish_") and "log:" in details
    }


def pending(folder, config, *arguments, **options):
    """The jobs that a dry run lists, besides publishing."""
    return _jobs(snakemake(folder, config, *arguments, "--dry-run", **options))


def ran(folder, config, *arguments, **options):
    """The jobs that a real run starts, besides publishing, with Snakemake's own records gone."""
    shutil.rmtree(folder / ".snakemake", ignore_errors=True)
    snakemake(folder, config, *arguments, **options)
    return _jobs("".join(path.read_text() for path in folder.glob(".snakemake/log/*")))


def rules(jobs):
    return {job.split()[0] for job in jobs}


def up_to_date(folder, config, *arguments, **options):
    return "Nothing to be done" in snakemake(folder, config, *arguments, "--dry-run", **options)


def spellscope(*arguments, succeeds=True, **options):
    line = [sys.executable, "-c", "from spellscope.cli import main; main()", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, **options)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def assert_same_tables(ours, theirs, and_more=False):
    """Two folders of results hold the same tables, up to rounding."""
    names = [sorted(p.relative_to(f) for p in f.rglob("*.parquet")) for f in (ours, theirs)]
    assert names[1] and (and_more or names[0] == names[1])
    for name in names[1]:
        tables = (pd.read_parquet(folder / name) for folder in (ours, theirs))
        pd.testing.assert_frame_equal(*tables, atol=1e-5, rtol=1e-4, obj=str(name))


@contextmanager
def stopped_in(rule, folder, config, *arguments):
    """A living run, and its job of this rule, which is suspended before it can write."""
    # A suite that a shell started in the background would pass on an ignored SIGINT.
    handle_interrupts = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    line = command(folder, config, *arguments, "--cores", "1", before=handle_interrupts)
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    driver = psutil.Popen(line, env=os.environ | {warm.COLD: "1"}, **output)
    jobs = []
    try:
        while not jobs:
            assert driver.poll() is None, driver.stdout.read()
            time.sleep(0.02)
            with suppress(psutil.Error):
                children = [(child, child.cmdline()) for child in driver.children(recursive=True)]
                jobs = [c for c, words in children if len(words) == 2 and rule in words[1]]
        jobs[0].suspend()
        yield driver, jobs[0]
    finally:
        for process in (driver, *jobs):
            with suppress(psutil.Error):
                process.kill()
        driver.stdout.close()

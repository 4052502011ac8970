"""The tiny study through profiles/slurm, on the one-node cluster of .ci/slurm-local.sh."""

import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
from studies import MODEL, ROOT, SPACE, assert_same_tables, changed, command, prepare, snakemake

from spellscope.store import write_json

pytestmark = pytest.mark.skipif(
    "SPELLSCOPE_TEST_SLURM" not in os.environ,
    reason="SLURM is absent: .ci/run starts one and sets SPELLSCOPE_TEST_SLURM",
)

CLUSTER = {"partition": "cpu", "gpu_partition": "gpu", "gpu_type": "h100"}
PROFILE = ["--profile", ROOT / "profiles/slurm", "--seconds-between-status-checks", "1"]
PROFILE += ["--slurm-init-seconds-before-status-checks", "2", "--latency-wait", "2"]
WITH_GPU = {"spell_words", "extract_states", "train_probes", "train_controls", "attribute_neurons"}
WITH_GPU |= {
    "ablate_neurons",
    "weigh_attention",
    "read_lens",
    "intervene",
    "try_model",
    "weigh_heads",
    "probe_embeddings",
}
ONE_JOB = {"attention": {"words": 5}}


def records(folder):
    """SLURM's own record of each job that ran in `folder`."""
    shown = subprocess.run(
        ["scontrol", "show", "job", "--oneliner"], capture_output=True, text=True
    )
    jobs = [dict(re.findall(r"(?:^| )([\w:/]+)=(\S*)", line)) for line in shown.stdout.splitlines()]
    return [job for job in jobs if job.get("WorkDir") == str(folder)]


def test_results_equal_a_local_run_and_only_heavy_jobs_get_gpus(finished, trained_folder, tmp_path):
    prepare(tmp_path, trained_folder)
    left_behind = ["sbatch", "--job-name=spellscope_old", f"--chdir={tmp_path}", "--wrap=sleep 600"]
    subprocess.run([*left_behind, "--comment=rule_old"], check=True)
    subprocess.run(
        [*left_behind, "--comment=rule_users", "--job-name=mine", "--time=5"], check=True
    )
    config = changed(
        models=[MODEL | {"gpus": 2}], tasks=[SPACE], cluster=CLUSTER, jobs={"layers_per_job": 8}
    )
    secret = "hf_" + "s3cr3t" * 5
    printed = snakemake(tmp_path, config, *PROFILE, env=os.environ | {"HF_TOKEN": secret})

    jobs = {
        job["Comment"].removeprefix("rule_").partition("_wildcards")[0]: job
        for job in records(tmp_path)
    }
    users = jobs.pop("users")
    subprocess.run(["scancel", users["JobId"]], check=True)
    assert (jobs.pop("old")["JobState"], users["JobState"]) == ("CANCELLED", "RUNNING")
    assert WITH_GPU | {"gather_probes", "draw_report"} < set(jobs)
    assert not {"check_model", "fetch_weights", "publish_table"} & set(jobs)
    for kind, job in jobs.items():
        gpus = f"gres:gpu:h100:{1 if kind.startswith('train') else 2}" if kind in WITH_GPU else ""
        assert job.get("TresPerJob", "").replace("/", ":") == gpus
        assert (job["Partition"], job["JobState"]) == ("gpu" if gpus else "cpu", "COMPLETED")
    assert jobs["spell_words"]["MinMemoryNode"] == "6001M"  # the base, and this model's weights

    assert_same_tables(tmp_path / "results/tiny/space", finished / "results/tiny/space")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert secret not in printed and not any(secret.encode() in path.read_bytes() for path in files)


def test_a_job_that_finds_no_gpu_fails_and_its_retry_asks_for_more_and_keeps_the_log(study):
    cluster = CLUSTER | {"gres": "gpu", "gpu_constraint": "fast"}
    config = changed(**ONE_JOB, cluster=cluster, device="auto")
    printed = snakemake(study, config, "attention", *PROFILE, "--retries", "1", succeeds=False)
    logs = set(re.findall(r"log: (\S+/logs/weigh_attention/\S+)", printed))
    assert len(logs) == 2 and "failed: This job asked for 1 GPU(s) and found 0" in printed
    assert all("asked for 1 GPU(s)" in (study / log).read_text() for log in logs)
    asked = [(job["MinMemoryNode"], job["TimeLimit"]) for job in records(study)]
    assert asked == [("6001M", "00:11:00"), ("12001M", "00:21:00")]
    for job in records(study):
        assert (job["TresPerNode"].replace("/", ":"), job["Features"]) == (
            "gres:gpu:h100:1",
            "fast",
        )


def test_a_preempted_job_is_retried_and_a_submitted_driver_spares_itself(study):
    config = changed(**ONE_JOB, cluster=CLUSTER | {"gpu_type": "a100-80gb"})
    line = shlex.join(map(str, command(study, config, "attention", *PROFILE)))
    submit = ["sbatch", "--wait", "--job-name=spellscope_driver", f"--chdir={study}", "--time=5"]
    with subprocess.Popen([*submit, f"--wrap={line}"]) as driver:
        while not any(j["JobState"] == "RUNNING" and "Comment" in j for j in records(study)):
            assert driver.poll() is None
            time.sleep(0.1)
        urgent = ["--partition=urgent", "--gpus=a100-80gb:2", "--output=/dev/null", "--wrap=true"]
        subprocess.run(["sbatch", *urgent], check=True)
        assert driver.wait() == 0
    own, *attempts = records(study)
    assert [job["JobState"] for job in (own, *attempts)] == ["COMPLETED", "PREEMPTED", "COMPLETED"]
    assert attempts[-1]["TresPerNode"].replace("/", ":") == "gres:gpu:a100-80gb:1"


def test_no_job_of_a_silent_run_elsewhere_is_cancelled_and_the_bare_executor_asks_for_4_cpus(study):
    write_json(record := study / "work/.runs/other.json", ["login2", 1, 0, None])
    os.utime(record, (0, 0))
    theirs = ["--job-name=spellscope_other", "--comment=rule_other", f"--chdir={study}"]
    subprocess.run(["sbatch", *theirs, "--wrap=sleep 600"], check=True)
    bare = ["--executor", "slurm", "--jobs", "4", "--slurm-status-command", "squeue", *PROFILE[2:]]
    printed = snakemake(study, changed(**ONE_JOB, cluster=CLUSTER), "attention", *bare)
    other, ours = records(study)
    subprocess.run(["scancel", other["JobId"]], check=True)
    assert other["JobState"] == "RUNNING" and f"scancel {other['JobId']}" in printed
    assert (ours["JobState"], ours["NumCPUs"]) == ("COMPLETED", "4")


def install_command(directory, name, prelude):
    """Put a SLURM command on the returned PATH that runs `prelude` and then the real one."""
    script = directory / name
    script.write_text(f'#!/usr/bin/env bash\n{prelude}\nexec {shutil.which(name)} "$@"\n')
    script.chmod(0o755)
    return f"{directory}{os.pathsep}{os.environ['PATH']}"


def test_survives_an_outage_and_a_lost_environment_and_asks_for_a_hyphenated_gres(study, tmp_path):
    queries = tmp_path / "queries"
    # Every status query fails for 3 s from the first, which outlasts the plugin's five attempts.
    outage = f"""if [[ $* == *"%i|%T"* ]]; then
        date +%s >>{queries}; (($(date +%s) - $(head -1 {queries}) < 3)) && exit 1
    fi"""
    install_command(tmp_path, "squeue", outage)
    path = install_command(
        tmp_path, "sbatch", f'unset SPELLSCOPE_STUDIES; echo "$@" >{tmp_path}/arguments'
    )
    config = changed(**ONE_JOB, cluster=CLUSTER | {"gres": "gpu", "gpu_type": "a100-80gb"})
    snakemake(study, config, "attention", *PROFILE, env=os.environ | {"PATH": path}, timeout=300)
    assert len(queries.read_text().split()) > 1
    (job,) = records(study)
    assert job["TresPerNode"].replace("/", ":") == "gres:gpu:a100-80gb:1"
    assert "--gres=gpu:a100-80gb:1" in (tmp_path / "arguments").read_text()


@pytest.fixture
def short_min_job_age():
    path = Path(os.environ["SLURM_CONF"])
    original = path.read_text()
    path.write_text(original + "MinJobAge=2\n")
    subprocess.run(["scontrol", "reconfigure"], check=True)
    yield
    path.write_text(original)
    subprocess.run(["scontrol", "reconfigure"], check=True)


def test_job_that_is_purged_between_polls_is_found(study, tmp_path, short_min_job_age):
    # No status query succeeds until the controller has forgotten the job.
    squeue = shutil.which("squeue")
    prelude = f'[[ $* == *"%i|%T"* && -n $({squeue} "$@") ]] && exit 1'
    environment = os.environ | {"PATH": install_command(tmp_path, "squeue", prelude)}
    config = changed(**ONE_JOB, cluster=CLUSTER)
    snakemake(study, config, "attention", *PROFILE, env=environment, timeout=400)
    assert not records(study)
    words = pd.read_parquet(study / "results/tiny/space/attention_words.parquet")
    assert words.word.nunique() == 5

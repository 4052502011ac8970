"""Answers the SLURM plugin's status queries. It runs as a script, on the standard library alone.

Usage: slurm_status.py LEDGER RUN_NAME, where LEDGER has sbatch's output for each job of the run.

The plugin waits for ever after five failed queries, for a job that squeue no longer lists, and for
one that was preempted without being requeued.
"""

import re
import subprocess
import sys
from pathlib import Path

_TIMEOUT_SECONDS = 45  # the plugin counts a query as failed after 60 s


def query_states(ledger: Path, run_name: str) -> dict[str, str]:
    """Return each job's state by id. The plugin takes a job that is left out to be running."""
    # Before the query, so that a job submitted in between is not taken for a purged one.
    submitted = re.findall(r"^(\d+)(?:;\S+)?$", ledger.read_text(), re.MULTILINE)
    command = ["squeue", "--format=%i|%T", "--states=all", "--noheader", "--name", run_name]
    try:
        listing = subprocess.check_output(command, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.SubprocessError:
        return {}
    states = dict(re.findall(r"^(\S+)\|(\w+)$", listing, re.MULTILINE))
    listed = {job_id.partition("_")[0] for job_id in states}  # an array's tasks are ID_N
    # For UNKNOWN, Snakemake looks for the job's outputs, and retries the job if one is missing.
    purged = {job_id: "UNKNOWN" for job_id in submitted if job_id not in listed}
    return purged | {
        job: "FAILED" if state == "PREEMPTED" else state for job, state in states.items()
    }


if __name__ == "__main__":
    for job_id, state in query_states(Path(sys.argv[1]), sys.argv[2]).items():
        print(f"{job_id}|{state}")

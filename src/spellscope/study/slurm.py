"""What Snakemake's SLURM plugin leaves undone."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

import tenacity

from spellscope.store import fingerprint, write_text
from spellscope.study import slurm_status
from spellscope.study.study import WORK

_TIMEOUT_SECONDS = 60
_JOB_PREFIX = "spellscope_"  # the SLURM profile's slurm-jobname-prefix


def is_present() -> bool:
    return shutil.which("squeue") is not None


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(subprocess.SubprocessError),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_exponential(),
    reraise=True,
)
def _queue(columns: str, *options: str) -> str:
    command = ["squeue", "--noheader", f"--format={columns}", *options]
    return subprocess.check_output(command, text=True, timeout=_TIMEOUT_SECONDS)


def has_ended(job: str) -> bool:
    try:
        return job not in _queue("%A").split()
    except (OSError, subprocess.SubprocessError):
        return False


def cancel_orphans(unsure_of: Collection[str]) -> None:
    """Stop the jobs of a killed run, unless a host in `unsure_of` may still have a living one."""
    try:
        rows = [line.split("|", 3) for line in _queue("%i|%j|%k|%Z", "--me").splitlines()]
    except subprocess.SubprocessError:
        raise SystemExit("squeue keeps failing. Run again once SLURM answers.") from None
    # The plugin's comment tells its jobs from a driver that was given a similar name.
    orphans = [
        number
        for number, name, comment, folder in (row for row in rows if len(row) == 4)
        if name.startswith(_JOB_PREFIX)
        and comment.startswith("rule_")
        and Path(folder).resolve() == Path.cwd().resolve()
    ]
    if orphans and unsure_of:
        hosts = ", ".join(sorted(unsure_of))
        message = f"A run on {hosts} has gone silent. If it is over, free its GPUs with: scancel"
    elif orphans:
        message = "Cancelling the jobs that an earlier run left behind:"
        subprocess.run(["scancel", *orphans], check=False)
    else:
        return
    print(message, *orphans, file=sys.stderr)


def wrap_commands(environment: Mapping[str, str]) -> None:
    """Put wrappers on the PATH. `environment` is from before the plugin cleared its SLURM_*."""
    path = f"PATH={shlex.quote(environment['PATH'])}"
    ledger = (WORK / ".bin" / "submitted").absolute()
    write_text(ledger, "")
    status = shlex.join([sys.executable, "-I", slurm_status.__file__, str(ledger)])
    # A job inherits sbatch's PATH, which must keep the wrapper of srun.
    sbatch = shlex.quote(shutil.which("sbatch", path=environment["PATH"]) or "/usr/bin/sbatch")
    scripts = {"sbatch": f'set -o pipefail; {sbatch} "$@" | tee -a {shlex.quote(str(ledger))}'}
    # The plugin switches to sacct whenever MinJobAge is short or unknown, even without accounting.
    for command, status_format in (("squeue", "%i|%T"), ("sacct", "JobIdRaw,State")):
        scripts[command] = (
            f'[[ " $* " == *" --format={status_format} "* ]] && {path} exec {status} "${{@: -1}}"\n'
            f'{path} exec {command} "$@"'
        )
    if conf := environment.get("SLURM_CONF"):
        os.environ["SLURM_CONF"] = conf
        # Its job step drops this variable before it calls srun.
        scripts["srun"] = f'{path} SLURM_CONF={shlex.quote(conf)} exec srun "$@"'
    folder = (WORK / ".bin" / fingerprint(scripts)).absolute()
    for name, script in scripts.items():
        write_text(folder / name, f"#!/usr/bin/env bash\n{script}\n")
        (folder / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{environment['PATH']}"

# The study, and the functions that rules use. Each `{key}` in a path is the hash of all that the
# file depends on: spellscope/steps.py says what that is.

import json
import os
from functools import cache
from pathlib import Path

from snakemake.jobs import Job as SnakemakeJob
from snakemake.persistence import PersistenceBase
from snakemake.settings.enums import RerunTrigger
from snakemake.utils import update_config

from spellscope.steps import STAGES
from spellscope.study import cleaning, launch, publish, resources, slurm, warm
from spellscope.study.job import Job
from spellscope.study.sharing import Machine
from spellscope.study.terminal import Terminal
from spellscope.study.wiring import Edges

ROOT = Path(workflow.modifier.path_modifier.replace_prefix("logs")).parent
ENVIRONMENT = os.environ.copy()  # before the SLURM plugin clears parts of it


def allow_read_only_directory():
    """For a dry run. Snakemake has no option to skip `.snakemake/`, or its check of permissions."""
    initialize = PersistenceBase.__init__

    def initialize_elsewhere(self, path, **options):
        if not Path(".snakemake/metadata").is_dir():
            path = workflow.snakemake_tmp_dir / "persistence"
        initialize(self, path=path, **options)

    async def skip_check(self):
        pass

    PersistenceBase.__init__ = initialize_elsewhere
    SnakemakeJob.check_protected_output = skip_check


if workflow.is_main_process:
    # Not `configfile:`, which a module skips, and which a queued job would read again.
    files = [workflow.source_path("../../config/config.yaml"), *workflow.configfiles]
    settings = launch.read_base_config(files)
    update_config(settings, config)
    as_module = not workflow.modifier.is_main_snakefile()
    dry_run = workflow.output_settings.dryrun
    if dry_run and not as_module:
        allow_read_only_directory()
    ACCESS = launch.acquire_access(as_module, dry_run)
    STUDY = launch.read_study(settings, ROOT, as_module, dry_run, ACCESS.read_only)
    workflow.register_envvars(*launch.list_job_variables())
else:
    ACCESS = launch.Access("This is a job.")
    STUDY = launch.frozen_study(ROOT / "logs")
    os.environ.update({launch.SUBMITTED: "1" if workflow.remote_exec else ""})

RUNS = list(STUDY.runs.values())
REPORT = publish.report_files(STUDY, foreseen=True)


wildcard_constraints:
    model="[^/]+",
    task="[^/]+",
    key="[0-9a-f]+",
    layers=r"[\d+-]+",
    positions=r"[\d+-]+",


def job_of(wildcards):
    return Job.named(STUDY, dict(wildcards.items()))


@cache
def edges():
    asked = workflow.dag_settings
    ordinary = asked.forceall or set(asked.rerun_triggers) != {RerunTrigger.MTIME}
    return Edges(list(map(str, asked.forcerun)), ordinary)


def edge(job, rule, path):
    return str(path) if edges().passes_on(job, rule) else ancient(str(path))


def tiles_of(rule):
    """An input: the tiles of `rule` that hold the job's cells."""

    def files(wildcards):
        job = job_of(wildcards)
        return [edge(job, rule, path) for path in edges().files(job, rule)]

    return files


def made_by(rule):
    """An input: the first file of `rule`, under the job's settings."""
    return lambda wildcards: next(iter(tiles_of(rule)(wildcards)), [])


def run_tables(wildcards):
    job = job_of(wildcards)
    return [edge(job, rule, job.run.folder(rule) / name) for name, rule in job.run.tables().items()]


def study_tables(wildcards):
    job = job_of(wildcards)
    files = (keyed for run in RUNS for keyed in publish.run_files(run).values())
    return [edge(job, "summarize", path) for path in files]


# What a job needs in order to load the model. Its resources follow the sizes in `check`.
MODEL = {
    "weights": made_by("fetch_weights"),
    "dataset": made_by("build_dataset"),
    "check": made_by("check_task"),
    "trial": made_by("try_model"),
}


def limit(name):
    # Until the task is checked, reading its sizes fails. Snakemake takes that for "ask again
    # later" if the file is an input, and the function has a parameter named `input`.
    def value(wildcards, input, attempt):
        job = job_of(wildcards)
        return resources.limits(job, resources.size_of(job.run), attempt)[name]

    return value


def place(name):
    return lambda wildcards: resources.placement(job_of(wildcards)).get(name)


REQUEST = {name: limit(name) for name in ("mem_mb", "runtime")}
REQUEST |= {name: place(name) for name in resources.PLACEMENT}


@cache
def machine():
    return Machine.here(workflow.resource_settings.cores or 1, use_gpu=STUDY.config.device != "cpu")


def heavy_threads(wildcards):
    if workflow.remote_exec or workflow.non_local_exec:
        return workflow.resource_settings.max_threads or 4
    os.environ[launch.SHARED_GPU] = json.dumps([machine().cores, machine().gpu_memory])
    return machine().threads(job_of(wildcards))


def published(stage=None):
    """A target's files in results/."""
    runs = [run for run in RUNS if stage in (None, "dataset", *run.stages)]
    return [str(plain) for run in runs for plain in publish.run_files(run, stage)]


def original(wildcards):
    """What `publish_table` copies, and the reminder that makes it do so."""
    files = publish.run_files(STUDY.runs[wildcards.model, wildcards.task])
    plain = Path("results", wildcards.model, wildcards.task, wildcards.name)
    others = [str(path) for path in files if path != plain and plain.name == "summary.json"]
    reminder = publish.reminder(STUDY, {plain: files[plain]}, ACCESS.read_only)
    return {"keyed": str(files[plain]), "reminder": str(reminder), "described": others}


def report_reminder(wildcards):
    files = publish.report_files(STUDY)
    return str(publish.reminder(STUDY, files, ACCESS.read_only, bool(publish.outdated(STUDY))))


def begin_run():
    global TERMINAL
    if ACCESS.read_only:
        raise SystemExit(ACCESS.denial)
    if workflow.non_local_exec and slurm.is_present():
        slurm.wrap_commands(ENVIRONMENT)
        slurm.cancel_orphans({driver.host for driver in ACCESS.silent_drivers})
    TERMINAL = Terminal(STUDY, workflow.dag, workflow.non_local_exec)
    if TERMINAL.measures:
        cleaning.record_measurement(STUDY)
    if not workflow.non_local_exec and machine().gpu_memory is None and TERMINAL.loads_torch > 1:
        warm.start()
    if not workflow.output_settings.verbose:
        TERMINAL.take_over(logger)


def end_run(succeeded):
    TERMINAL.finish(succeeded)

"""How rules are joined: which files a job waits for, and whose times can rerun it."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from spellscope.steps import GATES, STEPS
from spellscope.study.job import Job


class Edges(NamedTuple):
    """A keyed file is right whenever it exists. So only `--forcerun` has to travel downstream."""

    forced: Collection[str]
    # With other rerun triggers than `mtime`, Snakemake's ordinary reasoning is left alone.
    ordinary: bool

    def passes_on(self, job: Job, rule: str) -> bool:
        """Whether making the files of `rule` again is to rerun `job`."""
        unknown = any(name in GATES or name not in STEPS for name in self.forced)
        return self.ordinary or unknown or bool(job.run.lineage(rule) & set(self.forced))

    def files(self, job: Job, rule: str) -> list[Path]:
        """A finished job leaves out what is gone. Else making that again would rerun it."""
        files = job.inputs(rule)
        gone = [path for path in files if not (job.run.study.root / path).exists()]
        # States are made again for whichever of their readers is forced.
        forced = self.passes_on(job, job.rule) or (self.forced and job.rule == "extract_states")
        if not gone or forced or rule == "extract_states":
            return files
        return [path for path in files if path not in gone] if job.finished else files

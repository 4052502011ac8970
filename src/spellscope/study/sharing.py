"""Sharing one machine among jobs. A job's share of the cores is its share of the memory too.

Snakemake never hands out more threads than `--cores`, so the jobs that it runs together fit.
"""

import math
import re
import shutil
import subprocess
from typing import NamedTuple

import psutil

from spellscope.steps import STEPS
from spellscope.study import cgroups, resources
from spellscope.study.job import Job

_FEWEST_THREADS = {"cpu": 4, "gpu": 2}
# On a CPU a job gets the cores that bring it down to this, so a long one never leaves any idle.
_SHORT_SECONDS = 30
_GPU_BATCH_BYTES = 16e9  # beside the weights, with CUDA's own memory
_PRODUCTS = "attribution_products"
_SHAREABLE = re.compile(r"(\d+) MiB, Default, (?!Enabled).*")  # neither exclusive nor partitioned


class Machine(NamedTuple):
    cores: int
    memory: float  # free bytes
    gpu_memory: float | None  # None without a GPU, and 0 for one that cannot be shared

    @classmethod
    def here(cls, cores: int, use_gpu: bool) -> "Machine":
        memory = min([psutil.virtual_memory().available, *cgroups.read_memory_limits()])
        return cls(cores, memory, _gpu_memory() if use_gpu else None)

    def threads(self, job: Job) -> int:
        """All the cores, until `try_model` has shown how the model is held."""
        trial = resources.trial_of(job.run)
        checked = (job.run.study.root / resources.check_file(job.run)).exists()
        if not (trial and checked) or job.gpus > 1 or self.gpu_memory == 0:
            return self.cores
        size, tried = resources.size_of(job.run), trial["checked_on"]
        hardware: resources.Hardware = "cpu" if self.gpu_memory is None else "gpu"
        if (tried["device"] == "cpu") != (hardware == "cpu"):
            return self.cores
        shares = [1e6 * resources.memory_mb(job, size, hardware) / self.memory]
        if self.gpu_memory is None:
            on_one_core = 2 * resources.forecast_seconds(job, size, "cpu")
            shares.append(on_one_core / _SHORT_SECONDS / self.cores)
        else:
            # Without exact products in bfloat16, attribution loads wider weights.
            narrow = tried["dtype"] == "bfloat16" and "bfloat16" in tried.get(_PRODUCTS, "")
            weights = size.shape.parameters * (STEPS[job.rule].runs_on == "model")
            shares.append((weights * (2 if narrow else 4) + _GPU_BATCH_BYTES) / self.gpu_memory)
        needed = max(math.ceil(self.cores * max(shares)), _FEWEST_THREADS[hardware])
        # Cores that no second job of this size could use are not left over.
        return self.cores // max(self.cores // needed, 1)


def _gpu_memory() -> float | None:
    """What is free on the fullest card: which one a job gets is CUDA's choice."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["--query-gpu=memory.free,compute_mode,mig.mode.current", "--format=csv,noheader"]
    answer = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True)
    if answer.returncode or not answer.stdout:
        return None
    cards = [_SHAREABLE.fullmatch(line) for line in answer.stdout.splitlines()]
    return min(int(card[1]) * 2**20 if card else 0 for card in cards)

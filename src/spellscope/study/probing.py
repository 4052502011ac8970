"""What the jobs that train probes share."""

from pathlib import Path

from spellscope.study.script import Script

from safetensors.torch import load_file
from torch import Tensor

from spellscope.measure.probes import Prober, Targets
from spellscope.models.devices import describe, keep_to_budget, reuse_freed_memory
from spellscope.store import read_notes
from spellscope.study.requirements import probe_folds


def create_prober(job: Script, class_count: int) -> Prober:
    """Return a prober in the dtype that `try_model` chose, and add it to the job's provenance."""
    reuse_freed_memory()
    settings = job.config.probes
    if settings.dtype == "auto":
        settings = settings.model_copy(update={"dtype": job.notes["trial"]["probe_dtype"]})
    prober = Prober(settings, class_count, job.config.seed, job.device)
    keep_to_budget(prober.device, job.gpu_budget)
    job.notes["runs"].append(describe(prober.device, prober.dtype))
    return prober


def prepare(job: Script) -> tuple[Prober, dict[int, Targets], dict[str, Tensor]]:
    """The trainer, what is to be predicted at each position, and the tile's states."""
    job.notes = read_notes(Path(job.input.states))
    words, folds = list(job.words()), probe_folds(job.dataset, job.config, job.positions)
    targets = {n: Targets.at(n, job.run.form, words, folds) for n in job.positions}
    prober = create_prober(job, len(targets[job.positions[0]].letters))
    return prober, targets, load_file(job.input.states)

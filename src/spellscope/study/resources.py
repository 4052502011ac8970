"""What a job costs: a forecast of its time, and the cautious limits that it asks a cluster for."""

import math
from pathlib import Path
from typing import Any, Literal, NamedTuple

from spellscope.analysis.shape import Shape
from spellscope.models.engines import SLOWDOWN
from spellscope.steps import STEPS
from spellscope.store import read_json
from spellscope.study.job import Job
from spellscope.study.study import Run

Hardware = Literal["cpu", "gpu"]


class Speed(NamedTuple):
    model_flops: float
    probe_flops: float
    bytes_per_second: float
    start_seconds: float


# Limits allow for a fraction of an A40, or of a few cores, and a busy shared file system.
_SLOW = {"gpu": Speed(20e12, 2e12, 50e6, 600), "cpu": Speed(50e9, 25e9, 50e6, 600)}
# Forecasts are for one H100, or for 2 cores in float32.
_USUAL = {"gpu": Speed(300e12, 80e12, 1e9, 10), "cpu": Speed(180e9, 300e9, 1e9, 2)}
_BASE_MB, _TORCH_MB = 2000, 4000
_TYPICAL_EPOCHS = 50
_REFINEMENT_STEPS = 6  # averaged over the layers, if the first takes 100 more nodes
_SPLIT_PRODUCTS = 2.7  # their time on an H100, beside one bfloat16 product
_SECONDS_TO_DRAW_A_RUN = 8


class Size(NamedTuple):
    """A model and its dataset, as `check` finds them."""

    shape: Shape
    words: int
    tokens: float  # in a word's lines
    asked: float = 1  # of them, before its first query
    eligible_words: int = 0


class Work(NamedTuple):
    tokens: float = 0  # through the whole model
    held_bytes: float = 0
    written_bytes: float = 0
    fits: float = 0  # cross-validated probes


def check_file(run: Run) -> Path:
    return run.folder("check_task") / "check.json"


def trial_of(run: Run) -> dict[str, Any] | None:
    """What `try_model` found, once it has run."""
    file = run.study.root / run.folder("try_model") / "trial.json"
    return read_json(file) if file.exists() else None


def size_of(run: Run) -> Size:
    """With the engine that `try_model` chose, once it has."""
    check = read_json(run.study.root / check_file(run))
    shape = Shape.model_validate(check["shape"])
    if trial := trial_of(run):
        shape.engine = trial["decided"]["engine"]
    elif run.model.engine != "auto":
        shape.engine = run.model.engine
    return Size(shape, **check["size"])


def work(job: Job, size: Size, hardware: Hardware) -> Work:
    run, config, depth = job.run, job.run.config, job.run.facts.depth
    cells, positions = len(job.tile.cells), len(job.tile.positions)
    wide = run.model.dtype == "float32" or (run.model.dtype == "auto" and hardware == "cpu")

    def words(stage: str) -> int:
        return min(getattr(getattr(config, stage, None), "words", None) or size.words, size.words)

    shape = size.shape
    states = size.words * shape.state_width * (4 if wide else 2)
    active = shape.active_neurons / depth
    scores = words("neurons") * active * 4
    replayed = sum(depth + 5 - layer for layer in job.tile.layers) / depth  # the head is 4 blocks
    adaptive = config.neurons.tolerance and not shape.is_mixture
    steps: float = min(config.neurons.steps, 6) if adaptive else config.neurons.steps
    steps += _REFINEMENT_STEPS * bool(config.neurons.tolerance)
    if hardware == "gpu" and run.model.dtype == "auto":
        steps *= _SPLIT_PRODUCTS
    ablation = config.ablation
    in_curve = min(words("ablation"), ablation.curve_words or size.words)
    ablated = words("ablation") * (1 + positions * (1 + ablation.control_seeds))
    ablated += in_curve * positions * (2 + len(ablation.sizes))
    rows = size.words * (depth + 1) * len(config.positions)
    neurons = sum(layer.width for layer in shape.units) * len(config.positions)
    reached = max(job.tile.layers, default=depth) / depth
    known = {
        "try_model": Work(200),
        "spell_words": Work(2 * words("spelling") * size.tokens, 0, 100 * size.words),
        "extract_states": Work(
            size.words
            * min(size.tokens, size.asked + max(job.tile.positions, default=0))
            * reached,
            (cells + 2) * states,
            cells * states,
        ),
        "train_probes": Work(0, (cells + 8) * states, 12 * cells * size.words, cells),
        "train_controls": Work(0, 14 * states, 20 * positions * size.words, 3 * positions),
        "probe_embeddings": Work(0, 40 * size.eligible_words * shape.hidden, fits=positions),
        "gather_probes": Work(0, 200 * rows, 3 * rows),
        "attribute_neurons": Work(
            2 * words("neurons") * positions * steps * replayed,
            2 * cells * config.jobs.words_per_chunk * active * 4,
            cells * scores,
        ),
        "rank_neurons": Work(
            0, 0.1 * depth * scores + 20 * neurons, 0.01 * positions * depth * scores
        ),
        "gather_neurons": Work(0, 200 * neurons, 12 * neurons),
        "ablate_neurons": Work(ablated * size.tokens, 3000 * ablated),
        "weigh_heads": Work(words("heads") * size.tokens * (config.heads.measured / 2 + 20)),
        "read_lens": Work(words("lens") * (size.tokens + positions * 4)),
        "intervene": Work(
            words("causal")
            * (size.tokens + sum(size.asked + n for n in job.tile.positions))
            * (1 + replayed)
        ),
        "summarize": Work(0, 200 * rows + 100 * neurons),
        "draw_report": Work(0, 200 * rows + 100 * neurons, 2e6 * len(run.study.runs)),
    }
    if STEPS[job.rule].runs_on != "model":
        return known.get(job.rule, Work())
    # A stage that is not listed is taken for one pass over its words.
    own = known.get(job.rule, Work(words(STEPS[job.rule].stage) * size.tokens))
    slowdown = SLOWDOWN[shape.engine]
    tokens = own.tokens * (
        slowdown.attribution if job.rule == "attribute_neurons" else slowdown.forward
    )
    held = own.held_bytes + 1.2 * shape.parameters * (4 if wide else 2)
    return own._replace(tokens=tokens, held_bytes=held)


def _seconds(job: Job, size: Size, hardware: Hardware, speed: Speed) -> float:
    todo, probes = work(job, size, hardware), job.run.study.config.probes
    word_count = size.eligible_words if job.rule == "probe_embeddings" else size.words
    hidden = probes.size(word_count).hidden
    epoch = 6 * word_count * (size.shape.state_width + hidden) * hidden
    seconds = (
        speed.start_seconds + 2 * size.shape.active_parameters * todo.tokens / speed.model_flops
    )
    seconds += todo.fits * probes.folds * _TYPICAL_EPOCHS * epoch / speed.probe_flops
    seconds += (todo.held_bytes + todo.written_bytes) / speed.bytes_per_second
    if job.rule == "draw_report":
        slowness = 10 if speed in _SLOW.values() else 1
        seconds += slowness * _SECONDS_TO_DRAW_A_RUN * len(job.run.study.runs)
    return seconds


def forecast_seconds(job: Job, size: Size, hardware: Hardware) -> float:
    return _seconds(job, size, hardware, _USUAL[hardware])


def cluster_hardware(job: Job) -> Hardware:
    return "cpu" if job.run.study.config.device == "cpu" else "gpu"


def memory_mb(job: Job, size: Size, hardware: Hardware) -> float:
    return _BASE_MB + _TORCH_MB * bool(job.gpus) + work(job, size, hardware).held_bytes / 1e6


def limits(job: Job, size: Size, attempt: int = 1) -> dict[str, int]:
    """Megabytes and minutes. A retry doubles them."""
    cluster, growth, hardware = (
        job.run.study.config.cluster,
        2 ** (attempt - 1),
        cluster_hardware(job),
    )
    minutes = _seconds(job, size, hardware, _SLOW[hardware]) / 60 * cluster.time_factor * growth
    return {
        "mem_mb": math.ceil(memory_mb(job, size, hardware) * cluster.memory_factor * growth),
        "runtime": min(math.ceil(minutes), cluster.max_minutes or math.ceil(minutes)),
    }


PLACEMENT = ["slurm_account", "slurm_partition", "qos", "constraint"]
PLACEMENT += ["nodes", "gpu", "gpu_model", "gres", "slurm_extra"]


def placement(job: Job) -> dict[str, int | str | None]:
    """Where it is to run, in the SLURM plugin's resources."""
    cluster, count = job.run.study.config.cluster, job.gpus
    asked: dict[str, int | str | None] = {
        "slurm_account": cluster.account,
        "slurm_partition": (count and cluster.gpu_partition) or cluster.partition,
        "qos": (count and cluster.gpu_qos) or cluster.qos,
        "constraint": (count and cluster.gpu_constraint) or cluster.constraint,
    }
    if not count:
        return asked
    # The plugin rejects a hyphen in `gpu_model` and in `gres`, although SLURM allows it.
    has_hyphen = "-" in (cluster.gpu_type or "")
    if cluster.gres:
        gres = ":".join(filter(None, [cluster.gres, cluster.gpu_type, str(count)]))
        # It also rejects a literal `--gres=` in `slurm_extra`. The shell removes these quotes.
        gpus = {"slurm_extra": f'"--gres"={gres}'} if has_hyphen else {"gres": gres}
        return asked | {"nodes": 1} | gpus
    if has_hyphen:
        return asked | {"nodes": 1, "slurm_extra": f"--gpus-per-node={cluster.gpu_type}:{count}"}
    return asked | {"nodes": 1, "gpu": count, "gpu_model": cluster.gpu_type}

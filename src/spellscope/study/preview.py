"""What `check` and `plan` print."""

from collections.abc import Iterator

import pandas as pd

from spellscope.errors import SpellscopeError
from spellscope.steps import STEPS
from spellscope.store import read_json, read_table
from spellscope.study import requirements, resources
from spellscope.study.job import Job
from spellscope.study.study import Run, Study
from spellscope.study.terminal import duration
from spellscope.study.tiles import tiles


def _refusals(run: Run, no_neurons: str | None) -> Iterator[str]:
    config = run.config
    dataset = read_table(run.study.root / run.folder("build_dataset") / "dataset.parquet")
    try:
        if "probes" in run.stages:
            requirements.probe_folds(dataset, config, config.positions)
    except SpellscopeError as error:
        yield f"for probes: {error}"
    try:
        if "attribute_neurons" in run.rules:
            requirements.attribution_words(dataset, config, config.positions, no_neurons)
    except SpellscopeError as error:
        yield f"for neurons and ablation: {error}"


def _marked(tokens: list[str], word: list[int], queries: list[int]) -> Iterator[str]:
    shown = [repr(text) + "?" * (index in queries) for index, text in enumerate(tokens)]
    shown[word[0]] = "[" + shown[word[0]]
    shown[word[-1]] += "]"
    yield "  prompt: " + " ".join(shown[: queries[0] + 1])
    yield "  answer: " + " ".join(shown[queries[0] + 1 :])


def describe_check(study: Study) -> Iterator[str]:
    yield "\nIn a prompt, [ ] holds the word's tokens, and ? follows each token that is a query."
    refusals = []
    for run in study.runs.values():
        check = read_json(study.root / resources.check_file(run))
        shape = resources.size_of(run).shape
        yield f"\n{run.model.name}, task {run.task.name}"
        yield f"  {shape.architecture}, {run.facts.depth} layers, {shape.parameters:,} weights"
        yield f"  engine: {shape.engine}. BOS: {check['bos']}"
        yield "  " + ". ".join(f"{name}: {own}" for name, own in check["checkpoint"].items() if own)
        yield f"  {check['words']}"
        yield from _marked(**check["example"])
        for refusal in _refusals(run, shape.no_neurons):
            yield f"  REFUSED {refusal}"
            refusals.append(f"{run.model.name}, task {run.task.name}, is refused {refusal}")
    if refusals:
        raise SpellscopeError("\n  ".join(refusals))


def _plan_row(job: Job, size: resources.Size) -> dict[str, object]:
    written = resources.work(job, size, resources.cluster_hardware(job)).written_bytes
    return {
        "job": job.rule,
        "gpus": job.gpus,
        "gb": written / 1e9,
        **resources.limits(job, size),
        **{where: resources.forecast_seconds(job, size, where) for where in ("gpu", "cpu")},
    }


def describe_plan(study: Study) -> Iterator[str]:
    sizes = {run: resources.size_of(run) for run in study.runs.values()}
    table = pd.DataFrame(
        _plan_row(Job(run, rule, tile), size)
        for run, size in sizes.items()
        for rule in run.rules
        if STEPS[rule].runs_on != "login" and rule != "chunks"
        if rule != "draw_report" or run is study.first
        for tile in tiles(run, rule)
    )
    overview = table.groupby("job", sort=False).agg(
        jobs=("gpus", "size"),
        gpus_each=("gpus", "max"),
        memory_limit_mb=("mem_mb", "max"),
        time_limit_min=("runtime", "max"),
        forecast_h100=("gpu", lambda seconds: duration(seconds.sum())),
        forecast_2_cores=("cpu", lambda seconds: duration(seconds.sum())),
        disk_gb=("gb", "sum"),
    )
    weights = sum({run.model.name: size.shape.parameters for run, size in sizes.items()}.values())
    yield "\nThe whole study, finished jobs included. Limits are the largest that a job asks for."
    yield "Forecasts are rough, from counts of operations, and add up all the jobs of a row.\n"
    yield overview.to_string(float_format="%.1f")
    yield (
        f"\n{len(table)} jobs, {(table.gpus > 0).sum()} with GPUs. One after another, the forecast "
        f"is {duration(table.gpu.sum())} on an H100 and {duration(table.cpu.sum())} on 2 cores."
        f"\nThe limits allow {(table.gpus * table.runtime).sum() / 60:.1f} GPU hours on first "
        f"attempts.\nDisk: a peak of at most {table.gb.sum():.1f} GB, if all states exist at once, "
        f"and {table.gb[table.job != 'extract_states'].sum():.1f} GB at the end. The Hugging Face "
        f"cache takes {2 * weights / 1e9:.1f} GB of 16-bit weights."
    )

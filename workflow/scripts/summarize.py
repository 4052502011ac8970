from spellscope.study.script import running

from spellscope import __version__
from spellscope.analysis.headlines import headline_numbers
from spellscope.analysis.results import Results
from spellscope.analysis.summary import Summary
from spellscope.steps import STEPS
from spellscope.store import FORMAT_VERSION

with running(snakemake) as job:
    run, facts, check = job.run, job.run.facts, job.read("check")
    summary = Summary(
        format_version=FORMAT_VERSION,
        stages=run.stages,
        layers=facts.depth,
        series=run.series,
        repeat=run.repeat,
        repeat_of=run.repeat_of,
        model_commit=facts.places["weights"].revision or f"local:{facts.weights}",
        tokenizer_commit=facts.places["tokenizer"].revision or f"local:{facts.text}",
        demonstrations=run.form.demonstrations(),
        settings=run.record,
        example=check["example"],
        versions={"spellscope": __version__, "jobs": {r: STEPS[r].version for r in run.rules}},
        keys={name: run.key(rule) for name, rule in run.tables().items()},
    )
    summary |= {name: check[name] for name in ("shape", "checkpoint", "bos")}
    if adapter := facts.places.get("adapter"):
        summary["adapter_commit"] = adapter.revision or f"local:{facts.weights}"
    if run.stages:
        trial = job.read("trial")
        summary |= {"engine": trial["decided"]["engine"], "weights_digest": trial["weights_digest"]}
    results = Results(run.results, summary, job.input.tables)
    notes = {stage: results.table(stage, columns=[]).attrs for stage in run.stages}
    summary["stage_notes"] = notes
    summary["device"] = sorted({at["device"] for note in notes.values() for at in note["runs"]})
    job.save(summary=headline_numbers(results) | summary)

from spellscope.study.script import running

from spellscope.models.devices import choose_dtype, describe
from spellscope.models.digest import weights_digest
from spellscope.study.loaded import check, load_as

with running(snakemake) as job:
    model, prompt = load_as(job, "forward", "auto", job.run.model.engine)
    check(job, model, prompt)
    for engine, fault in model.faults.items():
        job.note(f"{job.run.model.name} cannot use the {engine} engine: {fault}.")
    found = model.provenance()
    decided = {
        "dtype": found["dtype"],
        "probe_dtype": describe(model.device, choose_dtype("auto", model.device))["dtype"],
        "engine": found["engine"],
    }
    digest = weights_digest(model.network)
    job.save(trial={"decided": decided, "checked_on": found, "weights_digest": digest})

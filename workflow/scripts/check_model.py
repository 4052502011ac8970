from spellscope.study.script import running

from spellscope.analysis.shape import Shape
from spellscope.models.checkpoint import check_checkpoint
from spellscope.models.loading import load_anatomy
from spellscope.study.loaded import folder

with running(snakemake) as job:
    anatomy = load_anatomy(folder(job, "weights"), job.run.model)
    places = job.run.facts.places
    if adapter := places.get("adapter"):
        folder(job, "adapter")  # its config may have been purged
    inspection = check_checkpoint(places["weights"], job.run.model, adapter)
    no_neurons = anatomy.no_neurons
    shape = Shape(
        architecture=anatomy.kind,
        parameters=anatomy.network.num_parameters(),
        context=getattr(anatomy.config, "max_position_embeddings", None),
        units=[] if no_neurons else anatomy.units,
        no_neurons=no_neurons,
        **{
            n: getattr(anatomy, n)
            for n in ("hidden", "state_width", "engine", "heads", "attention_only")
        },
    )
    job.save(anatomy={"shape": shape.model_dump(), "checkpoint": inspection._asdict()})

from spellscope.study.script import running

from spellscope.models import hub
from spellscope.study.repair import downloads

with running(snakemake) as job:
    for place in job.run.facts.places.values():
        hub.pin(place, job.run.model.trust_remote_code)  # these too may have been purged
    hub.fetch_weights(job.run.facts.places["weights"])
    if adapter := job.run.facts.places.get("adapter"):
        hub.fetch_adapter(adapter)
    job.save(listing=downloads(job.run))

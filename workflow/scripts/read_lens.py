from spellscope.study.script import running

from spellscope.measure.lens import logit_lens
from spellscope.study.loaded import load

with running(snakemake) as job:
    words, layers = job.words(job.config.lens.words), range(1, job.run.facts.depth + 1)
    job.save(tile=logit_lens(*load(job), words, layers, job.positions))

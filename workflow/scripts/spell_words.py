from spellscope.study.script import running

from spellscope.measure.spelling import spell
from spellscope.study.loaded import load

with running(snakemake) as job:
    job.save(spelling=spell(*load(job), job.words(job.config.spelling.words)))

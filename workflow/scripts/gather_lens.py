from spellscope.study.script import running

from spellscope.analysis.gathering import read_tiles
from spellscope.analysis.intervals import accuracy

with running(snakemake) as job:
    words, job.notes = read_tiles(job.input.tiles, ["layer", "position"], job.config.positions)
    job.save(lens=accuracy(words, ["layer", "position"]))

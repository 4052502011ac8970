from spellscope.study.script import running

from spellscope.analysis.gathering import read_tiles
from spellscope.analysis.intervals import accuracy

with running(snakemake) as job:
    words, job.notes = read_tiles(job.input.tiles, ["control", "position"], job.config.positions)
    folds = accuracy(words, ["control", "position", "fold"])
    job.save(probe_controls=folds, probe_control_words=words)

from spellscope.study.script import running

from spellscope.analysis.gathering import read_tiles
from spellscope.analysis.intervals import accuracy

with running(snakemake) as job:
    words, job.notes = read_tiles(job.input.tiles, ["layer", "position"], job.config.positions)
    probe = ["layer", "position", "fold"]
    folds = accuracy(words, probe).join(words.groupby(probe).epochs.first(), on=probe)
    job.save(probes=folds, probe_words=words.drop(columns="epochs"))

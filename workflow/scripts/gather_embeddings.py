from spellscope.study.script import running

from spellscope.analysis.gathering import read_tiles
from spellscope.analysis.intervals import accuracy

with running(snakemake) as job:
    words, job.notes = read_tiles(job.input.tiles, ["position"], job.config.positions)
    majority = words.groupby("position").majority_correct.mean().rename("majority")
    table = accuracy(words, ["position"]).join(majority, on="position")
    job.save(embedding_probes=table, embedding_probe_words=words)

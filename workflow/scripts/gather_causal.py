from spellscope.study.script import running

from spellscope.analysis.gathering import read_tiles
from spellscope.analysis.intervals import accuracy
from spellscope.analysis.tables import WHOLE_WORD, causal_outcomes

with running(snakemake) as job:
    positions = [WHOLE_WORD, *job.config.positions]
    words, job.notes = read_tiles(job.input.tiles, ["layer", "position"], positions)
    outcomes = accuracy(causal_outcomes(words), ["outcome", "layer", "position"])
    job.save(causal=outcomes, causal_words=words)

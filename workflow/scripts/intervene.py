from spellscope.study.script import running

from spellscope.analysis.tables import WHOLE_WORD
from spellscope.measure.causal import intervene
from spellscope.study.loaded import load
from spellscope.text.dataset import words_in

with running(snakemake) as job:
    # The last block's tile also holds the untouched model, as layer L + 1.
    depth = job.run.facts.depth
    layers = [*job.layers, *([depth + 1] if depth in job.layers else [])]
    words, donors = (
        job.words(job.config.causal.words),
        words_in(job.dataset[~job.dataset.word.isin(job.run.form.shown)]),
    )
    table = intervene(*load(job), words, layers, job.positions, donors)
    job.save(tile=table[table.position.isin([WHOLE_WORD, *job.positions])])

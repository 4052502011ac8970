from spellscope.study.script import running

from spellscope.analysis.readers import knockout_curve
from spellscope.measure.reading import find_readers
from spellscope.study.loaded import load
from spellscope.text.dataset import held_out

with running(snakemake) as job:
    settings, seed = job.config.heads, job.config.seed
    words, unseen = job.words(settings.words), held_out(job.dataset, settings.words, settings.words)
    # Effects are small differences, so they take attribution's precision.
    tables = find_readers(*load(job, "attribution"), words, unseen or words, settings, seed)
    job.notes |= {"words": len(words), "held_out": bool(unseen)}
    job.save(**tables._asdict(), head_knockouts=knockout_curve(tables.head_knockout_words, seed))

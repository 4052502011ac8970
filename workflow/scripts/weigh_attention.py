from spellscope.study.script import running

from spellscope.measure.attention import attention_to_word
from spellscope.study.loaded import load

with running(snakemake) as job:
    words = attention_to_word(*load(job), job.words(job.config.attention.words))
    layers = words.groupby("layer", as_index=False)[["weight", "raw_weight"]].mean()
    job.save(attention=layers, attention_words=words)

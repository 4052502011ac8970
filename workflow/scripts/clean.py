from functools import partial

from spellscope.study.script import show

from spellscope.study.cleaning import clean

show(partial(clean, for_real=snakemake.params.delete), snakemake.log[0])

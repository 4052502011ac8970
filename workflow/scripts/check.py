from spellscope.study.script import show

from spellscope.study.preview import describe_check

show(describe_check, snakemake.log[0])

from spellscope.study.script import show

from spellscope.study.preview import describe_plan

show(describe_plan, snakemake.log[0])

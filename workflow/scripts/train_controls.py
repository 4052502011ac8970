from spellscope.study.script import running

import pandas as pd

from spellscope.measure.probes import input_controls, shuffled_control
from spellscope.study.probing import prepare
from spellscope.study.tiles import cell_name

with running(snakemake) as job:
    (prober, targets, states), last, tables = prepare(job), job.run.facts.depth, []
    for n, own in targets.items():
        if 0 in job.layers:
            word, query = states[cell_name(0, n)], states[f"query_N{n}"]
            tables.append(input_controls(prober, own, word, query).assign(position=n))
        if last in job.layers:
            top = states[cell_name(last, n)]
            tables.append(shuffled_control(prober, own, top).assign(position=n))
    job.save(tile=pd.concat(tables))

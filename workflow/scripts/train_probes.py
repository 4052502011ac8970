from spellscope.study.script import running

import pandas as pd

from spellscope.study.probing import prepare
from spellscope.study.tiles import cell_name

with running(snakemake) as job:
    prober, targets, states = prepare(job)
    cells = [(layer, n) for n in job.positions for layer in job.layers]
    problems = {(layer, n): targets[n].problem(states[cell_name(layer, n)]) for layer, n in cells}
    tables = [
        targets[n].table(own.labels).assign(layer=layer, position=n, epochs=own.epochs)
        for (layer, n), own in prober.cross_validate(problems).items()
    ]
    job.save(tile=pd.concat(tables))

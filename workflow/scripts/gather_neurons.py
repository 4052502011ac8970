from pathlib import Path

from spellscope.study.script import running

import pandas as pd

from spellscope.analysis.gathering import Ranked, joint_notes, neuron_tables
from spellscope.store import read_array, read_notes
from spellscope.study.tiles import Tile

with running(snakemake) as job:
    config, settings = job.config, job.config.neurons
    tiles = {n: path for path in map(Path, job.input.tiles) for n in Tile.of(path).positions}
    notes = {n: read_notes(tiles[n]) for n in config.positions}
    ranked = {
        n: Ranked(
            own["words"][str(n)], *(read_array(tiles[n], f"{x}_{n}") for x in Ranked._fields[1:])
        )
        for n, own in notes.items()
    }
    cells = pd.DataFrame(row for n, own in notes.items() for row in own["figures"][str(n)])
    job.notes = joint_notes(list(notes.values())) | {
        "words": len(ranked[config.positions[0]].words),
        "steps": settings.steps,
        "tolerance": settings.tolerance,
        "steps_evaluated": float(cells.steps.mean()),
    }
    del job.notes["figures"]
    job.save(completeness=cells)
    job.save(
        **neuron_tables(ranked, job.run.form, settings, config.seed, job.shape.units)._asdict()
    )

from pathlib import Path

from spellscope.study.script import running

from spellscope.analysis.gathering import joint_notes
from spellscope.store import write_arrays
from spellscope.study.chunks import Attributed

with running(snakemake) as job:
    store, fraction = job.study.root / job.run.folder("chunks"), job.config.neurons.top_fraction
    arrays, words, figures, notes = {}, {}, {}, []
    for n in job.positions:
        own = Attributed.at(n, job.input.tiles)
        ranked = own.rank(store, job.shape.units, fraction)._asdict()
        words[n], figures[n] = ranked.pop("words"), own.figures()
        arrays |= {f"{name}_{n}": array for name, array in ranked.items()}
        notes += [{name: note[name] for name in ("runs", "trial")} for note in own.notes.values()]
    write_arrays(Path(job.output.tile), arrays, words=words, figures=figures, **joint_notes(notes))

from pathlib import Path

from spellscope.study.script import running

from spellscope.measure.attribution import attribute
from spellscope.study.chunks import Chunks, write_tile
from spellscope.study.loaded import load
from spellscope.study.requirements import attribution_words
from spellscope.study.tiles import cell_name

with running(snakemake) as job:
    config, units = job.config, job.shape.units
    words = attribution_words(job.dataset, config, job.positions, job.shape.no_neurons)
    store = job.study.root / job.run.folder("chunks")
    cells = {cell: Chunks(store / cell_name(*cell)) for cell in sorted(job.job.tile.cells)}
    lacking = {
        cell: {word for word in words if len(word) >= cell[1] and word not in chunks.index}
        for cell, chunks in cells.items()
    }
    missing = [word for word in words if any(word in own for own in lacking.values())]
    print(f"{len(missing)} of {len(words)} words to attribute")

    if missing:
        model, prompt = load(job, "attribution")
    size, method = config.jobs.words_per_chunk, (config.neurons.steps, config.neurons.tolerance)
    for start in range(0, len(missing), size):
        chunk = {word: words[word] for word in missing[start : start + size]}
        wanted = [cell for cell in cells if not lacking[cell].isdisjoint(chunk)]
        layers, positions = (sorted(set(numbers)) for numbers in zip(*wanted, strict=True))
        found = attribute(model, prompt, chunk, layers, positions, *method)
        job.require_same_files()
        for layer, n in wanted:
            new = {
                w: i
                for i, (w, at) in enumerate(found.queries)
                if at == n and w in lacking[layer, n]
            }
            at, own = (list(new.values()), layers.index(layer)), units[layer - 1]
            scores, experts = found.scores[at][:, : own.active], found.experts[at][:, : own.routed]
            notes = {
                "run": model.provenance(),
                "steps": found.steps[at].tolist(),
                "change": found.changes[at].tolist(),
                "attributed": scores.nansum(1).tolist(),
                "converged": found.converged[at].tolist(),
                "scored": scores[:, 0].isfinite().tolist(),
            }
            # A score of 0 enters no top set.
            cells[layer, n].add(list(new), scores.nan_to_num().numpy(), experts.numpy(), **notes)
        print(f"{start + len(chunk)} attributed")
    write_tile(Path(job.output.tile), cells, list(words), units, trial=job.read("trial")["decided"])

import json
from pathlib import Path

from spellscope.study.script import running

from safetensors.torch import save_file

from spellscope.measure.states import embeddings, hidden_states
from spellscope.store import atomic
from spellscope.study.loaded import load
from spellscope.study.tiles import cell_name

with running(snakemake) as job:
    (model, prompt), words = load(job), job.words()
    cells = hidden_states(model, prompt, words, job.layers, job.positions)
    states = {cell_name(*cell): values for cell, values in cells.items()}
    if 0 in job.layers:
        lines = prompt.lines(words, job.positions)
        for n in job.positions:
            queries = [line.tokens[line.slots[n].query] for line in lines if n in line.slots]
            states[f"query_N{n}"] = embeddings(model, queries)
    job.require_same_files()
    with atomic(Path(job.output.states)) as partial:
        save_file(states, partial, metadata={"notes": json.dumps(job.notes)})

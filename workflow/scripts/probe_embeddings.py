from pathlib import Path

from spellscope.study.script import running

import pandas as pd

from spellscope.measure.probes import Targets, probe_embeddings
from spellscope.measure.states import embeddings
from spellscope.study.loaded import load
from spellscope.study.probing import create_prober
from spellscope.text.dataset import select_eligible_words
from spellscope.text.folds import assign_folds
from spellscope.text.items import as_tokens

with running(snakemake) as job:
    dropped = pd.read_csv(Path(*job.input.dropped), dtype=str, keep_default_na=False)
    words = select_eligible_words(job.dataset, dropped)
    vectors = embeddings(load(job)[0], [as_tokens(tokens)[-1] for tokens in words.values()])
    folds = assign_folds(list(words), job.config.probes, job.config.seed)
    form = job.run.form
    tables = []
    for position in job.positions:
        targets = Targets.at(position, form, list(words), folds)
        features = vectors[[form.has(word, position) for word in words]]
        prober = create_prober(job, len(targets.letters))
        tables.append(probe_embeddings(prober, targets, features).assign(position=position))
    job.save(tile=pd.concat(tables))

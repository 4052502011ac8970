from spellscope.study.script import running

from spellscope.measure.specificity import ablation_trials
from spellscope.study.chunks import Attributed
from spellscope.study.loaded import load
from spellscope.text.dataset import held_out

ENOUGH_FOR_MEANS = 200

with running(snakemake) as job:
    config, settings = job.config, job.config.ablation
    means = {n: Attributed.at(n, job.input.attributions).mean() for n in job.positions}
    attributed = job.words(min(config.neurons.words or ENOUGH_FOR_MEANS, ENOUGH_FOR_MEANS))
    unseen = held_out(job.dataset, config.neurons.words, settings.words)
    words = unseen or job.words(settings.words)
    table = ablation_trials(*load(job), means, attributed, words, settings, config.seed)
    job.notes["held_out"] = bool(unseen)
    job.save(tile=table)

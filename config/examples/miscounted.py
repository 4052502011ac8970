"""Where a model spells a word and miscounts its letters, can a probe read the count?

python config/examples/miscounted.py results/smollm2-1.7b-instruct/count
"""

import sys

import pandas as pd

from spellscope import Scope
from spellscope.analysis.intervals import curve_intervals, resampled_means
from spellscope.analysis.results import Results

run = Results(sys.argv[1])
miscounted = run.table("spelling").query("not correct").word
model = run.settings["model"]
spelled = Scope.load(model["source"], revision=run.summary["model_commit"]).spell(miscounted)
part = run.restricted(spelled[spelled.correct][["word"]])
print(
    f"{len(miscounted)} words are miscounted, and {spelled.correct.sum()} of them spelled rightly"
)

probes = resampled_means(part.table("probe_words"), ["layer"], "correct", run.seed)
controls = resampled_means(part.table("probe_control_words"), ["control"], "correct", run.seed)
lead = probes.sub(controls["prefix"], axis=0)  # over what the question alone predicts
print(curve_intervals(controls, "accuracy").round(3))
print(
    pd.merge(curve_intervals(probes, "accuracy"), curve_intervals(lead, "lead"), on="layer").round(
        3
    )
)
# The best layer is picked out, so its interval has to hold for all layers at once.
reach = (lead[1:] - lead.iloc[0]).abs().max(axis=1).quantile(0.95)
print(f"best: layer {lead.iloc[0].idxmax()}, with a lead of {lead.iloc[0].max():.3f} ± {reach:.3f}")

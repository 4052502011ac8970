"""The estimated effect of every head, against knocking each out for real.

python -m benchmarks.heads HuggingFaceTB/SmolLM2-135M --words 16
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.timing import timed
from benchmarks.words import fresh_words
from spellscope import Scope
from spellscope.config import HeadSettings
from spellscope.measure.heads import all_heads, estimate_effects, knock_out


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--words", type=int, default=16)
    args = parser.parse_args()
    scope = Scope.load(args.model, dtype="float32")
    arguments, every = (
        (scope.model, scope.prompt, fresh_words(scope, args.words)),
        all_heads(scope.model),
    )
    sets = [np.arange(every.size).reshape(every.shape) == n for n in np.flatnonzero(every)]
    real = timed(partial(knock_out, *arguments, sets), scope.model.device)
    estimated = timed(partial(estimate_effects, *arguments), scope.model.device)
    table = pd.DataFrame({"real": real.result.mean(0), "estimate": estimated.result.mean(0)[every]})
    table.index = [f"L{layer + 1}H{head}" for layer, head in np.argwhere(every)]
    print(table.nsmallest(8, "real").round(3))
    pearson, spearman = (table.corr(method).iloc[0, 1] for method in ("pearson", "spearman"))
    print(f"{len(table)} heads: Pearson {pearson:.3f}, Spearman {spearman:.3f}")
    measured = set(table.nsmallest(HeadSettings().measured, "estimate").index)
    for size in (4, 8, 16):
        found = len(measured & set(table.nsmallest(size, "real").index))
        print(f"{found} of the real top {size} are among the {len(measured)} that get a knockout")
    ratio = real.seconds / estimated.seconds
    print(f"{real.seconds:.1f} s against {estimated.seconds:.2f} s: {ratio:.0f}×")


if __name__ == "__main__":
    main()

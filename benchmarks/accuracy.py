"""How far the default settings move attributions from every step in float32.

python -m benchmarks.accuracy HuggingFaceTB/SmolLM2-135M --words 10
python -m benchmarks.accuracy HuggingFaceTB/SmolLM2-135M --words 10 --also split bfloat16
"""

import argparse

import numpy as np
import pandas as pd

from benchmarks.words import fresh_words
from spellscope import Scope
from spellscope.analysis.consensus import top_sets, top_share
from spellscope.config import NeuronSettings
from spellscope.measure.attribution import attribute

POSITIONS = [1, 2, 3, 4, 5]
DEFAULT = NeuronSettings()
EVERY_STEP = 1e-30  # a tolerance that no estimate meets, and that still refines the sum


def load(source, setting):
    scope = Scope.load(source, dtype=setting if setting in ("float32", "bfloat16") else "auto")
    if setting == "split":  # what a GPU does by default; a CPU emulates it
        scope.model.products = "split bfloat16"
    return scope


def measure(scope, count, tolerance):
    """Top sets [words, positions, k], knowledge neurons [positions, neurons], and how they ran."""
    layers = range(1, scope.model.depth + 1)
    words = fresh_words(scope, count)
    result = attribute(scope.model, scope.prompt, words, layers, POSITIONS, 20, tolerance)
    scores = result.scores.flatten(1).numpy()
    top = top_sets(scores, DEFAULT.top_fraction).reshape(len(words), len(POSITIONS), -1)
    shares = np.stack([top_share(own, scores.shape[1]) for own in top.swapaxes(0, 1)])
    ran = {"products": scope.model.products, "steps": float(result.steps.float().mean())}
    return top, shares >= DEFAULT.consensus, ran


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--words", type=int, default=16)
    parser.add_argument("--also", nargs="*", choices=["split", "bfloat16"], default=[])
    args = parser.parse_args()
    exact, exact_known, _ = measure(load(args.model, "float32"), args.words, EVERY_STEP)
    rows = []
    for setting in ("default", *args.also):
        top, known, ran = measure(load(args.model, setting), args.words, DEFAULT.tolerance)
        pairs = zip(top.reshape(-1, top.shape[2]), exact.reshape(-1, top.shape[2]), strict=True)
        agreement = np.array([np.isin(ours, theirs).mean() for ours, theirs in pairs])
        rows.append(
            {
                "setting": setting,
                **ran,
                "top set, mean": agreement.mean(),
                "worst": agreement.min(),
                "knowledge neurons": known.sum(1).tolist(),
                "in both": (known & exact_known).sum(),
                "in either": (known | exact_known).sum(),
            }
        )
    print(f"{args.model}, {args.words} words; every step in float32: {exact_known.sum(1).tolist()}")
    print(pd.DataFrame(rows).to_string(index=False, float_format="%.4f"))
    if rows[0]["top set, mean"] < 0.995 or rows[0]["worst"] < 0.99:
        raise SystemExit("The default agrees less than 99.5% on average, or 99% at worst.")


if __name__ == "__main__":
    main()

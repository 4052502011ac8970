"""How far the probe that the data's size selects is from the usual one, beside another seed.

python -m benchmarks.probes HuggingFaceTB/SmolLM2-360M --words 1500
"""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks.words import fresh_words
from spellscope import Scope
from spellscope.config import ProbeSettings
from spellscope.config.sections import USUAL_PROBE
from spellscope.configfile import read_config
from spellscope.measure.probes import Prober, Targets
from spellscope.measure.states import hidden_states
from spellscope.text.folds import assign_folds

LAPTOP = ProbeSettings(**read_config(Path(__file__).parents[1] / "config/config.yaml")["probes"])


def probe_problems(scope, words, layers, positions, settings):
    folds = assign_folds(list(words), settings, 0)
    cells = hidden_states(scope.model, scope.prompt, words, layers, positions)
    targets = {n: Targets.at(n, scope.prompt.form, list(words), folds) for n in positions}
    return {(layer, n): targets[n].problem(states) for (layer, n), states in cells.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--words", type=int, default=1500)
    parser.add_argument("--layers", type=int, default=8, help="how many, evenly spaced")
    parser.add_argument("--positions", type=int, nargs="+", default=[1, 2, 4])
    args = parser.parse_args()
    scope = Scope.load(args.model)
    layers = [scope.model.depth * n // (args.layers - 1) for n in range(args.layers)]
    words = fresh_words(scope, args.words)
    problems = probe_problems(scope, words, layers, args.positions, LAPTOP)

    def points(settings, seed):
        found = Prober(settings, 26, seed).predict(problems)
        return pd.Series(
            {at: 100 * (found[at] == own.labels).mean() for at, own in problems.items()}
        )

    usual = LAPTOP.model_copy(update=USUAL_PROBE._asdict())
    reference = points(usual, 0)
    print(f"{args.model}, {len(words)} words, {len(problems)} cells: {reference.mean():.1f}% right")
    rows = {LAPTOP.size(len(words)): points(LAPTOP, 0), "another seed": points(usual, 1)}
    for name, own in rows.items():
        change = own - reference
        print(f"{name} | mean {change.mean():+.2f} | {change.min():+.1f} to {change.max():+.1f}")
    if abs((next(iter(rows.values())) - reference).mean()) > 1:
        raise SystemExit("The default is more than one point from the usual probe.")


if __name__ == "__main__":
    main()

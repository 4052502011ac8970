"""Each stage beside its peers: same model, dtype and threads, interleaved and repeated.

python -m benchmarks.stages HuggingFaceTB/SmolLM2-360M --words 32 512
python -m benchmarks.stages HuggingFaceTB/SmolLM2-135M --engine plain --words 32
"""

import argparse
import copy
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import peers
from benchmarks.probes import LAPTOP, probe_problems
from benchmarks.timing import timed
from benchmarks.words import fresh_words
from spellscope import Scope
from spellscope.config import HeadSettings, NeuronSettings
from spellscope.config.sections import USUAL_PROBE
from spellscope.measure.ablation import ablate, top_neurons
from spellscope.measure.attention import attention_to_word
from spellscope.measure.attribution import attribute
from spellscope.measure.probes import Prober
from spellscope.measure.reading import rank_heads
from spellscope.measure.spelling import spell
from spellscope.measure.states import hidden_states
from spellscope.models.engines import ENGINES
from spellscope.models.model import Model

POSITIONS = [1, 2, 3, 4, 5]
_LONG_SECONDS = 10  # after this much, a call is not repeated


class Race(NamedTuple):
    label: str
    ours: dict[str, Callable]
    theirs: dict[str, Callable]
    difference: Callable  # between one of our answers and one of theirs
    allowed: tuple[float, float]  # in float32 and in bfloat16
    items: dict[str, int] = {}  # where a contestant does more items, times are per item


def relative(ours, theirs):
    ours, theirs = torch.as_tensor(ours).float(), torch.as_tensor(theirs).float()
    return float((ours - theirs).norm() / theirs.norm())


def mismatches(ours, theirs):
    return np.mean([a != b for a, b in zip(ours, theirs, strict=True)])


def attribution(scope, counts):
    """Captum gets one attribution: its batch is already full, and one takes up to minutes."""
    layers, exact = range(1, scope.model.depth + 1), scope
    (line,) = scope.prompt.lines(fresh_words(scope, 1))
    if scope.model.dtype != torch.float32:
        exact = Scope(Model(copy.deepcopy(scope.model.network).float()), scope.prompt.tokenizer)

    def run(words, positions, tolerance):
        result = attribute(scope.model, scope.prompt, words, layers, positions, 20, tolerance)
        row = result.queries.index((line.word, 3))
        return result.scores[row], result.steps[row] <= 20

    def compare_unrefined(ours, theirs):
        """Captum's 20 steps are no reference for a layer in which they have not converged."""
        scores, is_unrefined = ours
        return relative(scores[is_unrefined], theirs[is_unrefined])

    one, many = fresh_words(scope, 1), fresh_words(scope, max(max(counts) // 128, 3))
    default, count = NeuronSettings().tolerance, len(many) * len(POSITIONS)
    ours = {
        "every step, 1": partial(run, one, [3], 0),
        "default, 1": partial(run, one, [3], default),
        f"default, {count} at once": partial(run, many, POSITIONS, default),
    }
    theirs = {"Captum": partial(peers.captum_attributions, exact, line, 3, 20)}
    items = {f"default, {count} at once": count}
    yield Race("one attribution", ours, theirs, compare_unrefined, (0.01, 0.01), items)


def states(scope, counts):
    layers = range(1, scope.model.depth + 1)

    def difference(ours, theirs):
        return max(relative(ours[layer, 3], theirs[:, layer - 1, 2]) for layer in layers[:-1])

    for words in (fresh_words(scope, count) for count in counts):
        lines = scope.prompt.lines(words)
        ours = partial(hidden_states, scope.model, scope.prompt, words, layers, POSITIONS)
        theirs = {"transformers": partial(peers.transformers_states, scope, lines)}
        if find_spec("nnsight"):
            theirs["nnsight"] = partial(peers.nnsight_states, scope, lines)
        yield Race(f"{len(words)} words", {"ours": ours}, theirs, difference, (1e-4, 0.15))


def spelling(scope, counts):
    """Our table also has teacher-forced accuracy, for which transformers needs one more pass."""

    def difference(ours, theirs):
        outputs, forced = theirs if isinstance(theirs, tuple) else (theirs, ours.forced)
        # Each side cuts off a runaway answer in its own way.
        cut = [2 * len(word) + 1 for word in ours.word]
        texts = ([a[:n] for a, n in zip(side, cut, strict=True)] for side in (ours.output, outputs))
        return max(mismatches(*texts), mismatches(ours.forced, forced))

    for words in (fresh_words(scope, count) for count in counts):
        ours, lines = partial(spell, scope.model, scope.prompt, words), scope.prompt.lines(words)
        theirs = {
            "generate": partial(peers.generate, scope, lines),
            "generate and force": partial(peers.generate_and_force, scope, lines),
        }
        yield Race(f"{len(words)} words", {"ours": ours}, theirs, difference, (0.01, 0.4))


def ablation(scope, counts):
    shape = (scope.model.depth, scope.model.anatomy.neurons)
    sets = [top_neurons(np.random.default_rng(n).random(shape), 100) for n in range(4)]

    def generate_all(lines):
        return [peers.generate_ablated(scope, lines, neurons) for neurons in sets]

    def difference(ours, theirs):
        free = [
            (right, output.split(" ")[n : n + 1] == [word[n]])
            for table, outputs in zip(ours, theirs, strict=True)
            for word, marks, output in zip(table.word, table.free, outputs, strict=True)
            for n, right in enumerate(marks)
        ]
        return mismatches(*zip(*free, strict=True))

    for words in (fresh_words(scope, count // len(sets)) for count in counts):
        ours = partial(ablate, scope.model, scope.prompt, words, sets)
        theirs = {"generate": partial(generate_all, scope.prompt.lines(words))}
        label = f"{len(words)} words × {len(sets)} sets"
        yield Race(label, {"ours": ours}, theirs, difference, (0.01, 0.15))


def attention(scope, counts):
    def difference(ours, theirs):
        return relative(ours.groupby("layer").weight.mean().to_numpy(copy=True), theirs)

    for words in (fresh_words(scope, count) for count in counts):
        ours = partial(attention_to_word, scope.model, scope.prompt, words)
        theirs = {"eager": partial(peers.eager_attention, scope, scope.prompt.lines(words))}
        yield Race(f"{len(words)} words", {"ours": ours}, theirs, difference, (1e-4, 0.05))


def heads(scope, counts):
    """The peer takes as long for any head, so it gets only those that we measure too."""
    words = fresh_words(scope, max(min(counts) // 4, 2))
    ours = partial(rank_heads, scope.model, scope.prompt, words, HeadSettings().measured)
    table = ours()
    pairs = table[table.measured][["layer", "head"]].to_numpy().tolist()
    theirs = {"knockout": partial(peers.knock_out_each, scope, scope.prompt.lines(words), pairs)}

    def difference(ours, theirs):
        return relative(ours[ours.measured].effect.to_numpy(copy=True), theirs)

    items = {"ours": len(table), "knockout": len(pairs)}
    label = f"one of {len(table)} heads, {len(words)} words"
    yield Race(label, {"ours": ours}, theirs, difference, (1e-3, 0.5), items)


def probes(scope, counts):
    depth = scope.model.depth
    for words in (fresh_words(scope, 500 + 5 * count) for count in counts):
        problems = probe_problems(scope, words, [depth // 6, depth // 2, depth], [1, 3], LAPTOP)
        yield probe_race([*problems.values()], LAPTOP, scope.model)


def probe_race(problems, settings, model):
    dtype = str(model.dtype).removeprefix("torch.")
    prober = Prober(settings.model_copy(update={"dtype": dtype}), 26, where=model.device.type)

    def run():
        predictions = prober.predict(dict(enumerate(problems))).values()
        return np.mean([a == b.labels for a, b in zip(predictions, problems, strict=True)])

    name, fit = "scikit-learn", peers.sklearn_probe
    if model.device.type != "cpu":
        name, fit = "PyTorch loop", partial(peers.torch_probe, model.device)
    sizes = {
        USUAL_PROBE: "of the usual size",
        settings.size(len(problems[0].labels)): "of our size",
    }
    theirs = {
        f"{name} {label}": partial(peers.cross_validate, partial(fit, settings, size), problems)
        for size, label in sizes.items()
    }
    label = f"{len(problems) * settings.folds} fits on {len(problems[0].labels)} words"
    # Only being less accurate counts against us.
    return Race(label, {"ours": run}, theirs, lambda ours, theirs: theirs - ours, (0.01, 0.01))


STAGES = {
    f.__name__: f for f in (attribution, states, spelling, ablation, attention, heads, probes)
}


def run_race(stage, race, model, repeats):
    """Print our ratio to each peer, from the best time of each. Returns whether answers agree."""
    runs = {name: [] for name in race.ours | race.theirs}
    for repeat in range(repeats):
        for name, work in (race.ours | race.theirs).items():
            if sum(run.seconds for run in runs[name]) < _LONG_SECONDS:
                runs[name].append(timed(work, model.device, fresh=repeat == 0))
    best = {
        name: min(r.seconds for r in own) / race.items.get(name, 1) for name, own in runs.items()
    }
    agreed = True
    for ours in race.ours:
        for peer in race.theirs:
            difference = race.difference(runs[ours][0].result, runs[peer][0].result)
            close = difference <= race.allowed[model.dtype != torch.float32]
            agreed &= bool(close)
            sides = [f"{n} {best[n]:.3f} s, {runs[n][0].peak_mb:.0f} MB" for n in (ours, peer)]
            ratio = f"{best[peer] / best[ours]:.1f}×"
            verdict = f"difference {difference:.2g}" + ("" if close else " DISAGREE")
            print(stage, race.label, *sides, ratio, verdict, sep=" | ", flush=True)
    return agreed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", choices=["float32", "auto"], default="float32")
    parser.add_argument("--words", type=int, nargs="+", default=[32, 512])
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--engine", choices=ENGINES, default="fast")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    scope = Scope.load(args.model, dtype=args.dtype)
    scope.model.use(args.engine)
    scope.tokens(list(fresh_words(scope, 1)), neurons=True)
    print(args.model, scope.model.provenance(), f"{torch.get_num_threads()} threads")
    agreed = [
        run_race(stage, race, scope.model, args.repeats)
        for stage in args.stages
        for race in STAGES[stage](scope, args.words)
    ]
    raise SystemExit(0 if all(agreed) else "Some answers disagree.")


if __name__ == "__main__":
    main()

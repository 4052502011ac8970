"""Runs every measurement against its literal version, on a tiny model of every decoder-only type.

python tests/every_type.py               # all of them
python tests/every_type.py mamba jamba
"""

import copy
import sys
import traceback
import warnings
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest import mock

import literal
import literal_any
import numpy as np
import pandas as pd
import tiny
import torch
import transformers
import zoo

from spellscope import Scope
from spellscope.config import AnatomyOverride
from spellscope.errors import Unsupported
from spellscope.measure import ablate, attribute, hidden_states, logit_lens
from spellscope.measure.attention import attention_to_word
from spellscope.measure.causal import block, swap
from spellscope.measure.spelling import Decoder
from spellscope.models import passes
from spellscope.models.anatomy import Anatomy
from spellscope.models.model import Model
from spellscope.models.precision import Stored
from spellscope.models.selfcheck import rounding_shift
from spellscope.text.sequences import count_common_prefix

TOLERANCE = 2e-3
GOAL = 0.9
STEPS = 3


class Wrong(AssertionError):
    pass


def require_close(what, ours, theirs, tolerance=TOLERANCE):
    ours, theirs = torch.as_tensor(ours).double().cpu(), torch.as_tensor(theirs).double().cpu()
    if ours.shape != theirs.shape or not theirs.any():
        raise Wrong(f"{what}: {tuple(ours.shape)} against {tuple(theirs.shape)}, or all zeros")
    if not (error := float((ours - theirs).norm() / theirs.norm())) < tolerance:
        raise Wrong(f"{what}: off by {error:.2g}")


@contextmanager
def logits_behind(module):
    """A random model gets no letter right, so its tables would agree whatever it computed."""
    seen, greedy = [], passes.greedy
    with mock.patch(f"spellscope.{module}.greedy", lambda x: seen.append(x) or greedy(x)):
        yield seen


class Comparison:
    """Each method raises `Wrong` unless a measurement equals its literal version."""

    def __init__(self, scope, words):
        self.scope, self.arguments = scope, (scope.model, scope.prompt, words)
        self.network, self.blocks = scope.model.network, scope.model.anatomy.blocks
        self.lines, self.prefix = scope.prompt.lines(words), scope.prompt.prefix
        self.layers, self.word = range(1, scope.model.depth + 1), len(self.prefix)

    def states_and_lens(self):
        states = hidden_states(*self.arguments, self.layers, [3])
        with logits_behind("measure.lens") as seen:
            logit_lens(*self.arguments, self.layers, [3])
        lens = torch.cat(seen).unflatten(0, (len(self.layers), -1))
        for row, line in enumerate(self.lines):
            ids, at = self.prefix + line.tokens, self.word + line.slots[3].query
            for layer, output in enumerate(literal_any.outputs(self.network, self.blocks, ids), 1):
                theirs = literal_any.at_token(output, len(ids), at).flatten()
                require_close("states", states[layer, 3][row], theirs)
                theirs = literal_any.lens(self.network, self.blocks, ids, output)[at]
                require_close("lens", lens[layer - 1, row], theirs)

    def attention(self):
        table, line = attention_to_word(*self.arguments), self.lines[0]
        ours = table[table.word == line.word][["weight", "raw_weight"]].to_numpy(copy=True)
        ids = self.prefix + line.tokens
        theirs = literal_any.attention(self.network, ids, self.word, line.readers)
        if len(ours) or len(theirs):
            require_close("attention", ours, theirs)

    def _require_greedy(self, what, attempt):
        logits = literal.forward(self.network, self.prefix + tuple(attempt.tokens[:-1])).logits
        start = attempt.line.start
        logits, written = logits[0, self.word + start :], attempt.tokens[start + 1 :]
        require_close(what, logits[range(len(written)), written], logits.amax(-1), 1e-5)

    def spelling(self):
        for attempt in Decoder(self.scope.model, self.scope.prompt).decode(self.lines, draft=True):
            self._require_greedy("spelling", attempt)

    def causal(self):
        layers, (model, prompt, words) = [1, 2, len(self.layers)], self.arguments
        line, donor = self.lines
        runs = [(self.network, self.blocks[n - 1 :]) for n in layers]
        ids, other = self.prefix + line.tokens, self.prefix + donor.tokens
        if model.anatomy.attention_only:
            with logits_behind("models.passes") as seen:
                block(model, prompt, {line.word: words[line.word]}, layers)
            theirs = [literal_any.word_hidden(*run, ids, self.word) for run in runs]
            require_close(
                "blocking",
                torch.cat(seen),
                torch.cat([t[self.word + line.start : -1] for t in theirs]),
            )
        n = 1 + count_common_prefix(line.word, donor.word)
        with logits_behind("models.passes") as seen:
            swap(model, prompt, words, [(line.word, donor.word, n)], layers)
        at = self.word + line.slots[n].query
        theirs = [
            literal_any.word_swapped(*run, ours, self.word, given[self.word])[at]
            for run in runs
            for ours, given in ((ids, other), (other, ids))
        ]
        require_close("swapping", torch.cat(seen), torch.stack(theirs))

    def attributions(self):
        result = attribute(*self.arguments, self.layers, [1, 4], STEPS, tolerance=0)
        table = result.table(3)  # the second word's fourth letter
        for layer in self.layers:
            theirs = literal_any.attribution(self.scope, self.lines[1], 4, layer, STEPS)
            ours = table[table.layer == layer].attribution.to_numpy(copy=True)
            require_close(f"attributions in layer {layer}", ours, theirs)

    def ablation(self):
        shape = len(self.layers), self.scope.model.anatomy.neurons
        sets = [np.random.default_rng(seed).random(shape) < 0.4 for seed in (0, 1)]
        attempts, decode = [], Decoder.decode

        def keep(*arguments, **options):
            attempts.extend(decode(*arguments, **options))
            return attempts

        with mock.patch.object(Decoder, "decode", keep):
            ablate(*self.arguments, sets)
        for neurons, attempt in zip(sets, attempts[:: len(self.lines) + 1], strict=True):
            with literal_any.ablated(self.blocks, neurons, self.word + 1):
                self._require_greedy("ablation", attempt)


def structure(anatomy):
    try:
        units = anatomy.units
    except Unsupported as cause:
        units = str(cause)
    return anatomy.engine, anatomy.heads, anatomy.attention_only, anatomy.state_width, units


def compare_bfloat16(scope, words):
    """Loaded in bfloat16 it runs, and attributes as it does when loaded in float32."""

    def load(folder, dtype, products):
        network = type(scope.model.network).from_pretrained(folder, dtype=dtype)
        model = Model(network, products=products, stored=Stored(torch.bfloat16))
        return model.use(scope.model.engine), scope.prompt, words

    with TemporaryDirectory() as folder:
        copy.deepcopy(scope.model.network).bfloat16().save_pretrained(folder)
        exact = attribute(*load(folder, torch.float32, "float32"), [1, 2], [2], STEPS, 0).scores
        for products in ("float32", "split bfloat16"):
            narrow = load(folder, torch.bfloat16, products)
            ours = attribute(*narrow, [1, 2], [2], STEPS, 0).scores
            require_close(f"attributions by {products} products", ours, exact)
        if rounding_shift(narrow[0], list(range(300, 340))) < 1:  # else `auto` takes float32
            logit_lens(*narrow, [1, 2], [2])


def examine(kind, engine="auto", **changes):
    """A row of the table. It raises if a measurement is wrong, or if `check` was."""
    with torch.device("meta"):
        hollow = transformers.AutoModelForCausalLM.from_config(zoo.config(kind, **changes))
    try:
        promised = structure(Anatomy(hollow, AnatomyOverride()))
    except Unsupported as cause:
        return {"result": "refused", "cause": str(cause)}
    scope = Scope(Model(zoo.network(kind, **changes)).use(engine), tiny.tokenizer())
    anatomy, neurons = scope.model.anatomy, not isinstance(promised[-1], str)
    if structure(anatomy) != promised:
        raise Wrong(f"without weights it is {promised}, and with them {structure(anatomy)}")
    words = scope.tokens(tiny.WORDS[:2], neurons)
    comparison = Comparison(scope, words)
    names = ["states_and_lens", "attention", "spelling", "causal"]
    for name in names + ["attributions", "ablation"] * neurons:
        getattr(comparison, name)()
    row = {"engine": scope.model.engine, "attention": f"{len(anatomy.attention_layers)} layers"}
    row["cause"] = "; ".join(f"on {engine}, {why}" for engine, why in scope.model.faults.items())
    if not neurons:
        return row | {"result": "no neurons", "cause": promised[-1]}
    compare_bfloat16(scope, words)
    kinds = {"experts" if units.experts else units.kind for units in anatomy.units}
    return row | {"result": "works", "neurons": ", ".join(sorted(kinds))}


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows, columns = [], {"type": 22, "result": 10, "engine": 14, "attention": 9, "neurons": 19}
    print(*(name.ljust(size) for name, size in columns.items()))
    for kind in sys.argv[1:] or zoo.types():
        try:
            row = examine(kind)
        except Wrong as error:
            row = {"result": "WRONG", "cause": str(error)}
        except Exception as error:
            file, line, *_ = traceback.extract_tb(error.__traceback__)[-1]
            row = {"result": "CRASHED", "cause": f"{error!r} at {file.split('/')[-1]}:{line}"}
        rows.append(row := row | {"type": kind})
        cells = (row.get(name, "").ljust(size) for name, size in columns.items())
        print(*cells, row.get("cause", ""), flush=True)
    counts = pd.DataFrame(rows).result.value_counts().to_dict()
    share = counts.get("works", 0) / len(rows)
    print(f"\ntransformers {transformers.__version__}: {counts}; {share:.1%} work with neurons")
    if {"WRONG", "CRASHED"} & counts.keys() or (share < GOAL and not sys.argv[1:]):
        raise SystemExit(1)


if __name__ == "__main__":
    main()

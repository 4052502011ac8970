"""What ten times the words cost.

python -m benchmarks.scaling workflow  # every rule, on a model so small that the rest shows
python -m benchmarks.scaling shapes    # two steps at real models' sizes; it writes 4.3 GB
"""

import argparse
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.shapes import random_scope, write_study
from benchmarks.timing import timed
from benchmarks.workflow import run_study
from spellscope.config import ProbeSettings
from spellscope.measure.probes import Prober, Problem
from spellscope.models.units import Units
from spellscope.study.chunks import Attributed, Chunks, write_tile
from spellscope.study.tiles import cell_name

HIDDEN, CHUNK = 3072, 50


def ranking(layers, units, count):
    words, random = [str(number) for number in range(count)], np.random.default_rng(0)
    store = Path(tempfile.mkdtemp(dir="."))
    cells = {(n, 1): Chunks(store / cell_name(n, 1)) for n in range(1, layers + 1)}
    for chunks in cells.values():
        for start in range(0, count, CHUNK):
            scores = random.random((CHUNK, units.active), np.float32)
            experts = random.random((CHUNK, units.experts)).argsort()[:, : units.routed]
            notes = dict.fromkeys(["steps", "change", "attributed"], [1] * CHUNK) | {"run": {}}
            chunks.add(words[start : start + CHUNK], scores, experts.astype(np.int32), **notes)
    write_tile(tile := store / f"L1-{layers}_N1-1.safetensors", cells, words, [units] * layers)
    return partial(Attributed.at(1, [tile]).rank, store, [units] * layers, 0.01)


def probing(count):
    features, rows = torch.randn(count, HIDDEN, dtype=torch.bfloat16), np.arange(count)
    prober = Prober(ProbeSettings(max_epochs=1), 26, where="cpu")
    return partial(prober.predict, {"cell": Problem(features, rows % 26, rows % 10)})


def every_rule():
    scope, seconds = random_scope("wordy", torch.device("cpu"), torch.float32), {}
    for count in (1000, 10_000):
        shares = {"spelling": 1, "attention": 1, "lens": 1, "ablation": 10}
        shares |= {"neurons": 10, "heads": 10, "causal": 10}
        settings = {stage: {"words": count // share} for stage, share in shares.items()}
        settings["dataset"] = {"max_words": count}
        settings["probes"] = {"hidden": 64, "max_epochs": 10, "patience": 10}
        with tempfile.TemporaryDirectory() as name:
            config = write_study(Path(name), scope, **settings)
            _, seconds[count] = run_study(name, "--configfile", config)
    table = pd.DataFrame(seconds)
    print(table.assign(ratio=table[10_000] / table[1000].clip(lower=0.1)).round(2).to_string())


def at_real_shapes():
    cases = {
        "ranking, Gemma-7B": (partial(ranking, 28, Units(24576)), (100, 1000)),
        "ranking, Qwen3-30B-A3B": (partial(ranking, 48, Units(0, 128, 8, 768)), (100, 1000)),
        "probing, Gemma-7B": (probing, (4783, 47833)),
    }
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, (prepare, counts) in cases.items():
            for count in counts:
                _, seconds, peak = timed(prepare(count), torch.device("cpu"), fresh=True)
                print(f"{name} | {count} words | {seconds:.2f} s | {peak:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["workflow", "shapes"])
    {"workflow": every_rule, "shapes": at_real_shapes}[parser.parse_args().part]()

"""Runs config/paper.yaml's study of one model through the workflow, then races the peers.

python -m benchmarks.gpu                  # random weights in LLaMA3-8B's shape
python -m benchmarks.gpu --shape small    # enough to try it on a CPU

It needs no network, and 55 GB of temporary disk. Random weights take other numbers of steps and
epochs than real ones would, so it prints both.
"""

import argparse
import copy
import gc
import json
import subprocess
import tempfile
import warnings
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks import stages
from benchmarks.probes import probe_problems
from benchmarks.shapes import SHAPES, random_scope, write_study
from benchmarks.words import fresh_words
from benchmarks.workflow import run_study
from spellscope import Scope
from spellscope.config import NeuronSettings, ProbeSettings
from spellscope.measure.attribution import attribute
from spellscope.models.devices import choose_device, choose_dtype
from spellscope.models.hooks import setting
from spellscope.models.model import Model
from spellscope.models.selfcheck import rounding_shift
from spellscope.steps import STAGES

POSITIONS = stages.POSITIONS
PAPER = Path(__file__).parents[1] / "config/paper.yaml"


def check_against_cpu(device):
    cpu = random_scope("small", torch.device("cpu"), torch.float32)
    other = Scope(Model(copy.deepcopy(cpu.model.network).to(device)), cpu.prompt.tokenizer)
    words = list(fresh_words(cpu, 16))
    measures = {
        "states": lambda scope: scope.states(words, 3, 2),
        "attention": lambda scope: scope.attention(words).weight.to_numpy(copy=True),
        "attributions": lambda s: s.attribute(words[0], 2, tolerance=0).attribution.to_numpy(
            copy=True
        ),
    }
    differences = {name: stages.relative(f(other), f(cpu)) for name, f in measures.items()}
    differences["spelling"] = stages.mismatches(other.spell(words).output, cpu.spell(words).output)
    print(f"{device} against the CPU:", {name: f"{d:.1e}" for name, d in differences.items()})
    if max(differences.values()) > 1e-3:
        raise SystemExit("The device disagrees with the CPU.")


def check_products(scope):
    """The default attributions against float32 products, at this shape."""
    model, words, tops = scope.model, fresh_words(scope, 2), []
    for products in (model.products, "float32"):
        with setting([model], "products", products):
            layers = range(1, model.depth + 1)
            scores = attribute(
                model, scope.prompt, words, layers, POSITIONS, tolerance=0
            ).scores.flatten(1)
        tops.append(scores.topk(-(-scores.shape[1] // 100)).indices.numpy())
    agreement = np.array([np.isin(ours, exact).mean() for ours, exact in zip(*tops, strict=True)])
    print(f"top 1% against float32: mean {agreement.mean():.2%}, worst {agreement.min():.2%}")


@contextmanager
def watching_gpu():
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop=1", "--id=0"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield
        finally:
            watcher.terminate()
        print(f"GPU in use | {np.mean([int(line) for line in watcher.stdout]):.0f}%")


def time_workflow(shape, device, dtype, keep):
    settings = {
        "tasks": [{"name": "space", "stages": [name for name in STAGES if name != "heads"]}],
        "neurons": {"tolerance": NeuronSettings().tolerance},
    }
    if keep:
        keep.mkdir(parents=True)
    with nullcontext(keep.absolute()) if keep else tempfile.TemporaryDirectory() as name:
        scope = random_scope(shape, device, dtype)
        shift = rounding_shift(scope.model, list(scope.prompt.prefix))
        print(f"{dtype} moves {shift:.1%} of the probability. Above 5%, the study runs in float32.")
        config = write_study(Path(name), scope, **settings)
        del scope
        gc.collect()
        torch.cuda.empty_cache()
        with watching_gpu() if device.type == "cuda" else nullcontext():
            run_study(name, "--configfile", PAPER, config)
        results = Path(name, "results/random/space")
        summary = json.loads((results / "summary.json").read_text())
        steps = summary["stage_notes"]["neurons"]["steps_evaluated"]
        epochs = pd.read_parquet(results / "probes.parquet").epochs.mean()
        print(f"{steps:.1f} steps, {epochs:.0f} epochs:", summary["stage_notes"]["neurons"]["runs"])


def race_peers(scope):
    """Random weights spell nothing, so only the stages whose answers can be compared race."""
    scope.tokens(list(fresh_words(scope, 1)), neurons=True)
    check_products(scope)
    settings = ProbeSettings(max_epochs=10, patience=10)
    problems = probe_problems(scope, fresh_words(scope, None), [1, 2], [2], settings)
    races = [("probes", stages.probe_race([*problems.values()], settings, scope.model))]
    names = ["states", "attention", *(["attribution"] if find_spec("captum") else [])]
    races += [(name, race) for name in names for race in stages.STAGES[name](scope, [2048])]
    for name, race in races:
        stages.run_race(name, race, scope.model, repeats=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--only", choices=["workflow", "peers"])
    parser.add_argument("--keep", type=Path, help="a new folder for the study and its logs")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    device = choose_device("auto")
    dtype = choose_dtype("auto", device)
    check_against_cpu(device)
    if args.only != "peers":
        time_workflow(args.shape, device, dtype, args.keep)
    if args.only != "workflow":
        race_peers(random_scope(args.shape, device, dtype))


if __name__ == "__main__":
    main()

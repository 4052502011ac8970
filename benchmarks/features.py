"""Every stage under each kind of task, engine and model, small and large.

python -m benchmarks.features library HuggingFaceTB/SmolLM2-135M-Instruct
python -m benchmarks.features workflow HuggingFaceTB/SmolLM2-135M-Instruct

The mixture is that of `benchmarks.mixture`, with this model's tokenizer.
"""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import yaml

from benchmarks.mixture import random_mixture
from benchmarks.timing import timed
from benchmarks.words import fresh_words
from benchmarks.workflow import run_study
from spellscope import Scope
from spellscope.config import Task

_COSTLY = ("neurons", "ablation", "heads", "causal")  # they get a sixteenth of the words


class Case(NamedTuple):
    model: dict
    task: dict
    words: list[str]


def cases(source, count, folder):
    scope, model = Scope.load(source), {"source": source, "dtype": "float32"}
    words = list(fresh_words(scope, count))
    longer = [word + other[:4] for word, other in zip(words, words[::-1], strict=True)]
    random_mixture(vocab_size=len(scope.prompt.tokenizer)).save_pretrained(folder)
    scope.prompt.tokenizer.save_pretrained(folder)
    return {
        "default": Case(model, {}, words),
        "several tokens": Case(model, {}, longer),
        "chat": Case(model, {"template": "Spell {word}.{answer}", "chat": True}, words),
        "questions": Case(model, {"kind": "count"}, words),
        "plain engine": Case(model | {"engine": "plain"}, {}, words),
        "experts": Case(model | {"source": folder}, {}, words),
    }


def library(case, counts):
    scope = Scope.load(task=Task(**case.task), **case.model)
    items = [(word, word[1]) for word in case.words] if "kind" in case.task else case.words
    scope.tokens(items[:1], neurons=True)
    for count in counts:
        some, few = items[:count], items[: count // 16]
        calls = {
            "spell": partial(scope.spell, some),
            "states": partial(scope.states, some, layer=scope.model.depth, position=1),
            "attention": partial(scope.attention, some),
            "lens": partial(scope.lens, few),
            "heads": partial(scope.heads, few),
            "attribute": partial(lambda own: [scope.attribute(one, 1) for one in own], few),
        }
        yield count, {name: timed(call, scope.model.device).seconds for name, call in calls.items()}


def workflow(case, counts):
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            words, file = Path(name, "words.txt"), Path(name, "study.yaml")
            words.write_text("\n".join(case.words[:count]))
            config = {
                "models": [{"name": "model", **case.model}],
                "tasks": [{"name": "task", **case.task}],
                "dataset": {"words_file": str(words), "tokens": "any"},
                "positions": [1, 2],
                **{stage: {"words": count} for stage in ("spelling", "attention", "lens")},
                **{stage: {"words": count // 16} for stage in _COSTLY},
            }
            file.write_text(yaml.safe_dump(config))
            with redirect_stdout(io.StringIO()):
                wall, seconds = run_study(name, "--configfile", file)
        yield count, {**seconds, "whole run": wall}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interface", choices=["library", "workflow"])
    parser.add_argument("model")
    parser.add_argument("--words", type=int, nargs="+", default=[32, 160], help="32 or more")
    parser.add_argument("--only", nargs="+", help="the names of some cases")
    args = parser.parse_args()
    measure, columns = {"library": library, "workflow": workflow}[args.interface], {}
    with tempfile.TemporaryDirectory() as folder:
        for name, case in cases(args.model, max(args.words), folder).items():
            if name in (args.only or [name]):
                columns |= {(name, count): own for count, own in measure(case, args.words)}
    table = pd.DataFrame(columns)
    print("Seconds", table[table.max(axis=1) >= 0.5].round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main()

"""The tokenizer and the model of a job."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from spellscope.study.script import Script

import torch

from spellscope.config import Dtype
from spellscope.models import hub, loading
from spellscope.models.devices import keep_to_budget
from spellscope.models.engines import Engine
from spellscope.models.precision import Purpose
from spellscope.steps import STEPS
from spellscope.study.study import Run
from spellscope.text.alignment import Prompt

if TYPE_CHECKING:
    from spellscope.models.model import Model

_PLATFORM = ("device", "torch", "transformers")


def folder(job: Script, part: str, run: Run | None = None) -> Path:
    """Of the `weights`, `tokenizer` or `adapter`. Only the submitting host uses the network."""
    run = run or job.run
    if STEPS[job.job.rule].runs_on == "login":
        hub.pin(run.facts.places[part], run.model.trust_remote_code)
    return hub.cached_folder(run.facts.places[part])


def load_prompt(job: Script, run: Run | None = None) -> Prompt:
    run = run or job.run
    text, weights = folder(job, "tokenizer", run), folder(job, "weights", run)
    return Prompt(loading.load_tokenizer(text, run.model, weights), run.form)


def load_as(
    job: Script, purpose: Purpose, dtype: Dtype, engine: Engine | Literal["auto"]
) -> tuple["Model", Prompt]:
    started, prompt, weights = time.monotonic(), load_prompt(job), folder(job, "weights")
    adapter = folder(job, "adapter") if "adapter" in job.run.facts.places else None
    print(f"torch threads: {torch.get_num_threads()}")
    model = loading.load_model(
        weights, job.run.model, prompt.tokenizer, job.device, purpose, dtype, adapter=adapter
    )
    keep_to_budget(model.device, job.gpu_budget)
    job.loading_seconds += time.monotonic() - started
    return model.use(engine), prompt


def check(job: Script, model: "Model", prompt: Prompt) -> None:
    """The self-check, on the longest word."""
    from spellscope.models.selfcheck import self_check

    # Whatever its stages are today, so that the engine will serve those that are added.
    self_check(
        model, prompt.prefix, prompt.longest_line(job.words()), neurons=not job.shape.no_neurons
    )


def load(job: Script, purpose: Purpose = "forward") -> tuple["Model", Prompt]:
    """The model as `try_model` decided, whatever hardware this job has."""
    trial = job.read("trial")
    model, prompt = load_as(job, purpose, trial["decided"]["dtype"], trial["decided"]["engine"])
    here = model.provenance()
    job.notes |= {"runs": [here], "trial": trial["decided"]}
    moved = any(here[name] != trial["checked_on"][name] for name in _PLATFORM)
    if moved or (purpose != "forward" and model.products == "split bfloat16"):
        check(job, model, prompt)
    return model, prompt

"""A study: the config, what was learnt from its files at the start, and the keys that follow."""

from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import spellscope
from spellscope.config import Config, ModelEntry, Task
from spellscope.models.hub import Location, hash_file
from spellscope.steps import GATES, STAGES, STEPS
from spellscope.store import fingerprint
from spellscope.text.prompt import Format

RESULTS, WORK = Path("results"), Path("work")
FROZEN_STUDIES = WORK / ".studies"
# Every other key of a model or a task counts, so that a new one cannot be forgotten.
_PLACES = {"source", "revision", "tokenizer", "tokenizer_revision", "checkpoints"}
_PLACES |= {"adapter", "adapter_revision"}
_SCHEDULING = {"stages", "models", "gpus", "layers"}


class ModelFacts(BaseModel):
    depth: int
    places: dict[str, Location]  # of the weights, the tokenizer and any adapter, pinned
    text: str  # the identity of its config and tokenizer
    weights: str
    signatures: tuple[str, str]  # of the same files, cheap enough for each job to compare
    unreachable: str | None = None  # why it could not be pinned


class Study(BaseModel):
    """Jobs read this from a frozen file, so editing the config cannot change a queued job."""

    root: Path  # the `prefix` of a module. Paths that go to Snakemake leave it out.
    config: Config
    facts: dict[str, ModelFacts]
    files: dict[str, str]  # the identity of each word list and file of questions

    @cached_property
    def runs(self) -> dict[tuple[str, str], "Run"]:
        return {
            (model.name, task.name): Run(self, model, task, entry.name, original, repeat)
            for entry in self.config.models
            for model in entry.expanded()
            for task, original, repeat in self.config.every_task()
            if task.models is None or entry.name in task.models
        }

    @property
    def first(self) -> "Run":
        """It stands for the study in the one job that belongs to no run, the report's."""
        return next(iter(self.runs.values()))


@cache
def _source(folder: str) -> str:
    files = (Path(spellscope.__file__).parent / folder).rglob("*")
    return fingerprint([hash_file(p) for p in sorted(files) if p.suffix in (".py", ".j2")])


@dataclass(frozen=True, eq=False)
class Run:
    """One model on one task."""

    study: Study
    model: ModelEntry
    task: Task
    series: str
    repeat_of: str
    repeat: int
    _keys: dict[str, str] = field(default_factory=dict)

    @property
    def facts(self) -> ModelFacts:
        return self.study.facts[self.model.name]

    @cached_property
    def form(self) -> Format:
        return Format(self.task, self.study.config.dataset.alphabet)

    @cached_property
    def config(self) -> Config:
        """The study's, but a repeat has its own seed, and a question's answer one position."""
        config = self.study.config
        own: dict[str, Any] = {"seed": (config.seed + self.repeat - 1) % 2**32}
        return config.model_copy(update=own | ({} if self.form.spells else {"positions": [1]}))

    @cached_property
    def stages(self) -> list[str]:
        return [s for s in STAGES if s in self.task.stages and s in self.model.stages]

    @cached_property
    def record(self) -> dict[str, Any]:
        """The settings that can change its numbers, as its summary shows them."""
        sections = {"positions", "dataset", "seed", *self.stages}
        sections |= {"neurons"} if "ablation" in self.stages else set()
        return {
            "model": self.model.model_dump(exclude=_SCHEDULING),
            "task": self.task.model_dump(exclude=_SCHEDULING),
            **self.config.model_dump(include=sections),
        }

    @cached_property
    def tokenizer_settings(self) -> list[Any]:
        ignored = {"name", "label", "dtype", "engine", *_PLACES, *_SCHEDULING}
        return [self.facts.text, self.model.model_dump(exclude=ignored)]

    @property
    def sharing_runs(self) -> list["Run"]:
        """The runs for whose models a word must be eligible too, under `dataset.shared`."""
        runs = self.study.runs.values() if self.study.config.dataset.shared else ()
        return [run for run in runs if run.task == self.task]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What a step can depend on: the config, and subjects with content in place of paths."""
        study, dataset = self.study, self.study.config.dataset
        arithmetic = self.model.dtype, self.model.engine
        shown = self.task.shown(dataset.alphabet)
        task = self.task.model_dump(exclude={"name", "label", "questions_file", *_SCHEDULING})
        questions = study.files.get(self.task.questions_file or "")
        words_file = study.files.get(dataset.words_file or "")
        everyone = sorted({fingerprint(run.tokenizer_settings) for run in self.sharing_runs})
        words = dataset.model_dump(exclude={"words_file": True, "alphabet": {"spare"}})
        return self.config.model_dump(exclude={"probes": {"controls"}}) | {
            "tokenizer": self.tokenizer_settings,
            "weights": [self.facts.weights, self.facts.depth, arithmetic],
            "words": [words, words_file, everyone],
            "prompt": [
                task,
                questions,
                shown,
                dataset.alphabet.model_dump(exclude={"demonstrations", "spare"}),
            ],
            "record": [self.record, self.series, self.repeat_of, self.facts.weights],
        }

    def tables(self, stage: str | None = None) -> dict[str, str]:
        """The rule behind each file that it publishes, or that one stage and the dataset do."""
        wanted = {"dataset", *(s for s in self.stages if stage in (None, s))}
        config = self.study.config
        return {
            name: rule
            for rule, step in STEPS.items()
            if step.stage in wanted
            and (not step.only_if or reduce(getattr, step.only_if.split("."), config))
            for name in step.files.split()
        }

    def reads(self, rule: str) -> list[str]:
        if rule == "draw_report":
            return ["summarize"]
        own = self.tables().values() if rule == "summarize" else STEPS[rule].reads.split()
        return list(dict.fromkeys(own))

    def lineage(self, rule: str) -> set[str]:
        """The rule, and all that its key covers."""
        return {rule}.union(*map(self.lineage, self.reads(rule)))

    @cached_property
    def rules(self) -> list[str]:
        """The steps that its stages need."""
        needed = self.lineage("draw_report") | set(GATES)
        return [rule for rule in STEPS if rule in needed]

    def depends_on(self, rule: str) -> dict[str, Any]:
        step = STEPS[rule]
        runs = self.study.runs.values() if rule == "draw_report" else [self]
        return {
            "version": [rule, step.version, *map(_source, step.code.split())],
            "reads": [run.key(earlier) for run in runs for earlier in self.reads(rule)],
            **{n: reduce(getitem, n.split("."), self.settings) for n in step.settings.split()},
        }

    def key(self, rule: str) -> str:
        if rule not in self._keys:
            self._keys[rule] = fingerprint(self.depends_on(rule))
        return self._keys[rule]

    def folder(self, rule: str) -> Path:
        """Where a rule's files are under these settings."""
        whole_model = rule in ("check_model", "fetch_weights")
        owner = [self.model.name] if whole_model else [self.model.name, self.task.name]
        return WORK.joinpath(*([] if rule == "draw_report" else owner), f"{rule}-{self.key(rule)}")

    @property
    def results(self) -> Path:
        return RESULTS / self.model.name / self.task.name

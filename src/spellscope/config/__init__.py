"""Every setting, with its default and limits. The defaults are the paper's sizes."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from spellscope.config.fields import (
    MAX_ANSWERS,
    MAX_WORD_LENGTH,
    Count,
    Device,
    Dtype,
    Length,
    Natural,
    Section,
    distinct,
    normalize,
)
from spellscope.config.models import AnatomyOverride, Checkpoint, ModelEntry
from spellscope.config.sections import (
    AblationSettings,
    AttentionSettings,
    CausalSettings,
    ClusterSettings,
    HeadSettings,
    JobSettings,
    LensSettings,
    NeuronSettings,
    ProbeSettings,
    ReportSettings,
    Sample,
)
from spellscope.config.tasks import Alphabet, DatasetSettings, Task
from spellscope.errors import SpellscopeError

__all__ = [
    "AblationSettings",
    "Alphabet",
    "AnatomyOverride",
    "AttentionSettings",
    "CausalSettings",
    "Checkpoint",
    "ClusterSettings",
    "Config",
    "DatasetSettings",
    "Device",
    "Dtype",
    "HeadSettings",
    "JobSettings",
    "LensSettings",
    "MAX_ANSWERS",
    "MAX_WORD_LENGTH",
    "ModelEntry",
    "NeuronSettings",
    "ProbeSettings",
    "ReportSettings",
    "Sample",
    "Task",
    "normalize",
    "parse",
    "parse_config",
]


class Config(Section):
    models: list[ModelEntry] = Field(min_length=1)
    tasks: list[Task] = Field(
        [Task(), Task(name="slash", separator="/", stages=["spelling", "probes"])], min_length=1
    )
    positions: list[Length] = Field([1, 2, 3, 4, 5], min_length=1)
    dataset: DatasetSettings = DatasetSettings()
    spelling: Sample = Sample()
    probes: ProbeSettings = ProbeSettings()
    neurons: NeuronSettings = NeuronSettings()
    ablation: AblationSettings = AblationSettings()
    attention: AttentionSettings = AttentionSettings()
    heads: HeadSettings = HeadSettings()
    lens: LensSettings = LensSettings()
    causal: CausalSettings = CausalSettings()
    jobs: JobSettings = JobSettings()
    cluster: ClusterSettings = ClusterSettings()
    report: ReportSettings = ReportSettings()
    repeats: Annotated[Count, Field(le=50)] = 1
    device: Device = "auto"
    seed: Annotated[Natural, Field(lt=2**32)] = 0

    def every_task(self) -> list[tuple[Task, str, int]]:
        """With the name of the task that it repeats, and the repeat's number from 1."""
        return [
            (task.repeated(repeat, self.dataset.alphabet, self.seed), task.name, repeat)
            for repeat in range(1, self.repeats + 1)
            for task in self.tasks
        ]

    @field_validator("models")
    @classmethod
    def _model_names(cls, models: list[ModelEntry]) -> list[ModelEntry]:
        # Names become folders, and some file systems ignore case.
        distinct("the name", (one.name.lower() for entry in models for one in entry.expanded()))
        return models

    @field_validator("tasks")
    @classmethod
    def _task_names(cls, tasks: list[Task]) -> list[Task]:
        distinct("the name", (task.name.lower() for task in tasks))
        return tasks

    @field_validator("positions")
    @classmethod
    def _ascending(cls, positions: list[int]) -> list[int]:
        distinct("the position", positions)
        return sorted(positions)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [one.name for entry in self.models for one in entry.expanded()]
        if self.report.baseline not in (None, *names):
            raise ValueError(f"report.baseline must be one of {', '.join(names[:8])}")
        distinct("the task name", (task.name.lower() for task, _, _ in self.every_task()))
        for task in self.tasks:
            task.shown(self.dataset.alphabet)
            if unknown := set(task.models or []) - {model.name for model in self.models}:
                raise ValueError(f"task {task.name!r}: models has no {min(unknown)!r}")
            if set(task.separator) & set(self.dataset.alphabet.letters):
                raise ValueError(f"task {task.name!r}: separator holds a letter of the alphabet")
            if self.dataset.tokens == "several" and not (
                self.dataset.words_file or task.questions_file
            ):
                raise ValueError("`dataset.tokens: several` needs a dataset.words_file")
        words, folds = self.dataset.max_words, self.probes.folds
        if words and words < folds and any("probes" in task.stages for task in self.tasks):
            raise ValueError(f"dataset.max_words ({words}) is too few for probes.folds ({folds})")
        return self


def parse_config(raw: Mapping[str, Any]) -> Config:
    return parse(Config, raw)


def parse[Parsed: Section](section: type[Parsed], raw: Any) -> Parsed:
    """Validate a config or a part of one. The error names each key at fault."""
    try:
        return section.model_validate(raw)
    except ValidationError as error:
        lines = ["The config is not valid:"]
        for fault in error.errors():
            key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in fault["loc"])
            cause = fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "extra_forbidden":
                cause = "unknown key"
            lines.append(f"  {key.lstrip('.')}: {cause}" if key else f"  {cause}")
        raise SpellscopeError("\n".join(lines)) from None

"""A config's entry for a model."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    field_validator,
)

from spellscope.config.fields import (
    Adapter,
    Count,
    Dtype,
    Label,
    Name,
    Natural,
    Section,
    Stages,
    distinct,
)
from spellscope.steps import STAGES


class AnatomyOverride(Section):
    blocks: str | None = None
    ffn_output: str | None = None


class Checkpoint(Section):
    step: Natural
    source: str | None = None
    revision: str | None = None
    adapter: Adapter = None
    adapter_revision: str | None = None


class ModelEntry(Section):
    name: Name
    label: Label | None = None
    source: str = Field(min_length=1)
    revision: str = "main"
    adapter: Adapter = None
    adapter_revision: str = "main"
    tokenizer: str | None = None
    tokenizer_revision: str = "main"
    dtype: Dtype = "auto"
    engine: Literal["auto", "fast", "plain", "plain uncached"] = "auto"
    bos: Literal["auto"] | bool = "auto"
    layers: Annotated[Count, Field(le=999)] | None = None
    gpus: Count = 1
    trust_remote_code: bool = False
    anatomy: AnatomyOverride = AnatomyOverride()
    stages: Stages = list(STAGES)
    checkpoints: list[Checkpoint] = []

    def expanded(self) -> list["ModelEntry"]:
        """The model itself, or one model for each checkpoint of a series."""
        return [
            self.model_copy(
                update={
                    "name": f"{self.name}-step{checkpoint.step}",
                    "label": self.label and f"{self.label[:60]}, step {checkpoint.step}",
                    "source": checkpoint.source or self.source,
                    "revision": checkpoint.revision or self.revision,
                    "adapter": self.adapter if checkpoint.adapter is None else checkpoint.adapter,
                    "adapter_revision": checkpoint.adapter_revision or self.adapter_revision,
                    "checkpoints": [checkpoint],
                }
            )
            for checkpoint in self.checkpoints
        ] or [self]

    @field_validator("checkpoints")
    @classmethod
    def _differ(cls, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        places = (c.model_dump(exclude={"step"}, exclude_none=True) for c in checkpoints)
        distinct("the checkpoint", map(str, places))
        return checkpoints

"""The settings of each stage, and of running and drawing."""

from typing import Annotated, Literal, NamedTuple

from pydantic import (
    Field,
)

from spellscope.config.fields import (
    DEFAULT_TOLERANCE,
    MAX_TEMPLATE,
    Count,
    Dtype,
    Natural,
    Section,
    Share,
    Text,
    Tolerance,
)


class Sample(Section):
    words: Count | None = None


class ProbeSize(NamedTuple):
    hidden: int
    batch_size: int
    learning_rate: float


USUAL_PROBE = ProbeSize(256, 256, 0.001)
# Few training words need no more width: `benchmarks.probes` holds this to the usual one.
_NARROW_PROBE, _FEW_WORDS = ProbeSize(128, 256, 0.002), 1_500


class ProbeSettings(Section):
    folds: Annotated[Count, Field(ge=2, le=100)] = 10
    split: Literal["random", "families"] = "random"
    kind: Literal["mlp", "linear"] = "mlp"
    hidden: Annotated[Count, Field(le=8192)] | None = None
    learning_rate: Share | None = None
    batch_size: Count | None = None
    max_epochs: Count = 300
    patience: Count = 5
    min_improvement: Tolerance = 0.001
    dtype: Dtype = "auto"
    controls: bool = True

    def size(self, words: int) -> ProbeSize:
        """For a dataset of `words`. The keys go together, so setting one fixes the others too."""
        given = self.model_dump(include=set(ProbeSize._fields), exclude_none=True)
        if given or self.kind == "linear":
            return USUAL_PROBE._replace(**given)
        trained_on = words * (self.folds - 1) / self.folds
        return _NARROW_PROBE if trained_on < _FEW_WORDS else USUAL_PROBE


class NeuronSettings(Sample):
    words: Count | None = 1000
    steps: Annotated[Count, Field(le=1000)] = 20
    tolerance: Tolerance = DEFAULT_TOLERANCE
    top_fraction: Share = 0.01
    consensus: Share = 0.75
    min_letter_examples: Count = 10


_OrdinaryText = Annotated[Text, Field(min_length=20, max_length=MAX_TEMPLATE)]


class AblationSettings(Sample):
    neurons: Count = 100
    sizes: Annotated[list[Count], Field(max_length=20)] = [3, 10, 30]
    curve_words: Count | None = 2000
    text: (
        _OrdinaryText | Annotated[list[_OrdinaryText], Field(min_length=1, max_length=1000)] | None
    ) = None
    control_seeds: Annotated[Natural, Field(le=100)] = 3


class AttentionSettings(Sample):
    words: Count | None = 1000


class HeadSettings(Sample):
    words: Count | None = 200
    measured: Count = 16
    control_seeds: Annotated[Natural, Field(le=100)] = 2


class LensSettings(Sample):
    words: Count | None = 1000


class CausalSettings(Sample):
    words: Annotated[Count, Field(ge=2)] | None = 500


class JobSettings(Section):
    layers_per_job: Count | None = 8
    positions_per_job: Count = 5
    words_per_chunk: Count = 50


class ClusterSettings(Section):
    account: str | None = None
    partition: str | None = None
    gpu_partition: str | None = None
    qos: str | None = None
    gpu_qos: str | None = None
    constraint: str | None = None
    gpu_constraint: str | None = None
    gpu_type: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")] | None = None
    gres: Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+$")] | None = None
    memory_factor: float = Field(default=1.0, gt=0, le=100)
    time_factor: float = Field(default=1.0, gt=0, le=1000)
    max_minutes: Count | None = None


class ReportSettings(Section):
    title: str = "How these models spell"
    baseline: str | None = None
    group_by: str | None = None
    style: Literal["ticks", "whitegrid", "white"] = "ticks"
    font_size: float = Field(default=8.0, ge=4, le=16)
    fonts: list[str] = []
    dpi: Annotated[Count, Field(ge=50, le=1200)] = 200

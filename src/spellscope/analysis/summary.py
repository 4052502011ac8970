"""The contents of `summary.json`. What was not measured, or not found, is None or left out."""

from typing import Any, NotRequired, TypedDict


class Gain(TypedDict):
    """The largest step of a curve over layers."""

    clear: bool
    layer: int
    layer_interval: list[int]
    gain: float
    gain_interval: list[float]


class ReadingHeads(TypedDict):
    heads: list[list[int]]  # layer and head, the strongest first
    effect: NotRequired[float]  # nats
    effect_interval: NotRequired[list[float]]
    share: float  # the ratio to the effect of all heads, which can exceed 1
    share_interval: list[float]
    random_share: float | None


class Headlines(TypedDict, total=False):
    vocabulary: int
    eligible_words: int
    used_words: int
    majority_answer: str  # of a task of questions
    majority_floor: float
    spelling_accuracy: float | None
    spelling_interval: list[float]
    free_accuracy: dict[str, dict[str, float]]  # by position
    forced_accuracy: dict[str, dict[str, float]]
    breakthrough_layer: int | None
    largest_gain: Gain | None
    largest_gain_without_floor: Gain | None
    probe_steps: dict[str, list[int]]  # the layers of the clear gains, by position
    attention_peak_layer: int | None
    attention_peak_interval: list[int]
    knowledge_neurons: dict[str, int]  # by position
    completeness_gap: float
    unconverged_layers: list[int]
    probes_at_limit: float  # the share that ran for probes.max_epochs
    reading_heads: ReadingHeads | None
    reading_when_blocked: Gain | None
    reading_when_swapped: Gain | None


class Summary(Headlines):
    format_version: int
    stages: list[str]
    layers: int
    series: str
    model_commit: str
    tokenizer_commit: str
    demonstrations: str
    settings: dict[str, Any]
    device: list[str]
    stage_notes: dict[str, dict[str, Any]]
    versions: dict[str, Any]
    repeat: NotRequired[int]  # from 1
    repeat_of: NotRequired[str]  # a task
    shape: NotRequired[dict[str, Any]]  # a `Shape`
    checkpoint: NotRequired[dict[str, Any]]  # how its files were read
    adapter_commit: NotRequired[str]
    example: NotRequired[dict[str, list]]  # a whole prompt and answer, token by token
    bos: NotRequired[str]
    engine: NotRequired[str]
    weights_digest: NotRequired[str]
    keys: NotRequired[dict[str, str]]  # of each file, which also carries its own

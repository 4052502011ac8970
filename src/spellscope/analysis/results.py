"""The stored results of one model on one task."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from spellscope.analysis import breakthrough
from spellscope.analysis.intervals import MIN_WORDS, Estimate, resampled_means
from spellscope.analysis.shape import Shape
from spellscope.analysis.summary import Summary
from spellscope.analysis.tables import by_position, causal_outcomes
from spellscope.config import Alphabet, ReportSettings, Task
from spellscope.errors import SpellscopeError
from spellscope.store import FORMAT_VERSION, read_json, read_table
from spellscope.text.prompt import Format

# Results that an earlier release stored can lack these.
_OPTIONAL_TABLES = (
    "ablation_curve",
    "ablation_texts",
    "completeness",
    "embedding_probe_words",
    "neuron_words",
)


class Results:
    """`results/<model>/<task>/`. Reading it needs no model.

    >>> Results("results/smollm2-360m/space").table("probes")
    """

    def __init__(
        self,
        folder: Path | str,
        summary: Summary | None = None,
        files: Iterable[Path | str] = (),
    ) -> None:
        """`files` are read in place of those of the same name in `folder`."""
        self.folder, self._files = Path(folder), {Path(file).name: Path(file) for file in files}
        self._only: pd.DataFrame | None = None
        if summary is None and not self._path("summary.json").is_file():
            raise SpellscopeError(
                f"{folder} has no summary.json. It must be results/MODEL/TASK of a study whose "
                "target `summaries`, or whole workflow, has run."
            )
        self.summary: Summary = summary or read_json(self._path("summary.json"))
        if self.summary["format_version"] > FORMAT_VERSION:
            raise SpellscopeError(f"{folder} was written by a newer spellscope: please upgrade.")
        self.settings: dict[str, Any] = self.summary["settings"]
        self.model: str = self.settings["model"]["name"]
        self.task: str = self.settings["task"]["name"]
        self.label: str = self.settings["model"].get("label") or self.model
        self.task_label: str = self.settings["task"].get("label") or self.task
        steps = self.settings["model"].get("checkpoints")
        self.step: int | None = steps[0]["step"] if steps else None  # in a series
        self.repeat = self.summary.get("repeat", 1)
        self.positions: list[int] = self.settings["positions"]
        self.seed: int = self.settings["seed"]
        self.depth: int = self.summary["layers"]
        if summary is None and not self._files:
            self._require_one_setting()

    @property
    def first_position(self) -> int:
        """Where curves over layers start to average. The embedding gives away a first letter."""
        return 2 if self.form.spells else 1

    def has(self, stage: str) -> bool:
        """Whether the study asked for it. A file may be left from one that did."""
        if stage == "controls":
            return self.has("probes") and self.settings["probes"]["controls"]
        if stage in _OPTIONAL_TABLES:
            return f"{stage}.parquet" in self.summary.get("keys", {})
        return stage in self.summary["stages"]

    @property
    def later(self) -> str:
        """What those curves are of."""
        return "N ≥ 2" if self.form.spells else "the answer"

    @cached_property
    def shape(self) -> Shape | None:
        """None for results of spellscope 0.1.0, which are all of plain transformers."""
        return Shape.model_validate(self.summary["shape"]) if "shape" in self.summary else None

    def has_papers_wording(self, separator: str) -> bool:
        task = self.form.task
        same = task.wording() == Task().wording() and not task.chat
        return same and (task.form, task.separator) == ("spell", separator)

    def applies(self, measurement: Literal["attention", "blocking"]) -> bool:
        """Whether it has any meaning for this model."""
        if self.shape is None:
            return True
        return any(self.shape.heads) if measurement == "attention" else self.shape.attention_only

    @cached_property
    def form(self) -> Format:
        alphabet = Alphabet.model_validate(self.settings["dataset"]["alphabet"])
        return Format(Task.model_validate(self.settings["task"]), alphabet)

    def table(self, name: str, **options: Any) -> pd.DataFrame:
        table = read_table(self._path(f"{name}.parquet"), **options)
        self._require_key(f"{name}.parquet", table)
        if self._only is None or not set(self._only) <= set(table):
            return table
        return table.merge(self._only)

    def restricted(self, rows: pd.DataFrame) -> "Results":
        """The same run, but tables of words keep only the rows that match one of these."""
        part = Results(self.folder, self.summary, self._files.values())
        part._only = rows
        return part

    def _path(self, name: str) -> Path:
        return self._files.get(name, self.folder / name)

    def _require_one_setting(self) -> None:
        """A single target replaces its own tables, and leaves the summary and the others."""
        for path in sorted(self.folder.glob("*.parquet")):
            if "keys" not in self.summary or path.name in self.summary["keys"]:
                self._require_key(path.name, read_table(path, columns=[]))

    def _require_key(self, name: str, table: pd.DataFrame) -> None:
        expected = self.summary.get("keys", {}).get(name)
        if table.attrs.get("key", expected) != expected:
            raise SpellscopeError(
                f"{self._path(name)} was measured under other settings than its summary.json. Run "
                "the whole workflow, with the settings that the results are to have."
            )

    def spelled(self, column: str = "free") -> pd.DataFrame:
        return by_position(self.table("spelling"), self.positions, column)

    @cached_property
    def probe_curve(self) -> pd.DataFrame | None:
        if not self.has("probes"):
            return None
        return breakthrough.later_letters(self.table("probe_words"), self.seed, self.first_position)

    @cached_property
    def jump(self) -> breakthrough.Jump | None:
        """The largest gain above the floor. Climbing up to that reveals nothing of the word."""
        curve = self.probe_curve
        jump = None if curve is None else breakthrough.largest_jump(curve.clip(lower=self.floor))
        return _require_words(jump, self.table("probe_words")) if jump else None

    @cached_property
    def probe_steps(self) -> dict[int, dict[int, Estimate]]:
        """The clear gains above the prefix control, by position and then by layer.

        A position with too few words has no entry.
        """
        if not self.has("probes"):
            return {}
        floors = self._prefix_accuracy.clip(lower=self.summary.get("majority_floor", 0.0))
        steps = {}
        for position, words in self.table("probe_words").groupby("position"):
            if words.word.nunique() >= MIN_WORDS:
                curve = resampled_means(words, ["layer"], "correct", self.seed)
                above_floor = curve.clip(lower=floors.get(position, 0))
                steps[int(position)] = breakthrough.find_clear_steps(above_floor)
        return steps

    @cached_property
    def _prefix_accuracy(self) -> pd.Series:
        """The prefix control's accuracy by position. It is empty without controls."""
        if not self.has("controls"):
            return pd.Series(dtype=float)
        words = self.table("probe_control_words", filters=[("control", "==", "prefix")])
        return words.groupby("position").correct.mean()

    def get_embedding_words(self) -> pd.DataFrame:
        """Return the embedding probe's `correct`, and any `majority_correct`, by word and position.

        Results without `embedding_probe_words` have only the sample of the layer probes.
        """
        if self.has("embedding_probe_words"):
            return self.table("embedding_probe_words")
        words = self.table("probe_words", filters=[("layer", "==", 0)]).drop(columns="layer")
        if not self.has("controls"):
            return words
        majority = self.table("probe_control_words", filters=[("control", "==", "majority")])
        majority = majority.filter(["word", "question", "position", "correct"])
        return words.merge(majority.rename(columns={"correct": "majority_correct"}))

    def count_attributed(self, position: int) -> pd.Series:
        """Return how many items about each word were attributed at `position`."""
        words = self.table("dataset").query("used").word[: self.settings["neurons"]["words"]]
        return words[(words.str.len() >= position) | (not self.form.spells)].value_counts()

    @cached_property
    def floor(self) -> float:
        """What the letters so far, or the question, predict on their own."""
        floor = self.summary.get("majority_floor", 0.0)
        later = self._prefix_accuracy[self._prefix_accuracy.index >= self.first_position]
        return max(later.mean(), floor) if len(later) else floor

    @cached_property
    def attention_curve(self) -> pd.DataFrame:
        return resampled_means(self.table("attention_words"), ["layer"], "weight", self.seed)

    def reading(self, outcome: str) -> breakthrough.Jump | None:
        """The block whose sight of the true word helps most, under `blocked` or `own` (swap)."""
        words = causal_outcomes(self.table("causal_words"))
        words = words[(words.outcome == outcome) & (words.position >= self.first_position)]
        curve = breakthrough.later_letters(words, self.seed, self.first_position)
        if curve is None:
            return None
        # Intervening from l + 1 on leaves block l as the last to see the word.
        jump = breakthrough.largest_jump(curve.rename(columns=lambda n: n - 1))
        return _require_words(jump, words) if jump else None


def _require_words(jump: breakthrough.Jump, words: pd.DataFrame) -> breakthrough.Jump:
    """Return `jump`, which is not clear if `words` are too few for a bootstrap interval."""
    return jump._replace(clear=jump.clear and words.word.nunique() >= MIN_WORDS)


def read_study(folder: Path | str) -> tuple[list[Results], ReportSettings]:
    """Every run in a `results/` folder, and the settings of its report."""
    index = Path(folder, "study.json")
    if not index.is_file():
        raise SpellscopeError(f"{folder} is not the results folder of a finished study.")
    study = read_json(index)
    runs = [Results(Path(folder, name)) for name in study["runs"]]
    return runs, ReportSettings(**study["report"])

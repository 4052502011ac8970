"""Cross-validated probes for a character, and the controls that they must beat."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from spellscope.config import MAX_ANSWERS, Device, ProbeSettings
from spellscope.measure.training import Fit, Trained, train
from spellscope.models.devices import batch_bytes, choose_device, choose_dtype, in_batches
from spellscope.models.float32 import enforce_float32
from spellscope.models.threads import on_each_core
from spellscope.text.items import named
from spellscope.text.prefix_model import next_letters
from spellscope.text.prompt import Format

# A CPU's batch must stay in a core's cache. In float32, a probe of any real size is faster alone.
_ENOUGH_WEIGHTS = {"cpu": 600_000, "cpu in float32": 100_000, "cuda": 400_000_000}
_MOST_WORKERS = 8  # more would queue for the interpreter


class Problem(NamedTuple):
    features: Tensor  # [words, width]
    labels: np.ndarray
    folds: np.ndarray


class Predicted(NamedTuple):
    """For each word, by the probe that did not train on its fold."""

    labels: np.ndarray
    epochs: np.ndarray


@dataclass(frozen=True)
class Prober:
    settings: ProbeSettings
    classes: int
    seed: int = 0
    where: Device = "auto"

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.where)

    @cached_property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.settings.dtype, self.device)

    @property
    def _enough_weights(self) -> int:
        wide = self.device.type == "cpu" and self.dtype == torch.float32
        return _ENOUGH_WEIGHTS["cpu in float32" if wide else self.device.type]

    def predict[Key: Hashable](self, problems: Mapping[Key, Problem]) -> dict[Key, np.ndarray]:
        """Each word's label, as predicted by the probe that did not train on its fold."""
        return {key: own.labels for key, own in self.cross_validate(problems).items()}

    @enforce_float32()
    def cross_validate[Key: Hashable](
        self, problems: Mapping[Key, Problem]
    ) -> dict[Key, Predicted]:
        alike: dict[tuple, list[tuple[Key, Fit]]] = defaultdict(list)
        for key, (features, labels, folds) in problems.items():
            size = self.settings.size(len(labels))
            for fold in np.unique(folds).tolist():
                known, test = (
                    torch.tensor(np.flatnonzero(m)) for m in (folds != fold, folds == fold)
                )
                fit = Fit(features, torch.tensor(labels), known, test, 1000 * self.seed + fold)
                alike[*features.shape, *fit.schedule(size.batch_size)].append((key, fit))
        found = {
            key: Predicted(*np.empty((2, len(own.labels)), int)) for key, own in problems.items()
        }

        def work(batch: Sequence[tuple[Key, Fit]]) -> list[Trained]:
            fits = [fit for _, fit in batch]
            trained = train(fits, self.classes, self.settings, self.device, self.dtype)
            for (key, fit), result in zip(batch, trained, strict=True):
                found[key].labels[fit.test.numpy()] = result.predictions
                found[key].epochs[fit.test.numpy()] = result.epochs
            progress.update(len(batch))
            return trained

        with tqdm(total=sum(map(len, alike.values())), desc="probes", delay=2) as progress:
            for (words, width, *_), fits in alike.items():
                hidden = self.settings.size(words).hidden
                weights = (width + hidden) * hidden
                each = words * (width * self.dtype.itemsize + 12 * self.classes) + 32 * weights
                room = batch_bytes(self.device) // each
                together = max(min(room, self._enough_weights // weights), 1)
                if self.device.type == "cpu":
                    on_each_core(work, _parts(fits, together), min(room // together, _MOST_WORKERS))
                else:
                    list(in_batches(fits, together, work))
        return found


def _parts(items: Sequence, size: int) -> list[Sequence]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@dataclass(frozen=True)
class Targets:
    """What is to be predicted at one position, for the words that are long enough."""

    words: list[str]
    given: list[Sequence[str]]  # the gold prefix, or the question
    labels: np.ndarray
    folds: np.ndarray
    letters: list[str]  # what a label stands for

    @classmethod
    def at(cls, position: int, form: Format, words: Sequence[str], folds: np.ndarray) -> "Targets":
        letters = list(form.alphabet.letters) if form.spells else []
        letters += sorted({letter for word in words for letter in form.gold(word)} - set(letters))
        rows = [row for row, word in enumerate(words) if form.has(word, position)]
        words = [words[row] for row in rows]
        label_of = {letter: label for label, letter in enumerate(letters)}
        labels = np.array([label_of[form.gold(word)[position - 1]] for word in words])
        given = [form.given(word, position) for word in words]
        return cls(words, given, labels, folds[rows], letters)

    def given_as_features(self) -> Tensor:
        """One-hot. Beyond 256 different questions, some share a column. Letters never do."""
        symbols = sorted({symbol for given in self.given for symbol in given})
        is_letters = isinstance(self.given[0], str)
        if len(self.letters) <= MAX_ANSWERS:
            symbols = list(dict.fromkeys([*self.letters, *symbols]))
        width = max(len(symbols), 1) if is_letters else min(len(symbols), MAX_ANSWERS)
        columns = {symbol: index % width for index, symbol in enumerate(symbols)}
        codes = torch.tensor(
            [[columns[s] for s in given] for given in self.given], dtype=torch.long
        )
        return torch.zeros(*codes.shape, width).scatter_(2, codes[..., None], 1).flatten(1)

    def problem(self, features: Tensor) -> Problem:
        return Problem(features, self.labels, self.folds)

    def table(self, predictions: np.ndarray, labels: np.ndarray | None = None) -> pd.DataFrame:
        correct = predictions == (self.labels if labels is None else labels)
        return named(pd.DataFrame({"word": self.words, "fold": self.folds, "correct": correct}))


def predict_from_prefix(targets: Targets, order: int) -> np.ndarray:
    return next_letters(targets.given, targets.labels, targets.folds, order)


def input_controls(prober: Prober, targets: Targets, word: Tensor, query: Tensor) -> pd.DataFrame:
    """The controls that see no layer: only letters, and the word's and the query's embedding."""
    prefix = targets.given_as_features()
    predictions = {
        "majority": predict_from_prefix(targets, 0),
        "prefix": predict_from_prefix(targets, len(targets.given[0])),
        **prober.predict(
            {
                "embedding_and_prefix": targets.problem(torch.cat([word.float(), prefix], 1)),
                "query_embedding": targets.problem(query),
            }
        ),
    }
    return pd.concat(targets.table(own).assign(control=name) for name, own in predictions.items())


def shuffled_control(prober: Prober, targets: Targets, last: Tensor) -> pd.DataFrame:
    """A probe on the last layer's states, with the labels shuffled."""
    labels = np.random.default_rng(prober.seed).permutation(targets.labels)
    (predicted,) = prober.predict({None: Problem(last, labels, targets.folds)}).values()
    return targets.table(predicted, labels).assign(control="shuffled")


def probe_embeddings(prober: Prober, targets: Targets, embeddings: Tensor) -> pd.DataFrame:
    """Return whether the probe (`correct`) and the majority letter are right for each word."""
    (predicted,) = prober.predict({None: targets.problem(embeddings)}).values()
    majority_correct = predict_from_prefix(targets, 0) == targets.labels
    return targets.table(predicted).assign(majority_correct=majority_correct)

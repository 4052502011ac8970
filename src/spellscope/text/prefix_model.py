"""What the letters so far predict on their own."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np


def next_letters(
    given: Sequence[Sequence[str]], labels: np.ndarray, folds: np.ndarray, order: int
) -> np.ndarray:
    """Out-of-fold guesses by Witten-Bell from the last `order` letters; 0 is the majority."""
    contexts = [
        [own[len(own) - size :] for size in range(min(order, len(own)) + 1)] for own in given
    ]
    predictions, classes = np.empty_like(labels), labels.max() + 1
    for fold in np.unique(folds):
        counts: dict[Sequence[str], Counter] = defaultdict(Counter)
        for row in np.flatnonzero(folds != fold):
            for context in contexts[row]:
                counts[context][labels[row]] += 1
        for row in np.flatnonzero(folds == fold):
            belief = np.zeros(classes)
            for seen in (counts[context] for context in contexts[row] if context in counts):
                belief *= len(seen)
                belief[list(seen)] += list(seen.values())
                belief /= seen.total() + len(seen)
            predictions[row] = belief.argmax()
    return predictions

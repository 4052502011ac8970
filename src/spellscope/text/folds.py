"""Cross-validation folds, the same for every layer and position."""

__lazy_modules__ = ["sklearn.model_selection"]

from collections import Counter
from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

from spellscope.config import ProbeSettings
from spellscope.errors import SpellscopeError
from spellscope.text.items import Asked, word_of

FAMILY_LETTERS = 5


def assign_folds(words: Sequence[str], settings: ProbeSettings, seed: int) -> np.ndarray:
    """Each word's fold, from 0. A family is the words that begin with the same five letters."""
    answers = [Asked.of(item).answer for item in words if item != word_of(item)]
    words = [word_of(item) for item in words]  # the questions about a word stay together
    families = settings.split == "families"
    groups = [word.casefold()[:FAMILY_LETTERS] for word in words] if families else list(words)
    if (count := len(set(groups))) < settings.folds:
        what = "word families" if families else "words"
        raise SpellscopeError(f"{count} {what} are too few for probes.folds ({settings.folds}).")
    folds = np.empty(len(words), np.int64)
    numbers = np.unique(groups, return_inverse=True)[1]
    # Where answers are balanced, the commonest in some folds is the rarest in the rest. Each fold
    # must then be balanced too, or every probe and control would fall below chance.
    balance = bool(answers) and max(Counter(answers).values()) >= settings.folds
    splitter = (StratifiedGroupKFold if balance else GroupKFold)(
        settings.folds, shuffle=True, random_state=seed
    )
    for fold, (_, test) in enumerate(splitter.split(numbers, answers or None, numbers)):
        folds[test] = fold
    return folds

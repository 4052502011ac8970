"""Words for the benchmarks."""

from spellscope import Scope
from spellscope.config import DatasetSettings
from spellscope.text.dataset import build_dataset, sample

# Not a study's seed. Change it after tuning on these words.
SEED = 31415


def fresh_words(scope: Scope, count: int) -> dict[str, int]:
    shown = scope.prompt.form.task.shown(scope.prompt.form.alphabet)
    return sample(build_dataset(scope.vocabulary, DatasetSettings(), shown, SEED).words, count)

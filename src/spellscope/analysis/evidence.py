"""Whether a run's results can carry a verdict at all."""

from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from spellscope.analysis.breakthrough import MIN_JUMP
from spellscope.analysis.intervals import MIN_WORDS, Estimate, resampled_means
from spellscope.analysis.results import Results
from spellscope.analysis.tables import WHOLE_WORD
from spellscope.text.items import items_in, named
from spellscope.text.prefix_model import next_letters

_FOLDS = 5
_MAX_EXCLUDED_SHARE = 0.05  # of the words, in any layer at any position
Lack = Literal["inconclusive", "not run", "too few words", "does not apply"]


class Undecidable(Exception):
    """The study lacks what a claim needs. The message says what."""

    def __init__(self, verdict: Lack, what: str) -> None:
        super().__init__(what)
        self.verdict = verdict


def require_stages(results: Results, *stages: str) -> None:
    if missing := [stage for stage in stages if not results.has(stage)]:
        raise Undecidable("not run", f"needs {' and '.join(missing)} in task {results.task}")


def require_words(count: int, where: str) -> None:
    if count < MIN_WORDS:
        raise Undecidable("too few words", f"{count} in {where}, and {MIN_WORDS} are needed")


def require_sample(table: pd.DataFrame, where: str) -> None:
    """Enough words at every position of a table."""
    counts = (
        table.groupby("position").word.nunique() if "position" in table else [table.word.nunique()]
    )
    require_words(min(counts, default=0), where)


def has_enough_words(results: Results, table_name: str) -> bool:
    """Return whether a table of words has enough of them for a bootstrap interval."""
    return results.table(table_name).word.nunique() >= MIN_WORDS


def count_attributed_words(results: Results) -> int:
    """Return the number of attributed words at the position that has the fewest."""
    return min(len(results.count_attributed(position)) for position in results.positions)


def read_unconverged(results: Results) -> pd.DataFrame:
    """Return the rows of `completeness` in which some word's integral did not converge."""
    columns = ["layer", "position", "words", "unconverged", "excluded"]
    table = results.table("completeness") if results.has("completeness") else pd.DataFrame()
    table = table.reindex(columns=columns)
    return table[table.unconverged > 0]


def require_attributions(results: Results) -> None:
    """Raise unless enough words were attributed, and nearly all have scores in every layer."""
    require_words(count_attributed_words(results), "the attributions")
    cells = read_unconverged(results)
    if layers := sorted(set(cells.layer[cells.excluded > _MAX_EXCLUDED_SHARE * cells.words])):
        raise Undecidable(
            "inconclusive",
            f"over {_MAX_EXCLUDED_SHARE:.0%} of the words have no attributions in layer "
            f"{', '.join(map(str, layers))}, where the integral did not converge",
        )


def too_few_for_a_breakthrough(results: Results) -> bool:
    """None was found, and a gain of twice the least that counts might have been missed too."""
    jump = results.jump
    if jump is None or jump.clear:
        return False
    is_wide = jump.gain.high - jump.gain.value > MIN_JUMP
    return is_wide or not has_enough_words(results, "probe_words")


def _prefix_control(results: Results) -> pd.DataFrame:
    """The stored one, or the same model fitted now."""
    if results.has("controls"):
        return results.table("probe_control_words", filters=[("control", "==", "prefix")])
    form, every, tables = results.form, items_in(results.table("dataset").query("used")), []
    for n in results.positions:
        if items := [item for item in every if form.has(item, n)]:
            labels = np.unique([form.gold(item)[n - 1] for item in items], return_inverse=True)[1]
            given = [form.given(item, n) for item in items]
            folds = labels.argsort(kind="stable").argsort() % _FOLDS  # each with every answer
            right = next_letters(given, labels, folds, order=n) == labels
            tables.append(named(pd.DataFrame({"word": items, "position": n, "correct": right})))
    return pd.concat(tables)


def lead_over_prefix(results: Results) -> Estimate:
    """Teacher-forced accuracy less the prefix control's, averaged over the positions."""
    if not results.has("spelling"):
        raise Undecidable("not run", "needs spelling, to tell whether the model can do the task")
    forced = results.spelled("forced")
    require_sample(forced[forced.position == WHOLE_WORD], "spelling")
    # A position that few words reach would dominate the mean's error, so it is left out.
    word_counts = forced[forced.position != WHOLE_WORD].groupby("position").word.nunique()
    require_words(max(word_counts, default=0), "spelling")
    positions = word_counts.index[word_counts >= MIN_WORDS]
    ours, floor = (
        resampled_means(
            table[table.position.isin(positions)], ["position"], "correct", results.seed
        )
        for table in (forced, _prefix_control(results))
    )
    floor = floor.clip(lower=results.summary.get("majority_floor", 0))
    return Estimate.of((ours - floor).mean(axis=1).to_numpy())


def require_speller(results: Results) -> None:
    if results not in _leads:
        _leads[results] = lead_over_prefix(results)
    if not (lead := _leads[results]).low > 0:
        points = Estimate(*(100 * number for number in lead)).format("+.1f")
        raise Undecidable(
            "does not apply",
            f"in task {results.task}, teacher-forced accuracy is not above the prefix control: "
            f"{points} points",
        )


_leads: WeakKeyDictionary[Results, Estimate] = WeakKeyDictionary()  # every claim asks

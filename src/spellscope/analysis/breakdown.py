"""A run's results for groups of its words or letters."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from spellscope.analysis import breakthrough
from spellscope.analysis.intervals import MIN_WORDS, Estimate, accuracy, resampled_means
from spellscope.analysis.results import Results
from spellscope.analysis.tables import WHOLE_WORD

TOKENS, PLACE = "tokens", "place in token"
_PLACES = ["opens a token", "inside a token", "opens the last token", "inside the last token"]
_MISSING_MARKERS = {"na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "missing", "\\n"}
_MISSING_MARKERS |= {"-", "--", "–", "—", "?", ".", "#div/0!", "#value!", "#num!"}
_MOST_TOKENS, _MOST_GROUPS = 4, 8


class Group(NamedTuple):
    name: str
    words: int
    right: Estimate | None  # whole answers
    forced: Estimate | None  # letters, given those so far
    probe_curve: pd.DataFrame | None
    jump: breakthrough.Jump | None
    attention_peak: Estimate | None
    reading: breakthrough.Jump | None  # by blocking


def _separates_thousands(texts: pd.Series, mark: str) -> bool:
    """Return whether `mark`, a comma or a point, groups the digits of every number that has it."""
    marked = texts[texts.str.contains(mark, regex=False)]
    is_grouped = marked.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([^\d{mark}]\d+)?")
    # Three decimals throughout look the same. Either reading gives those the same order.
    return is_grouped.all() and not (mark == "." and texts.str.fullmatch(r"[^.,]+\.\d+").all())


def _parse_numbers(values: pd.Series) -> pd.Series | None:
    """Return a column as numbers, or None if it has text besides markers of a missing value."""
    texts = values.dropna().astype("str").str.normalize("NFKC")
    texts = texts[~texts.str.casefold().isin(_MISSING_MARKERS)]
    texts = texts.str.replace("−", "-").str.replace(r"[ '’](\d{3})", r"\1", regex=True)
    for mark in [mark for mark in ",." if _separates_thousands(texts, mark)]:
        texts = texts.str.replace(mark, "")
    numbers = pd.to_numeric(texts.str.replace(",", "."), errors="coerce")
    return numbers.reindex(values.index) if numbers.count() == len(texts) > 0 else None


def _column_groups(values: pd.Series) -> pd.Series:
    """Numbers with many values go into quartiles, and rare texts into one group."""
    if (numbers := _parse_numbers(values)) is not None:
        if numbers.nunique() <= _MOST_GROUPS:
            return numbers.astype("category").cat.rename_categories("{:g}".format)
        quartiles = pd.qcut(numbers, 4, duplicates="drop").cat.remove_unused_categories()
        ends = numbers.groupby(quartiles).agg(["min", "max"]).to_numpy()
        return quartiles.cat.rename_categories([f"{low:.10g} to {high:.10g}" for low, high in ends])
    common = values.value_counts().index[: _MOST_GROUPS - (values.nunique() > _MOST_GROUPS)]
    return values.where(values.isin(common) | values.isna(), "(others)").astype("category")


def membership(run: Results, by: str) -> pd.DataFrame | None:
    """The `group` of each word, question or `position` in a word. None unless there are two."""
    words = run.table("dataset").query("used")
    keys = words.filter(["word", "question"])
    column = next((name for name in (f"file_{by}", by) if name in words), None)
    if by == PLACE and "tokens" in words and words.tokens.max() > 1 and run.form.spells:
        rows, step = [], -1 if run.form.task.kind == "reverse" else 1
        for word, holders in zip(words.word, words.letter_tokens.map(list), strict=True):
            for n, index in enumerate(range(len(word))[::step], 1):
                inside = index > 0 and holders[index] == holders[index - 1]
                rows.append((word, n, _PLACES[2 * (holders[index] == holders[-1]) + inside]))
        table = pd.DataFrame(rows, columns=["word", "position", "group"])
        table = table[table.position.isin(run.positions)].copy()
        table["group"] = pd.Categorical(table.group, _PLACES)
    elif by == TOKENS and "tokens" in words:
        counts = words.tokens.clip(upper=_MOST_TOKENS).astype("category")
        names = counts.cat.rename_categories(lambda n: f"{n}+" if n == _MOST_TOKENS else str(n))
        table = keys.assign(group=names)
    elif column:
        table = keys.assign(group=_column_groups(words[column]))
    else:
        return None
    return table if table.group.nunique() > (by in (TOKENS, PLACE)) else None


def _enough(table: pd.DataFrame) -> bool:
    return table.word.nunique() >= MIN_WORDS


def groups(run: Results, by: str) -> Iterator[Group]:
    """`by` is TOKENS, PLACE, or a column of the word file.

    A measure is None unless the group has enough words in that stage's own sample.
    """
    if (members := membership(run, by)) is None:
        return
    for name, own in members.groupby("group", observed=True):
        rows = own.drop(columns="group")
        part = run.restricted(rows)
        right = forced = curve = jump = peak = reading = None
        if run.has("spelling") and _enough(spelled := run.spelled("forced").merge(rows)):
            whole, spelled = spelled.position == WHOLE_WORD, spelled.assign(all=0)
            if whole.any():
                right = Estimate(
                    *accuracy(spelled[whole], ["all"]).loc[0, ["accuracy", "low", "high"]]
                )
            forced = Estimate.of(
                resampled_means(spelled[~whole], ["all"], "correct", run.seed)[0].to_numpy()
            )
        if run.has("probes") and _enough(part.table("probe_words", filters=[("layer", "==", 0)])):
            curve, jump = part.probe_curve, part.jump
        if by != PLACE and run.has("attention") and _enough(part.table("attention_words")):
            peak = Estimate.of(breakthrough.peak_layers(part.attention_curve))
        if run.has("causal") and _enough(part.table("causal_words").query("test == 'block'")):
            reading = part.reading("blocked")
        yield Group(str(name), own.word.nunique(), right, forced, curve, jump, peak, reading)

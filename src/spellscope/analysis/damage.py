"""The effect of an ablation on spelling and on ordinary text."""

import pandas as pd

from spellscope.analysis.intervals import MIN_WORDS, Estimate, curve_intervals, resampled_means
from spellscope.analysis.results import Results

FLOOR = 0.1  # of the untouched model's letter accuracy


def telling_size(curve: pd.DataFrame) -> int | None:
    """The largest size at which some position's top set leaves accuracy above the floor."""
    best = curve[curve.neurons == "top"].groupby("size").accuracy.max()
    above = best[best > FLOOR * curve[curve.neurons == "none"].accuracy.max()]
    return int(above.index.max()) if len(above) else None


def _estimate_changes(table: pd.DataFrame, column: str, seed: int) -> dict[str, Estimate]:
    """Return each kind of largest set's paired change from `none`, averaged over positions."""
    if table.word.nunique() < MIN_WORDS:
        return {}
    largest = table[table["size"].isin([0, table["size"].max()])]
    means = resampled_means(largest, ["neurons"], column, seed)
    return {kind: Estimate.of((means[kind] - means["none"]).to_numpy()) for kind in means}


def estimate_accuracy_changes(results: Results) -> dict[str, Estimate]:
    """Return the change in letter accuracy by kind of set, or nothing for too few words."""
    return _estimate_changes(results.table("ablation_curve_words"), "correct", results.seed)


def estimate_loss_changes(results: Results) -> dict[str, Estimate]:
    """Return the change in loss on ordinary text by kind of set, or nothing for too few texts."""
    return _estimate_changes(_read_texts(results), "loss", results.seed)


def add_loss_intervals(results: Results) -> pd.DataFrame:
    """Return `ablation_curve`, with `loss_low` and `loss_high` if there are enough texts.

    The interval is that of the paired change from the unmodified model, added to that model's loss.
    """
    curve, texts = results.table("ablation_curve"), _read_texts(results)
    if texts.word.nunique() < MIN_WORDS:
        return curve
    keys = ["neurons", "size", "ablated_position"]
    means = resampled_means(texts, keys, "loss", results.seed)
    baseline = means["none"].iloc[:, 0]
    intervals = curve_intervals(means.sub(baseline - baseline[0], axis=0), "loss")
    intervals = intervals.rename(columns={"low": "loss_low", "high": "loss_high"})
    return curve.merge(intervals.drop(columns="loss"), on=keys)


def _read_texts(results: Results) -> pd.DataFrame:
    """Return `ablation_texts` with each text's number as `word`, the unit of resampling."""
    if not results.has("ablation_texts"):
        return pd.DataFrame({"word": []})
    texts = results.table("ablation_texts")
    return texts.assign(word=texts.text.astype(str))

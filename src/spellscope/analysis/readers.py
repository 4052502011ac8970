"""The effect of hiding the word from sets of top heads."""

from typing import TYPE_CHECKING

import pandas as pd

from spellscope.analysis.intervals import MIN_WORDS, Estimate, resampled_means
from spellscope.analysis.summary import ReadingHeads

if TYPE_CHECKING:
    from spellscope.analysis.results import Results

_CURVE = {"set": str, "size": int, "effect": float, "effect_low": float, "effect_high": float}
_CURVE |= {"share": float, "low": float, "high": float}


def knockout_curve(words: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each set's `effect`, and its `share` of what hiding the word from every head does.

    `share` is a ratio and can exceed 1, since the knockout of all heads is no upper bound. Where
    that knockout does no clear harm, it is 0.
    """
    rows = []
    if len(words):
        means = resampled_means(words, ["set", "size"], "effect", seed)
        whole = means["all"].iloc[:, 0].to_numpy()
        harms = Estimate.of(whole).high < 0
        for label, own in means.items():
            share = own.to_numpy() / whole.clip(max=-1e-9) * harms
            rows.append((*label, *Estimate.of(own.to_numpy()), *Estimate.of(share)))
    return pd.DataFrame(rows, columns=list(_CURVE)).astype(_CURVE)


def too_few_for_heads(run: "Results") -> bool:
    return run.table("head_knockout_words").word.nunique() < MIN_WORDS


def reading_heads(run: "Results") -> ReadingHeads | None:
    """The smallest set that was tried whose effect is at least half that of all heads."""
    curve = run.table("head_knockouts")
    enough = curve[(curve.set == "top") & (curve.share >= 0.5)]
    if enough.empty or too_few_for_heads(run):
        return None
    best = enough.loc[enough["size"].idxmin()]
    heads = run.table("heads").nsmallest(best["size"], "rank")
    random = curve[(curve.set == "random") & (curve["size"] == best["size"])].share
    return {
        "heads": heads[["layer", "head"]].to_numpy().tolist(),
        "effect": best.effect,
        "effect_interval": [best.effect_low, best.effect_high],
        "share": best.share,
        "share_interval": [best.low, best.high],
        "random_share": random.item() if len(random) else None,
    }

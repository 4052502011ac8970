"""The report's tables that set runs side by side: models, tasks and repeats."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from spellscope.analysis.comparisons import differences, pairs
from spellscope.analysis.findings import CLAIMS
from spellscope.analysis.results import Results
from spellscope.report import tables


def comparisons(runs: Sequence[Results], baseline: str | None) -> pd.DataFrame:
    rows = [
        (name, run.task, f"{base.model}/{base.task}", measure, *estimate, word_count, noise_floor)
        for name, run, base in (pairs(runs, baseline) if baseline else ())
        for measure, estimate, word_count, noise_floor in differences(run, base)
    ]
    columns = ["Model", "Task", "Baseline", "Measure", "Difference", "Low", "High", "Words"]
    return pd.DataFrame(rows, columns=[*columns, "Noise floor"]).round(6)


def _outcomes(run: Results, slashes: Results | None) -> dict[str, str]:
    """Each headline without its interval, and each verdict."""
    headlines = tables.headlines([run]).iloc[0].drop(["Model", "Task", "Layers"])
    found = {name: value.partition(" [")[0] for name, value in headlines.items()}
    if heads := run.summary.get("reading_heads"):
        found["Reading heads"] = ", ".join(f"L{a}H{b}" for a, b in sorted(heads["heads"]))
    return found | {claim.text: claim.judge(run, slashes).verdict for claim in CLAIMS}


def repeats(runs: Sequence[Results]) -> pd.DataFrame:
    """In how many repeats each outcome of the first holds; an accuracy, within its interval."""
    series = defaultdict(list)
    for run in (run for run in runs if run.summary["stages"]):
        series[run.model, run.summary.get("repeat_of", run.task)].append(run)
    rows = []
    for (model, task), own in (item for item in series.items() if len(item[1]) > 1):
        together = [[other for other in runs if other.repeat == run.repeat] for run in own]
        slashes = [tables.with_separator(some, "/").get(model) for some in together]
        outcomes = pd.DataFrame(map(_outcomes, own, slashes))
        for what, values in outcomes.items():
            holds = sum(values == values[0])
            if what == "Words right" and own[0].has("spelling"):
                low, high = own[0].summary["spelling_interval"]
                holds = sum(low <= (run.summary["spelling_accuracy"] or 0) <= high for run in own)
            if set(values) - {"not measured", "not run", "does not apply"}:
                rows.append((model, task, what, values[0], holds, len(own), "; ".join(values)))
    return pd.DataFrame(
        rows, columns=["Model", "Task", "What", "First", "Holds in", "Repeats", "Each"]
    )

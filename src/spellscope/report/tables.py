"""The report's tables, and their LaTeX."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product

import pandas as pd

from spellscope.analysis import breakdown, mistakes
from spellscope.analysis.evidence import has_enough_words
from spellscope.analysis.findings import CLAIMS
from spellscope.analysis.headlines import describe_jump
from spellscope.analysis.intervals import Estimate, accuracy
from spellscope.analysis.results import Results
from spellscope.analysis.summary import Gain
from spellscope.report.html import visible
from spellscope.report.prose import name_heads
from spellscope.report.published import PUBLISHED
from spellscope.text.items import items_in, word_of

_EXAMPLES = 4
_MISSING, _NO_MEANING, _TOO_FEW = "not measured", "does not apply", "too few words"
# Each headline that rests on a bootstrap, with its stage and its table of words.
_HEADLINE_SAMPLES = (
    ("Breakthrough", "probes", "probe_words"),
    ("Attention peak", "attention", "attention_words"),
    ("Word read (blocking)", "causal", "causal_words"),
    ("Word read (swapping)", "causal", "causal_words"),
    ("Reading heads", "heads", "head_knockout_words"),
)
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-"}  # no options to \\, no ligatures
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
    }
)


def latex(table: pd.DataFrame) -> str:
    """A booktabs tabular, in which every cell is plain text. Long columns wrap."""
    rows = [
        ["" if pd.isna(cell) else visible(cell) for cell in row]
        for row in [table.columns, *table.to_numpy()]
    ]
    longest = [max(map(len, column)) for column in zip(*rows, strict=True)]
    wrapped = sum(size > 32 for size in longest)
    formats = "".join(f"p{{{0.6 / wrapped:.2f}\\linewidth}}" if n > 32 else "l" for n in longest)
    head, *body = (" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{formats}}}", r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def with_separator(runs: Sequence[Results], separator: str) -> dict[str, Results]:
    """Each model's first task in the paper's wording that has this separator."""
    return {run.model: run for run in reversed(runs) if run.has_papers_wording(separator)}


def main_runs(runs: Sequence[Results]) -> list[Results]:
    """For each model, the paper's task if the study has it, or else the first."""
    firsts = {run.model: run for run in reversed(runs)} | with_separator(runs, " ")
    return [firsts[model] for model in dict.fromkeys(run.model for run in runs)]


def findings(runs: Sequence[Results]) -> pd.DataFrame:
    """Every claim on every task. The main task comes first."""
    slashes, main = with_separator(runs, "/"), main_runs(runs)
    others = [run for run in runs if run not in main and run.summary["stages"]]
    rows = [
        (
            claim.text,
            run.model,
            *claim.judge(run, slashes.get(run.model)),
            run.task,
            claim.tolerance,
        )
        for group in (main, others)
        for claim in CLAIMS
        for run in group
    ]
    return pd.DataFrame(
        rows, columns=["Claim", "Model", "Verdict", "Evidence", "Task", "Tolerance"]
    )


def dataset(runs: Sequence[Results]) -> pd.DataFrame:
    rows = []
    for run in main_runs(runs):
        size, eligible = run.summary["vocabulary"], run.summary["eligible_words"]
        rows.append(
            (run.model, size, eligible, f"{100 * eligible / size:.2f}", run.summary["used_words"])
        )
    return pd.DataFrame(rows, columns=["Model", "Vocabulary", "Dataset", "%", "Used"])


def prompts(runs: Sequence[Results]) -> pd.DataFrame:
    rows = []
    for task in dict.fromkeys(run.task for run in runs):
        run = next(run for run in runs if run.task == task)
        item, form = items_in(run.table("dataset")[:1])[0], run.form
        cue, letters, _, before = form.questions(item)[0]
        asked = before + word_of(item) + cue
        rows.append((run.task, run.summary["demonstrations"], asked, form.answer(letters).strip()))
    return pd.DataFrame(rows, columns=["Task", "Few-shot examples", "Input", "Expected output"])


def outputs(runs: Sequence[Results]) -> pd.DataFrame:
    rows = [
        (
            run.model,
            run.task,
            " ".join([row.word, getattr(row, "question", "")]).strip(),
            visible(row.output),
            "yes" if row.correct else "no",
        )
        for run in runs
        if run.has("spelling")
        for row in run.table("spelling").head(_EXAMPLES).itertuples()
    ]
    return pd.DataFrame(rows, columns=["Model", "Task", "Word", "Output", "Right"])


def _layer(jump: Gain | None) -> str:
    if jump is None:
        return _MISSING
    return (
        Estimate(jump["layer"], *jump["layer_interval"]).format("d")
        if jump["clear"]
        else "none clear"
    )


def headlines(runs: Sequence[Results]) -> pd.DataFrame:
    rows = []
    for run in (run for run in runs if run.summary["stages"]):
        summary = run.summary
        row = {"Model": run.model, "Task": run.task, "Layers": run.depth}
        row |= {"Words right": _MISSING, "Breakthrough": _layer(summary["largest_gain"])}
        row["Attention peak"] = _MISSING
        if (right := summary["spelling_accuracy"]) is not None:
            row["Words right"] = Estimate(right, *summary["spelling_interval"]).format(".1%")
        if (peak := summary["attention_peak_layer"]) is not None:
            row["Attention peak"] = Estimate(peak, *summary["attention_peak_interval"]).format("d")
        row["Word read (blocking)"] = _layer(summary.get("reading_when_blocked"))
        row["Word read (swapping)"] = _layer(summary.get("reading_when_swapped"))
        row["Reading heads"] = _MISSING
        if run.has("heads"):
            found = summary["reading_heads"]
            row["Reading heads"] = name_heads(found["heads"]) if found else "none clear"
        for column, stage, table_name in _HEADLINE_SAMPLES:
            if run.has(stage) and not has_enough_words(run, table_name):
                row[column] = _TOO_FEW
        if not run.applies("attention"):
            row["Attention peak"] = row["Reading heads"] = _NO_MEANING
        if not run.applies("blocking"):
            row["Word read (blocking)"] = _NO_MEANING
        rows.append(row)
    return pd.DataFrame(rows)


def list_probe_steps(runs: Sequence[Results]) -> pd.DataFrame:
    rows = [
        (run.model, run.task, position, layer, *(round(100 * number, 1) for number in gain))
        for run in runs
        for position, steps in run.probe_steps.items()
        for layer, gain in steps.items()
    ]
    return pd.DataFrame(rows, columns=["Model", "Task", "Position", "Layer", "Gain", "Low", "High"])


def mistake_kinds(runs: Sequence[Results]) -> pd.DataFrame:
    rows = [
        (run.model, run.task, row.kind, row.count, row.share, row.low, row.high)
        for run in filter(mistakes.can_sort, runs)
        for row in mistakes.shares(run).round(4).itertuples()
    ]
    return pd.DataFrame(rows, columns=["Model", "Task", "Kind", "Count", "Share", "Low", "High"])


def groups(runs: Sequence[Results], groupings: Iterable[str]) -> pd.DataFrame:
    rows = []
    for by, run in product(groupings, runs):
        for group in breakdown.groups(run, by) if run.summary["stages"] else ():
            of_words = by != breakdown.PLACE
            cells = [  # each with its stage, and whether it has a meaning
                (group.right and group.right.format(".1%"), "spelling", of_words),
                (group.forced and group.forced.format(".1%"), "spelling", True),
                (group.jump and _layer(describe_jump(group.jump)), "probes", True),
                (
                    group.attention_peak and group.attention_peak.format(".0f"),
                    "attention",
                    of_words and run.applies("attention"),
                ),
                (
                    group.reading and _layer(describe_jump(group.reading)),
                    "causal",
                    run.applies("blocking"),
                ),
            ]
            texts = [
                text or (_MISSING if not run.has(stage) else _TOO_FEW if meant else _NO_MEANING)
                for text, stage, meant in cells
            ]
            rows.append((run.model, run.task, by, group.name, group.words, *texts))
    columns = ["Model", "Task", "By", "Group", "Words in the dataset", "Words right"]
    columns += ["Letters right (forced)", "Breakthrough", "Attention peak", "Word read (blocking)"]
    return pd.DataFrame(rows, columns=columns)


def _comparable(run: Results) -> dict[str, str]:
    summary = run.summary
    ours = {"Eligible tokens": f"{summary['eligible_words']:,} of {summary['vocabulary']:,}"}
    if run.has("spelling"):
        scores = accuracy(run.spelled(), ["position"]).set_index("position").accuracy
        names = {0: "Whole word right", 1: "First character right", 5: "Fifth character right"}
        ours |= {name: f"{scores[n]:.2%}" for n, name in names.items() if n in scores}
    if run.has("probes"):
        layer = summary["breakthrough_layer"]
        ours["Breakthrough depth"] = f"{layer / run.depth:.2f}" if layer else "none clear"
        if len(first := run.get_embedding_words().query("position == 1")):
            ours["Embedding probe at N = 1"] = f"{first.correct.mean():.1%}"
        if summary["attention_peak_layer"]:
            both = f"{summary['attention_peak_layer']} and {layer or 'none clear'}"
            ours["Attention peak and breakthrough"] = both
    return ours


def published(runs: Sequence[Results]) -> pd.DataFrame:
    rows = []
    for run in with_separator(runs, " ").values():
        if theirs := PUBLISHED.get(run.settings["model"]["source"].lower()):
            ours = _comparable(run)
            rows += [(run.model, what, theirs[what], ours.get(what, _MISSING)) for what in theirs]
    return pd.DataFrame(rows, columns=["Model", "Quantity", "Published", "This study"])


MAKE: dict[str, Callable[[Sequence[Results]], pd.DataFrame]] = {
    "findings": findings,
    "dataset": dataset,
    "prompts": prompts,
    "outputs": outputs,
    "headlines": headlines,
    "published": published,
    "steps": list_probe_steps,
    "mistakes": mistake_kinds,
}

"""Sentences computed from the results."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import pandas as pd

from spellscope.analysis import mistakes
from spellscope.analysis.compounding import compute_slopes, describe_compounding
from spellscope.analysis.damage import (
    estimate_accuracy_changes,
    estimate_loss_changes,
    telling_size,
)
from spellscope.analysis.evidence import (
    Undecidable,
    count_attributed_words,
    has_enough_words,
    read_unconverged,
    too_few_for_a_breakthrough,
)
from spellscope.analysis.intervals import MIN_WORDS, Estimate
from spellscope.analysis.readers import too_few_for_heads
from spellscope.analysis.results import Results

_CANNOT_SPELL = 0.01
_LARGE_GAP = 0.2
_NAMED_HEADS = 8


def describe(run: Results) -> str:
    """What one model did, to follow its name."""
    return " ".join(_sentences(run)) or "has only its dataset in this study."


def headlines(runs: Sequence[Results]) -> list[str]:
    """What the terminal shows at the end."""
    return [
        f"{run.label} ({run.task_label}) {describe(run)}" for run in runs if run.summary["stages"]
    ]


def same_weights(runs: Sequence[Results]) -> list[str]:
    """A sentence for each set of steps of a series that are one and the same model."""
    steps: dict[tuple[str, str], dict[str, None]] = {}
    for run in runs:
        if run.settings["model"]["checkpoints"] and (digest := run.summary.get("weights_digest")):
            steps.setdefault((run.summary["series"], digest), {})[run.model] = None
    return [
        f"{' and '.join(names)} have the same weights, so they cannot differ in any result."
        for names in steps.values()
        if len(names) > 1
    ]


def name_heads(heads: Sequence[Sequence[int]]) -> str:
    names = ", ".join(f"L{layer}H{head}" for layer, head in heads[:_NAMED_HEADS])
    return f"{names} and {len(heads) - _NAMED_HEADS} more" if len(heads) > _NAMED_HEADS else names


def cautions(runs: Sequence[Results]) -> list[str]:
    """Where a number deserves less trust than it seems to."""
    found = same_weights(runs)
    for run in runs:
        where = f"{run.model}, task {run.task}:"
        if share := run.summary.get("probes_at_limit"):
            found.append(f"{where} {share:.0%} of the probes hit probes.max_epochs.")
        if too_few_for_a_breakthrough(run):
            words = run.summary["used_words"]
            found.append(f"{where} {words:,} words are too few to find a breakthrough.")
        if run.has("heads") and not run.summary["stage_notes"]["heads"]["held_out"]:
            found.append(f"{where} heads were knocked out on the very words that chose them.")
        found += [f"{where} {warning}" for warning in _describe_convergence(run)]
        if run.has("causal") and "keys" not in run.summary:
            found.append(
                f"{where} spellscope 0.1.0 swapped in donors that start with other letters."
            )
        if run.has("spelling") and not run.form.spells:
            answers = run.table("spelling")
            if (share := (answers.correct & (answers.output != answers.answer)).mean()) > 0.05:
                found.append(
                    f"{where} {share:.0%} of the answers are right but for their case. The other "
                    "stages measure the answer as the demonstrations write it."
                )
    return found


def _name_layers(layers: Iterable[int]) -> str:
    numbers = sorted(set(layers))
    return f"layer{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _describe_convergence(run: Results) -> Iterator[str]:
    cells = read_unconverged(run)
    if cells.excluded.any():
        yield (
            f"{cells.excluded.sum():,} integrals, in {_name_layers(cells.layer)}, cannot converge. "
            "They have no scores and enter no ranking; completeness.parquet counts them."
        )
    elif len(cells):
        hint = "Set neurons.tolerance above 0"
        if run.settings["model"]["dtype"] == "bfloat16":
            hint += " and dtype to auto"
        yield (
            f"the sum over {run.settings['neurons']['steps']} steps did not converge for "
            f"{cells.unconverged.sum():,} integrals, in {_name_layers(cells.layer)}. {hint} to "
            "refine them."
        )
    elif (gap := run.summary.get("completeness_gap", 0)) > _LARGE_GAP and (
        "unconverged_layers" not in run.summary
    ):
        layer = run.table("completeness").groupby("layer").gap.sum().idxmax()
        yield (
            f"these attributions were stored without refinement, and miss the exact integral's sum "
            f"by {gap:.0%}, most of all in layer {layer}. Run the study again."
        )


def _about_heads(run: Results) -> Iterator[str]:
    if too_few_for_heads(run):
        yield "Too few words were held out to name the heads that read them."
        return
    if (found := run.summary["reading_heads"]) is None:
        yield "Hiding the word from its heads does no clear harm."
        return
    count, knockouts = len(found["heads"]), run.table("head_knockouts")
    effects = {
        row.set: Estimate(row.effect, row.effect_low, row.effect_high).format("+z.1f")
        for row in knockouts[(knockouts["size"] == count) | (knockouts.set == "all")].itertuples()
    }
    heads = "one head" if count == 1 else f"{count} heads"
    random = f", from as many random heads by {effects['random']}" if "random" in effects else ""
    yield (
        f"Hiding the word from {heads} ({name_heads(found['heads'])}) changes its letters' "
        f"log-probability by {effects['top']} nats{random}, and from all heads by {effects['all']}."
    )


def _about_ablation(run: Results) -> Iterator[str]:
    accuracy, loss = estimate_accuracy_changes(run), estimate_loss_changes(run)
    if not accuracy or count_attributed_words(run) < MIN_WORDS:
        yield "Too few words were attributed or ablated to say what the top neurons do."
        return
    curve = run.table("ablation_curve")
    size = curve["size"].max()
    top, control = (
        Estimate(*(100 * number for number in accuracy[kind])).format("+z.0f")
        for kind in ("top", "as active")
    )
    yield (
        f"Zeroing a position's top {size} neurons changes letter accuracy by {top} points, and "
        f"zeroing others that are as active by {control}."
    )
    if loss:
        top, control = (loss[kind].format("+z.2f") for kind in ("top", "as active"))
        yield f"The loss on ordinary text changes by {top} and {control} nats."
    if curve.accuracy[curve.neurons == "none"].any() and telling_size(curve) != size:
        yield "Every such top set takes accuracy to the floor."


def _describe_steps(run: Results) -> Iterator[str]:
    """List the steps, unless there are none besides the breakthrough."""
    layers = {layer for steps in run.probe_steps.values() for layer in steps}
    if layers - {run.summary["breakthrough_layer"]}:
        clauses = [
            _name_layers(steps) + f" for N = {position}" * run.form.spells
            for position, steps in run.probe_steps.items()
            if steps
        ]
        yield f"Its probes gain clearly at {'; '.join(clauses)}."


def count_words(dataset: pd.DataFrame) -> str:
    """How many words are used, and why the others are not."""
    text = f"{len(dataset):,} eligible words, {dataset.used.sum():,} used"
    dropped = dataset.attrs.get("dropped", {})
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    return f"{text}. Dropped: {reasons}" if dropped else text


def _sentences(run: Results) -> Iterator[str]:
    summary = run.summary
    if (right := summary["spelling_accuracy"]) is not None:
        count = len(run.table("spelling"))
        if not run.form.spells:
            yield f"answers {right:.1%} of {count:,} questions rightly."
            answer, floor = summary["majority_answer"], summary["majority_floor"]
            yield f"Always answering “{answer}” gets {floor:.1%}."
        elif right < _CANNOT_SPELL:
            yield f"cannot spell whole words in this task: {right:.1%} of {count:,} are right."
        else:
            yield f"gets {right:.1%} of {count:,} words exactly right."
        if right < 1 and mistakes.can_sort(run):
            shares = mistakes.shares(run)
            about_format = shares.share[shares.kind.isin(mistakes.ABOUT_FORMAT)].sum() / (1 - right)
            copied = shares.share[shares.kind == mistakes.COPIED].sum() / (1 - right)
            copies = f", and {copied:.0%} copy a demonstration" if copied else ""
            yield f"{about_format:.0%} of its wrong answers are in the wrong format{copies}."
        with suppress(Undecidable):
            if compounding := describe_compounding(compute_slopes(run)):
                yield f"Its accuracy falls with position, but {compounding}."
    elif run.summary["stages"]:
        yield "was not asked to spell freely."
    if (jump := summary["largest_gain"]) and has_enough_words(run, "probe_words"):
        gain, where = f"{100 * jump['gain']:.1f} points", f"layer {jump['layer']} of {run.depth}"
        if jump["clear"]:
            what = "later letters" if run.form.spells else "the answer"
            yield f"Its breakthrough is at {where}, where probes for {what} gain {gain}."
        else:
            yield f"It has no clear breakthrough: its largest gain is only {gain}, at {where}."
    yield from _describe_steps(run)
    if run.has("attention") and has_enough_words(run, "attention_words"):
        yield f"Attention to the word peaks at layer {summary['attention_peak_layer']}."
    reading = summary.get("reading_when_blocked")
    if reading and reading["clear"] and has_enough_words(run, "causal_words"):
        yield f"Blocking attention shows that layer {reading['layer']} gains most from seeing it."
    if run.has("heads") and run.applies("attention"):
        yield from _about_heads(run)
    if run.has("neurons"):
        counts = summary["knowledge_neurons"]
        if (word_count := count_attributed_words(run)) < MIN_WORDS:
            yield f"{word_count} attributed words are too few to count its knowledge neurons."
        elif any(counts.values()):
            numbers, positions = ", ".join(map(str, counts.values())), ", ".join(counts)
            yield f"Its knowledge neurons number {numbers} for N = {positions}."
        else:
            yield "It has no knowledge neurons."
        if run.shape and any(units.kind == "mixer" for units in run.shape.units):
            yield "In blocks without an FFN, a neuron is an input of the mixer's output projection."
    if run.has("ablation_curve"):
        yield from _about_ablation(run)


def samples(runs: Sequence[Results]) -> list[tuple[str, str, str]]:
    """What was measured, how this study did it, and how the paper did."""
    found: dict[tuple[str, str], dict[str, None]] = {}

    def add(what: str, paper: str, ours: object) -> None:
        found.setdefault((what, paper), {})[f"{ours:,}" if isinstance(ours, int) else str(ours)] = (
            None
        )

    for run in runs:
        everything, settings = "the whole dataset", run.settings
        add(
            "Words used",
            everything,
            f"{run.summary['used_words']:,} of {run.summary['eligible_words']:,}",
        )
        if run.has("spelling"):
            add("Words spelled", everything, len(run.table("spelling")))
        if run.has("probes"):
            probes = settings["probes"]
            add(
                "Words for the embedding probe",
                everything,
                run.get_embedding_words().word.nunique(),
            )
            add("Probe folds", "10", probes["folds"])
            stop = "{patience} epochs without the loss falling by {min_improvement}".format(
                **probes
            )
            add("Probes stop after", "not stated", stop)
        if run.has("neurons"):
            notes = run.summary["stage_notes"]["neurons"]
            add("Words attributed", "1,000", notes["words"])
            steps = "{steps_evaluated:.1f} on average (steps {steps}, tolerance {tolerance})"
            add("Integration steps evaluated", "20", steps.format(**notes))
            if (gap := run.summary.get("completeness_gap")) is not None:
                add("Completeness gap of the integral", "not stated", f"{gap:.1%}")
        if run.has("ablation"):
            unseen = (
                "held out" if run.summary["stage_notes"]["ablation"]["held_out"] else "not held out"
            )
            add(
                "Words under ablation",
                "not stated",
                f"{run.table('ablation').words.max():,}, {unseen}",
            )
            add("Neurons ablated", "100", settings["ablation"]["neurons"])
        if run.has("attention") and run.applies("attention"):
            add("Words for attention", "1,000", run.table("attention_words").word.nunique())
        if run.has("heads"):
            ranked = run.summary["stage_notes"]["heads"]["words"]
            hidden = run.table("head_knockout_words").word.nunique()
            add("Words for the heads", "not done", f"{ranked:,} to rank, {hidden:,} to knock out")
        if run.has("lens"):
            add(
                "Words for the lens",
                "not done",
                int(run.table("lens").words.to_numpy().max(initial=0)),
            )
        if run.has("causal"):
            add("Words for the causal tests", "not done", run.table("causal_words").word.nunique())
    return [(what, "; ".join(ours), paper) for (what, paper), ours in found.items()]

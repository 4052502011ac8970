"""The numbers at the top of `summary.json`."""

from spellscope.analysis.breakthrough import Jump, largest_jump, peak_layers
from spellscope.analysis.evidence import has_enough_words, read_unconverged
from spellscope.analysis.intervals import Estimate, accuracy
from spellscope.analysis.readers import reading_heads
from spellscope.analysis.results import Results
from spellscope.analysis.summary import Gain, Headlines
from spellscope.analysis.tables import WHOLE_WORD


def describe_jump(jump: Jump | None) -> Gain | None:
    if jump is None:
        return None
    layer = Estimate.of(jump.layers)
    return {
        "clear": jump.clear,
        "layer": int(layer.value),
        "layer_interval": [int(layer.low), int(layer.high)],
        "gain": jump.gain.value,
        "gain_interval": [jump.gain.low, jump.gain.high],
    }


def headline_numbers(results: Results) -> Headlines:
    dataset = results.table("dataset")
    numbers: Headlines = {
        "vocabulary": dataset.attrs["vocabulary"],
        "eligible_words": len(dataset),
        "used_words": int(dataset.used.sum()),
        "spelling_accuracy": None,
        "breakthrough_layer": results.jump.layer if results.jump else None,
        "largest_gain": describe_jump(results.jump),
        "attention_peak_layer": None,
    }
    if results.probe_curve is not None:
        numbers["largest_gain_without_floor"] = describe_jump(largest_jump(results.probe_curve))
    if not results.form.spells:
        answers = dataset.answer[dataset.used].value_counts(normalize=True)
        numbers["majority_answer"], numbers["majority_floor"] = answers.index[0], answers.iloc[0]
    if results.has("spelling"):
        free, forced = (
            accuracy(results.spelled(column), ["position"]).set_index("position")
            for column in ("free", "forced")
        )
        numbers["free_accuracy"] = free.drop(WHOLE_WORD).to_dict("index")
        numbers["forced_accuracy"] = forced.drop(WHOLE_WORD).to_dict("index")
        whole = free.loc[WHOLE_WORD]
        numbers["spelling_accuracy"] = whole.accuracy
        numbers["spelling_interval"] = [whole.low, whole.high]
    if results.has("attention") and has_enough_words(results, "attention_words"):
        peak = Estimate.of(peak_layers(results.attention_curve))
        numbers["attention_peak_layer"] = int(peak.value)
        numbers["attention_peak_interval"] = [int(peak.low), int(peak.high)]
    if results.has("neurons"):
        neurons = results.table("neurons", columns=["position", "is_knowledge"])
        numbers["knowledge_neurons"] = neurons.groupby("position").is_knowledge.sum().to_dict()
        gaps = results.table("completeness")
        numbers["completeness_gap"] = float(
            gaps.gap.sum() / max(gaps.absolute_change.sum(), 1e-300)
        )
        numbers["unconverged_layers"] = sorted(set(read_unconverged(results).layer))
    if results.has("probes"):
        numbers["probe_steps"] = {str(n): list(steps) for n, steps in results.probe_steps.items()}
        limit = results.settings["probes"]["max_epochs"]
        numbers["probes_at_limit"] = float((results.table("probes").epochs >= limit).mean())
    if results.has("heads"):
        numbers["reading_heads"] = reading_heads(results)
    if results.has("causal"):
        numbers["reading_when_blocked"] = describe_jump(results.reading("blocked"))
        numbers["reading_when_swapped"] = describe_jump(results.reading("own"))
    return numbers

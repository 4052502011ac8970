"""What each rule's result depends on. A hash of that is the key in the paths of its files.

Raise a step's version whenever a change alters what it writes. What reads from it follows.
"""

from typing import Literal, NamedTuple


class Step(NamedTuple):
    version: int
    # login: the submitting host. model: on GPUs, with the weights loaded.
    runs_on: Literal["login", "cpu", "gpu", "model"]
    reads: str = ""  # other steps, whose keys its own covers
    # Config keys, or subjects of `Run.settings`. The job can see no other part of the config.
    settings: str = ""
    files: str = ""
    stage: str = ""  # set on a step whose files are published in results/
    layers: Literal["blocks", "all", "ends"] | None = None  # those that its tiles divide
    code: str = ""  # folders of this package whose source counts as its version
    only_if: str = ""  # a config key that switches it off


_TILE, _POSITIONS = "L{layers}_N{positions}", "N{positions}"


def _gather(reads: str, stage: str, tables: str, settings: str = "", only_if: str = "") -> Step:
    files = " ".join(f"{name}.parquet" for name in tables.split())
    return Step(1, "cpu", reads, f"positions {settings}", files, stage, None, "analysis", only_if)


# fmt: off
STEPS: dict[str, Step] = {
    "check_model": Step(2, "login", "", "tokenizer weights", "anatomy.json"),
    "fetch_weights": Step(2, "login", "check_model", "", "weights.json"),
    "build_dataset": Step(3, "login", "", "tokenizer words prompt seed", "dataset.parquet dropped.csv", "dataset"),
    "check_task": Step(3, "login", "build_dataset check_model", "", "check.json"),
    "try_model": Step(1, "model", "build_dataset", "weights", "trial.json"),

    "spell_words": Step(2, "model", "try_model", "spelling", "spelling.parquet", "spelling"),

    "extract_states": Step(2, "model", "try_model", "", f"{_TILE}.safetensors", layers="all"),
    "train_probes": Step(3, "gpu", "extract_states", "probes", f"{_TILE}.parquet", layers="all"),
    "train_controls": Step(3, "gpu", "extract_states", "probes", f"{_TILE}.parquet", layers="ends"),
    "gather_probes": _gather("train_probes", "probes", "probes probe_words"),
    "gather_controls": _gather("train_controls", "probes", "probe_controls probe_control_words", only_if="probes.controls"),
    "probe_embeddings": Step(1, "model", "try_model", "probes", f"{_POSITIONS}.parquet"),
    "gather_embeddings": _gather("probe_embeddings", "probes", "embedding_probes embedding_probe_words"),

    # No rule: attributed words, which every sample and dataset of the task can reuse.
    "chunks": Step(3, "model", "", "tokenizer weights prompt neurons.steps neurons.tolerance"),
    "attribute_neurons": Step(3, "model", "try_model chunks", "neurons.words", f"{_TILE}.safetensors", layers="blocks"),
    "rank_neurons": Step(1, "cpu", "attribute_neurons", "neurons.top_fraction", f"{_POSITIONS}.safetensors", code="analysis"),
    "gather_neurons": _gather("rank_neurons", "neurons", "neurons alphabet_neurons neuron_resamples expert_routing neuron_words completeness", "neurons"),

    "ablate_neurons": Step(4, "model", "attribute_neurons", "ablation", f"{_POSITIONS}.parquet"),
    "gather_ablation": _gather("ablate_neurons", "ablation", "ablation ablation_controls ablation_words ablation_curve ablation_curve_words ablation_texts"),

    "weigh_attention": Step(2, "model", "try_model", "attention", "attention.parquet attention_words.parquet", "attention"),

    "weigh_heads": Step(1, "model", "try_model", "heads", "heads.parquet head_words.parquet head_knockouts.parquet head_knockout_words.parquet", "heads"),

    "read_lens": Step(2, "model", "try_model", "lens", f"{_POSITIONS}.parquet"),
    "gather_lens": _gather("read_lens", "lens", "lens"),

    "intervene": Step(2, "model", "try_model", "causal", f"{_TILE}.parquet", layers="blocks"),
    "gather_causal": _gather("intervene", "causal", "causal causal_words"),

    # These two read every table of their run, or of the study.
    "summarize": Step(2, "cpu", "", "record", "summary.json", code="analysis"),
    "draw_report": Step(2, "cpu", "", "report", code="analysis report"),
}
# fmt: on

# Steps that only let others start. No result depends on them, so no other key covers them.
GATES = ("check_model", "check_task", "fetch_weights")
STAGES = tuple(dict.fromkeys(s.stage for s in STEPS.values() if s.stage not in ("", "dataset")))

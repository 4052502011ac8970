rule ablate_neurons:
    """Spelling with each position's top neurons zeroed, and with random ones."""
    input:
        **MODEL,
        attributions=tiles_of("attribute_neurons"),
    output:
        tile="work/{model}/{task}/ablate_neurons-{key}/N{positions}.parquet",
    log:
        "logs/ablate_neurons/{model}/{task}/{key}_N{positions}.log",
    benchmark:
        "logs/ablate_neurons/{model}/{task}/{key}_N{positions}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/ablate_neurons.py"


rule gather_ablation:
    """Accuracy under ablation, beside the baseline."""
    input:
        tiles=tiles_of("ablate_neurons"),
        check=made_by("check_task"),
    output:
        ablation="work/{model}/{task}/gather_ablation-{key}/ablation.parquet",
        ablation_controls="work/{model}/{task}/gather_ablation-{key}/ablation_controls.parquet",
        ablation_words="work/{model}/{task}/gather_ablation-{key}/ablation_words.parquet",
        ablation_curve="work/{model}/{task}/gather_ablation-{key}/ablation_curve.parquet",
        ablation_curve_words="work/{model}/{task}/gather_ablation-{key}/ablation_curve_words.parquet",
        ablation_texts="work/{model}/{task}/gather_ablation-{key}/ablation_texts.parquet",
    log:
        "logs/gather_ablation/{model}/{task}/{key}.log",
    benchmark:
        "logs/gather_ablation/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/gather_ablation.py"

rule attribute_neurons:
    """Integrated gradients for a tile, saved in chunks of words as it goes."""
    input:
        **MODEL,
    output:
        tile="work/{model}/{task}/attribute_neurons-{key}/L{layers}_N{positions}.safetensors",
    log:
        "logs/attribute_neurons/{model}/{task}/{key}_L{layers}_N{positions}.log",
    benchmark:
        "logs/attribute_neurons/{model}/{task}/{key}_L{layers}_N{positions}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/attribute_neurons.py"


rule rank_neurons:
    """Each word's top neurons across all layers."""
    input:
        tiles=tiles_of("attribute_neurons"),
        check=made_by("check_task"),
    output:
        tile="work/{model}/{task}/rank_neurons-{key}/N{positions}.safetensors",
    log:
        "logs/rank_neurons/{model}/{task}/{key}_N{positions}.log",
    benchmark:
        "logs/rank_neurons/{model}/{task}/{key}_N{positions}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/rank_neurons.py"


rule gather_neurons:
    """Knowledge neurons by position and by letter."""
    input:
        tiles=tiles_of("rank_neurons"),
        check=made_by("check_task"),
    output:
        neurons="work/{model}/{task}/gather_neurons-{key}/neurons.parquet",
        alphabet_neurons="work/{model}/{task}/gather_neurons-{key}/alphabet_neurons.parquet",
        neuron_resamples="work/{model}/{task}/gather_neurons-{key}/neuron_resamples.parquet",
        expert_routing="work/{model}/{task}/gather_neurons-{key}/expert_routing.parquet",
        neuron_words="work/{model}/{task}/gather_neurons-{key}/neuron_words.parquet",
        completeness="work/{model}/{task}/gather_neurons-{key}/completeness.parquet",
    log:
        "logs/gather_neurons/{model}/{task}/{key}.log",
    benchmark:
        "logs/gather_neurons/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/gather_neurons.py"

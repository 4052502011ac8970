rule extract_states:
    """The hidden states of a tile. They are large, and go once their probes are trained."""
    input:
        **MODEL,
    output:
        states=temp("work/{model}/{task}/extract_states-{key}/L{layers}_N{positions}.safetensors"),
    log:
        "logs/extract_states/{model}/{task}/{key}_L{layers}_N{positions}.log",
    benchmark:
        "logs/extract_states/{model}/{task}/{key}_L{layers}_N{positions}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/extract_states.py"


rule train_probes:
    """Cross-validated probes for each cell of a tile."""
    input:
        states=made_by("extract_states"),
        dataset=made_by("build_dataset"),
        check=made_by("check_task"),
    output:
        tile="work/{model}/{task}/train_probes-{key}/L{layers}_N{positions}.parquet",
    log:
        "logs/train_probes/{model}/{task}/{key}_L{layers}_N{positions}.log",
    benchmark:
        "logs/train_probes/{model}/{task}/{key}_L{layers}_N{positions}.tsv"
    priority: 1  # before more states are extracted
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/train_probes.py"


rule train_controls:
    """The controls of the embedding and the last layer, if the tile has them."""
    input:
        states=made_by("extract_states"),
        dataset=made_by("build_dataset"),
        check=made_by("check_task"),
    output:
        tile="work/{model}/{task}/train_controls-{key}/L{layers}_N{positions}.parquet",
    log:
        "logs/train_controls/{model}/{task}/{key}_L{layers}_N{positions}.log",
    benchmark:
        "logs/train_controls/{model}/{task}/{key}_L{layers}_N{positions}.tsv"
    priority: 1
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/train_controls.py"


rule gather_probes:
    """Probe accuracy by layer, position and fold."""
    input:
        tiles=tiles_of("train_probes"),
        check=made_by("check_task"),
    output:
        probes="work/{model}/{task}/gather_probes-{key}/probes.parquet",
        probe_words="work/{model}/{task}/gather_probes-{key}/probe_words.parquet",
    log:
        "logs/gather_probes/{model}/{task}/{key}.log",
    benchmark:
        "logs/gather_probes/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/gather_probes.py"


rule gather_controls:
    """The same for the controls."""
    input:
        tiles=tiles_of("train_controls"),
        check=made_by("check_task"),
    output:
        probe_controls="work/{model}/{task}/gather_controls-{key}/probe_controls.parquet",
        probe_control_words="work/{model}/{task}/gather_controls-{key}/probe_control_words.parquet",
    log:
        "logs/gather_controls/{model}/{task}/{key}.log",
    benchmark:
        "logs/gather_controls/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/gather_controls.py"


rule probe_embeddings:
    """Probes on the embedding of every eligible word, which needs no forward pass."""
    input:
        **MODEL,
        dropped=lambda wildcards: tiles_of("build_dataset")(wildcards)[1:],
    output:
        tile="work/{model}/{task}/probe_embeddings-{key}/N{positions}.parquet",
    log:
        "logs/probe_embeddings/{model}/{task}/{key}_N{positions}.log",
    benchmark:
        "logs/probe_embeddings/{model}/{task}/{key}_N{positions}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/probe_embeddings.py"


rule gather_embeddings:
    """The embedding probe's accuracy by position, beside the majority letter's."""
    input:
        tiles=tiles_of("probe_embeddings"),
        check=made_by("check_task"),
    output:
        embedding_probes="work/{model}/{task}/gather_embeddings-{key}/embedding_probes.parquet",
        embedding_probe_words="work/{model}/{task}/gather_embeddings-{key}/embedding_probe_words.parquet",
    log:
        "logs/gather_embeddings/{model}/{task}/{key}.log",
    benchmark:
        "logs/gather_embeddings/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/gather_embeddings.py"

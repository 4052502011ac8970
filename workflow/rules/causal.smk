rule intervene:
    """Hide or swap the word from each of a tile's layers on."""
    input:
        **MODEL,
    output:
        tile="work/{model}/{task}/intervene-{key}/L{layers}_N{positions}.parquet",
    log:
        "logs/intervene/{model}/{task}/{key}_L{layers}_N{positions}.log",
    benchmark:
        "logs/intervene/{model}/{task}/{key}_L{layers}_N{positions}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/intervene.py"


rule gather_causal:
    """Whose letter comes out, by layer and position."""
    input:
        tiles=tiles_of("intervene"),
        check=made_by("check_task"),
    output:
        causal="work/{model}/{task}/gather_causal-{key}/causal.parquet",
        causal_words="work/{model}/{task}/gather_causal-{key}/causal_words.parquet",
    log:
        "logs/gather_causal/{model}/{task}/{key}.log",
    benchmark:
        "logs/gather_causal/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/gather_causal.py"

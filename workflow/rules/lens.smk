rule read_lens:
    """The logit lens. It needs a whole pass however few layers it reads, so tiles have all."""
    input:
        **MODEL,
    output:
        tile="work/{model}/{task}/read_lens-{key}/N{positions}.parquet",
    log:
        "logs/read_lens/{model}/{task}/{key}_N{positions}.log",
    benchmark:
        "logs/read_lens/{model}/{task}/{key}_N{positions}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/read_lens.py"


rule gather_lens:
    """Lens accuracy by layer and position."""
    input:
        tiles=tiles_of("read_lens"),
        check=made_by("check_task"),
    output:
        lens="work/{model}/{task}/gather_lens-{key}/lens.parquet",
    log:
        "logs/gather_lens/{model}/{task}/{key}.log",
    benchmark:
        "logs/gather_lens/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/gather_lens.py"

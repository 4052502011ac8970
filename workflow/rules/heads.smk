rule weigh_heads:
    """Each head's attention to the word, and the effect of hiding the word from it."""
    input:
        **MODEL,
    output:
        heads="work/{model}/{task}/weigh_heads-{key}/heads.parquet",
        head_words="work/{model}/{task}/weigh_heads-{key}/head_words.parquet",
        head_knockouts="work/{model}/{task}/weigh_heads-{key}/head_knockouts.parquet",
        head_knockout_words="work/{model}/{task}/weigh_heads-{key}/head_knockout_words.parquet",
    log:
        "logs/weigh_heads/{model}/{task}/{key}.log",
    benchmark:
        "logs/weigh_heads/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/weigh_heads.py"

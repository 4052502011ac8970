rule weigh_attention:
    """Each layer's attention to the word."""
    input:
        **MODEL,
    output:
        attention="work/{model}/{task}/weigh_attention-{key}/attention.parquet",
        attention_words="work/{model}/{task}/weigh_attention-{key}/attention_words.parquet",
    log:
        "logs/weigh_attention/{model}/{task}/{key}.log",
    benchmark:
        "logs/weigh_attention/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/weigh_attention.py"

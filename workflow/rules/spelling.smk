rule spell_words:
    """Few-shot spelling, free and teacher-forced."""
    input:
        **MODEL,
    output:
        spelling="work/{model}/{task}/spell_words-{key}/spelling.parquet",
    log:
        "logs/spell_words/{model}/{task}/{key}.log",
    benchmark:
        "logs/spell_words/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/spell_words.py"

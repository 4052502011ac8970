rule check_model:
    """Refuse a model that cannot be measured, before its weights are fetched."""
    output:
        anatomy="work/{model}/check_model-{key}/anatomy.json",
    log:
        "logs/check_model/{model}/{key}.log",
    priority: 2  # bad input shows before any long job starts
    localrule: True
    conda:
        "../../envs/model.yaml"
    script:
        "../scripts/check_model.py"


rule fetch_weights:
    """Download the pinned weights into the Hugging Face cache."""
    input:
        anatomy=made_by("check_model"),
    output:
        listing="work/{model}/fetch_weights-{key}/weights.json",
    log:
        "logs/fetch_weights/{model}/{key}.log",
    localrule: True
    conda:
        "../../envs/tables.yaml"
    script:
        "../scripts/fetch_weights.py"


rule try_model:
    """Decide on the precision for all of a task's jobs, and run the self-check."""
    input:
        weights=made_by("fetch_weights"),
        dataset=made_by("build_dataset"),
        check=made_by("check_task"),
    output:
        trial="work/{model}/{task}/try_model-{key}/trial.json",
    log:
        "logs/try_model/{model}/{task}/{key}.log",
    benchmark:
        "logs/try_model/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/model.yaml"
    threads: heavy_threads
    resources:
        **REQUEST,
    script:
        "../scripts/try_model.py"

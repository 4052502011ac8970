rule build_dataset:
    """The eligible words, in the order of every sample."""
    output:
        dataset="work/{model}/{task}/build_dataset-{key}/dataset.parquet",
        dropped="work/{model}/{task}/build_dataset-{key}/dropped.csv",
    log:
        "logs/build_dataset/{model}/{task}/{key}.log",
    priority: 2  # bad input shows before any long job starts
    localrule: True
    conda:
        "../../envs/model.yaml"
    script:
        "../scripts/build_dataset.py"


rule check_task:
    """Align every word, and find the sizes that resources follow."""
    input:
        anatomy=made_by("check_model"),
        dataset=made_by("build_dataset"),
    output:
        check="work/{model}/{task}/check_task-{key}/check.json",
    log:
        "logs/check_task/{model}/{task}/{key}.log",
    priority: 2  # bad input shows before any long job starts
    localrule: True
    conda:
        "../../envs/model.yaml"
    script:
        "../scripts/check_task.py"

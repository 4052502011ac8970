rule check:
    """Whether each model is reachable and supported, and how it tokenizes each task."""
    input:
        checks=[str(resources.check_file(run)) for run in RUNS],
    log:
        "logs/check.log",
    localrule: True
    conda:
        "../../envs/tables.yaml"
    script:
        "../scripts/check.py"


rule plan:
    """The jobs, GPU requests, time and disk space that the study needs."""
    input:
        checks=[str(resources.check_file(run)) for run in RUNS],
    log:
        "logs/plan.log",
    localrule: True
    conda:
        "../../envs/tables.yaml"
    script:
        "../scripts/plan.py"


rule list_unneeded:
    """What this config no longer needs: `spellscope clean`."""
    log:
        "logs/list_unneeded.log",
    localrule: True
    conda:
        "../../envs/tables.yaml"
    params:
        delete=False,
    script:
        "../scripts/clean.py"


use rule list_unneeded as delete_unneeded with:
    params:
        delete=True,

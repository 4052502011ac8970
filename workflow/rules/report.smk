rule summarize:
    """A run's headline numbers and provenance."""
    input:
        tables=run_tables,
        trial=lambda wildcards: MODEL["trial"](wildcards) if job_of(wildcards).run.stages else [],
        check=made_by("check_task"),
    output:
        summary="work/{model}/{task}/summarize-{key}/summary.json",
    log:
        "logs/summarize/{model}/{task}/{key}.log",
    benchmark:
        "logs/summarize/{model}/{task}/{key}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/summarize.py"


rule draw_report:
    """The figures, tables and page. It reads keyed files, so it cannot mix settings."""
    input:
        tables=study_tables,
        check=made_by("check_task"),
    output:
        files=[f"work/draw_report-{{key}}/{name}" for name in publish.report_names(STUDY)],
        headlines="work/draw_report-{key}/headlines.txt",
    log:
        "logs/draw_report/{key}.log",
    benchmark:
        "logs/draw_report/{key}.tsv"
    conda:
        "../../envs/tables.yaml"
    resources:
        **REQUEST,
    script:
        "../scripts/draw_report.py"

rule publish_table:
    """Copy a keyed file to its plain name."""
    input:
        unpack(original),
    output:
        plain="results/{model}/{task}/{name}",
    log:
        "logs/publish_table/{model}/{task}/{name}.log",
    wildcard_constraints:
        name=r"\w+\.\w+",
    localrule: True
    conda:
        "../../envs/tables.yaml"
    params:
        partial=lambda _, output: Path(output.plain).with_name(
            f".{Path(output.plain).name}.partial"
        ),
    shell:
        "cp {input.keyed:q} {params.partial:q} && mv {params.partial:q} {output.plain:q}"


rule publish_report:
    """Copy the report to results/, and withdraw what the study no longer has."""
    input:
        drawn=list(map(str, REPORT.values())),
        described=published(),
        reminder=report_reminder,
    output:
        plain=[
            (
                report(str(path), category=path.parent.name)
                if path.suffix in (".pdf", ".html")
                else str(path)
            )
            for path in REPORT
        ],
    log:
        "logs/publish_report.log",
    localrule: True
    conda:
        "../../envs/tables.yaml"
    script:
        "../scripts/publish_report.py"


# A target for each stage: `snakemake probes`.
for stage in ("dataset", *STAGES):

    rule:
        name:
            stage
        input:
            published(stage),


rule summaries:
    """Every measurement, without the report."""
    input:
        published(),

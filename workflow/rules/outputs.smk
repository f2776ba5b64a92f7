rule report:
    input:
        rig.results_of(),
    output:
        rig.stamp("report"),
    localrule: True
    threads: rig.threads
    params:
        command=rig.command("report"),
    message:
        "Writing the report"
    shell:
        "{params.command} {output:q}"


# For a rule of the user's that reads summary.csv.
rule torchrig_summary:
    input:
        rules.report.output,
        rig.stamp("changed"),
    output:
        rig.summary_file,
    localrule: True
    params:
        command=rig.command("summary"),
    shell:
        "{params.command}"


rule paper:
    input:
        rig.results_of(),
    localrule: True
    threads: rig.threads
    params:
        command=rig.command("paper"),
    message:
        "Writing the paper files"
    shell:
        "{params.command}"


rule archive:
    input:
        rig.archive_needs,
    localrule: True
    threads: rig.threads
    params:
        command=rig.command("archive"),
    message:
        "Writing the archive"
    shell:
        "{params.command}"

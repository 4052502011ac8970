usage:
  mandatory-flags:
    desc: Install the spellscope package beside Snakemake first. Settings are in the files' paths, so only times should trigger a rerun.
    flags: --rerun-triggers mtime
  software-stack-deployment:
    conda: true
    apptainer: false
    apptainer+conda: false
  report: true

# Snakemake applies this to every run of the workflow, with or without --profile.

# Settings are in the files' paths, so the other triggers would only rerun jobs for nothing.
rerun-triggers: mtime
# Files are written whole or not at all.
ignore-incomplete: true
keep-going: true
scheduler: greedy
# The workflow takes a lock of its own, which a kill releases.
nolock: true

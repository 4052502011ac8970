# Partition, account and GPU type go under `cluster:` in the study's config.
executor: slurm
jobs: 64
local-cores: 4
max-threads: 4 # CPUs for each GPU job
retries: 2 # each doubles the memory and time
latency-wait: 60

# With sacct, the default, a cancelled job hangs a workflow that loads this one as a module.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 10
seconds-between-status-checks: 10
# A new run knows the jobs of a killed one by this prefix.
slurm-jobname-prefix: spellscope

# A study sized for a laptop. A file given with --configfile overrides only the keys it names.
# config/README.md describes every key.
models:
  - name: smollm2-360m
    source: HuggingFaceTB/SmolLM2-360M
    revision: main
    dtype: auto
    layers: 32
tasks:
  - {name: space, separator: " "}
  - {name: slash, separator: "/", stages: [spelling, probes]}
positions: [1, 2, 3, 4, 5]
seed: 0

dataset: {min_length: 5, max_words: 1500, words_file: null}
spelling: {words: 120}
probes: {folds: 3, patience: 3, min_improvement: 0.01}
neurons: {words: 24, steps: 20, tolerance: 0.04}
ablation: {words: 60, control_seeds: 1}
attention: {words: 300}
heads: {words: 30}
lens: {words: 40}
causal: {words: 20}

jobs: {layers_per_job: null, positions_per_job: 5, words_per_chunk: 8}

# For --profile profiles/slurm. null leaves the choice to SLURM.
cluster:
  account: null
  partition: null # for light jobs
  gpu_partition: null
  gpu_type: null # such as a100

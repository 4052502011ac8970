# The paper's four models at the paper's sizes, with every step of the attribution evaluated.
# LLaMA3 and Gemma are gated: accept their licences, then run `hf auth login`.
models:
  - {name: llama3-8b, source: meta-llama/Meta-Llama-3-8B, layers: 32}
  - {name: gemma-7b, source: google/gemma-7b, layers: 28}
  - {name: qwen2.5-7b, source: Qwen/Qwen2.5-7B, layers: 28}
  - {name: amber, source: LLM360/Amber, layers: 32}
tasks:
  - {name: space, separator: " "}
  - {name: slash, separator: "/", stages: [spelling, probes]}
positions: [1, 2, 3, 4, 5]

dataset: {min_length: 5, max_words: null}
spelling: {words: null}
probes: {folds: 10, patience: 5, min_improvement: 0.001}
neurons: {words: 1000, steps: 20, tolerance: 0}
ablation: {words: null, control_seeds: 3}
attention: {words: 1000}
heads: {words: 200}
lens: {words: 1000}
causal: {words: 500}

jobs: {layers_per_job: 8, positions_per_job: 5, words_per_chunk: 50}

# What instruction tuning changes: the report compares the two models on the same words.
models:
  - {name: smollm2-360m, label: SmolLM2-360M, source: HuggingFaceTB/SmolLM2-360M}
  - {name: instruct, label: SmolLM2-360M-Instruct, source: HuggingFaceTB/SmolLM2-360M-Instruct}
tasks:
  - {name: space, stages: [spelling, probes, neurons, heads]}
report: {baseline: smollm2-360m}
spelling: {words: 400}
probes: {hidden: 256, batch_size: 256, learning_rate: 0.001}

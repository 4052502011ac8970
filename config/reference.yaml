# The study in docs/findings.md. GPT-2 is the model that cannot spell.
# Some samples are smaller than those of config.yaml, so that SmolLM3-3B can run on 2 cores.
models:
  - {name: smollm3-3b, label: SmolLM3-3B, source: HuggingFaceTB/SmolLM3-3B, layers: 36}
  - {name: smollm2-360m, label: SmolLM2-360M, source: HuggingFaceTB/SmolLM2-360M, layers: 32}
  - {name: smollm2-135m, label: SmolLM2-135M, source: HuggingFaceTB/SmolLM2-135M, layers: 30}
  - {name: gpt2, label: GPT-2, source: openai-community/gpt2, layers: 12}
tasks:
  - {name: space, separator: " "}
  - {name: slash, separator: "/", stages: [spelling, probes], models: [smollm2-360m]}
report: {title: "How SmolLM3, SmolLM2 and GPT-2 spell"}

neurons: {words: 20}
ablation: {words: 30, sizes: [10]}
attention: {words: 60}
heads: {words: 20, control_seeds: 1}
lens: {words: 20}

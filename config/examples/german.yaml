# German letters, capitals included. The prompt's demonstrations are German too.
# SmolLM2's tokens are nearly all English: for a real study, use a multilingual model and a
# words_file.
models:
  - {name: smollm2-135m, source: HuggingFaceTB/SmolLM2-135M}
tasks:
  - {name: space, stages: [spelling, probes, attention]}
dataset: {alphabet: german, max_words: 300}
positions: [1, 2, 3]

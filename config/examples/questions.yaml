# Questions about a word: the three that are built in, and those of a file.
models:
  - {name: smollm2-135m, source: HuggingFaceTB/SmolLM2-135M}
tasks:
  - name: count
    kind: count
    demonstrations: [hello, world, banana, coffee]
    stages: [spelling, probes, lens]
  - {name: contains, kind: contains, stages: [spelling]}
  - {name: length, kind: length, stages: [spelling]}
  - name: mine
    questions_file: config/examples/questions.csv
    template: "{question} {word}?{answer};"
    stages: [spelling]
dataset: {max_words: 150}

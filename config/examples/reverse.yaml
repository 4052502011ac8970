# Two tasks that models fail although they can spell: backwards, and "the N-th character".
models:
  - {name: smollm2-135m, source: HuggingFaceTB/SmolLM2-135M}
tasks:
  - name: reverse
    kind: reverse
    demonstrations: [hello, world, orange, planet, silver]
    stages: [spelling, probes, attention]
  - {name: nth, kind: nth, stages: [spelling, lens]}
dataset: {max_words: 300}
positions: [1, 2, 7] # position 7 is measured on the words that have it

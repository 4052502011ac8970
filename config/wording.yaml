# The study of words, chat and counting in docs/findings.md. The list is Debian's `wamerican`.
models:
  - {name: smollm2-1.7b-instruct, source: HuggingFaceTB/SmolLM2-1.7B-Instruct, layers: 24}
tasks:
  - {name: space, stages: [spelling, probes]}
  - {name: chat, template: "Spell {word}.{answer}", chat: true, stages: [spelling, probes]}
  - name: count
    kind: count
    demonstrations: [hello, world, banana, coffee, orange, pepper]
    stages: [spelling, probes]
positions: [2, 3, 4, 5]

dataset: {words_file: /usr/share/dict/american-english, tokens: any, capitals: false, max_words: 1500}
spelling: {words: 450}
probes: {hidden: 256, batch_size: 256, learning_rate: 0.001}
report: {title: "Any word, chat and counting in SmolLM2-1.7B-Instruct"}

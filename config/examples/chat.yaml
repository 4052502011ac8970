# Two other wordings: a template of one's own, and the model's chat template.
models:
  - {name: smollm2-135m-instruct, source: HuggingFaceTB/SmolLM2-135M-Instruct}
tasks:
  - name: sentence
    template: "The word {word} is spelled{answer}.\n"
    stages: [spelling, attention]
  - name: chat
    template: "Spell {word}.{answer}"
    chat: true
    system: Answer briefly.
    stages: [spelling, attention]
dataset: {max_words: 100}

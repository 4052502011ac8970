# One model over its training, from local folders. To make these three:
#   python config/examples/train_checkpoints.py
# For revisions on the Hub, write {step: 1000, revision: step1000} under the model's source.
models:
  - name: toy
    source: checkpoints/step600
    tokenizer: HuggingFaceTB/SmolLM2-135M
    checkpoints:
      - {step: 0, source: checkpoints/step0}
      - {step: 200, source: checkpoints/step200}
      - {step: 600}
tasks:
  - {name: space, stages: [spelling, probes]}
dataset: {max_words: 300}
positions: [1, 2, 3]

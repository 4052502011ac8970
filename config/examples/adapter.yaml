# A base model and a LoRA over its training. To make the two adapters:
#   python config/examples/train_adapter.py
models:
  - name: tuned
    source: HuggingFaceTB/SmolLM2-135M
    checkpoints:
      - {step: 0}
      - {step: 10, adapter: adapters/step10}
      - {step: 30, adapter: adapters/step30}
tasks:
  - {name: space, stages: [spelling, probes]}
dataset: {max_words: 300}
positions: [1, 2, 3]

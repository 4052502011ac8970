# Cyrillic, where some letters take several tokens. Pythia has only short Russian tokens: with a
# multilingual model, raise min_length and add positions.
models:
  - {name: pythia-70m, source: EleutherAI/pythia-70m}
tasks:
  - {name: space}
dataset: {alphabet: russian, min_length: 2}
positions: [1, 2]
neurons: {words: 16}

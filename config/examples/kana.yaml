# Hiragana and katakana, which have no space in front of a word. GPT-2 has only short kana
# tokens: with a multilingual model, raise min_length and add positions.
models:
  - {name: gpt2, source: openai-community/gpt2}
tasks:
  - {name: space}
dataset: {alphabet: kana, min_length: 2}
positions: [1, 2]
neurons: {words: 16}

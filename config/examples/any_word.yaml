# Words of any number of tokens, capitalized ones included. The list is Debian's `wamerican`.
# The report breaks results down by the number of tokens, and by a letter's place in its token.
# For a table with more columns, `report: {group_by: COLUMN}` does so by one of them too.
models:
  - {name: smollm2-135m, source: HuggingFaceTB/SmolLM2-135M}
tasks:
  - {name: space, stages: [spelling, probes, attention]}
dataset: {words_file: /usr/share/dict/american-english, tokens: any, max_words: 300}
positions: [2, 3]

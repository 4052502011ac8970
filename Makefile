PYTHON ?= python3
BIN := .venv/bin
RECENT := import sys; sys.exit(sys.version_info < (3, 15))
SMOL := HuggingFaceTB/SmolLM2

.PHONY: install run test lint bench python

install: .venv/run.installed

# ARGS go to Snakemake: make run ARGS="check --configfile mine.yaml"
run: .venv/run.installed
	$(BIN)/spellscope run --quiet host $(ARGS)

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakemake --lint --directory .venv/lint

bench: export TQDM_DISABLE = 1
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.stages $(SMOL)-360M --words 32 128
	$(BIN)/python -m benchmarks.stages $(SMOL)-135M --words 32 256

# A .venv that another Python made would fail later, with a cause that is hard to read.
python:
	@test -e .venv || { $(PYTHON) -c '$(RECENT)' && $(PYTHON) -m venv .venv; } || \
	  { echo "spellscope needs Python 3.15 or later: make PYTHON=/path/to/python3.15"; exit 1; }
	@$(BIN)/python -c '$(RECENT)' 2>/dev/null && \
	  { test "$(origin PYTHON)" = file || test "$$($(BIN)/python -V)" = "$$($(PYTHON) -V)"; } || \
	  { echo ".venv is broken or was made by another Python: delete it and try again."; exit 1; }

$(BIN)/uv: | python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

# Without bytecode, each job compiles its imports again where Python cannot cache them.
.venv/%.installed: pyproject.toml constraints.txt | python $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt \
	  --compile-bytecode --editable '.$(if $(filter run,$*),,[$*])'
	touch $@

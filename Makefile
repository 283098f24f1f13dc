PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test test-slow test-gpu lint bench fashion-mnist

run: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	$(BIN)/pytest -q

test-slow: $(READY) fashion-mnist
	$(BIN)/pytest -q -m slow

test-gpu: $(READY)
	$(BIN)/pytest -q -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/memory.py

fashion-mnist:
	test -d /usr/share/datasets/fashion-mnist || { apt-get update && apt-get install -y dataset-fashion-mnist; }

# torch goes first and by exact version, so that nothing after it resolves to another build.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

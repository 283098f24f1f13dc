PYTHON ?= python3
BIN := .venv/bin
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq
READY := .venv/.ready
OUT ?= build/reference

.PHONY: run test test-slow test-gpu test-two-machines lint reference soak bench chromium redis wrk fashion-mnist

run: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY) chromium redis
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: $(READY) fashion-mnist redis
	$(BIN)/pip install -q -e ".[slow]"
	$(BIN)/pytest -q -m slow -rP

test-gpu: $(READY)
	$(BIN)/pytest -q -m gpu

test-two-machines: $(READY)
	command -v nft || { $(APT) update && $(APT) install -y nftables; }
	$(BIN)/python tests/two_machines.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: $(READY)
	$(BIN)/pdoc -d google -t docs/pdoc --no-show-source -o $(OUT) \
		asynctrain asynctrain.testing asynctrain.perf \
		asynctrain_plugins asynctrain_plugins.stages asynctrain_plugins.llm

soak: $(READY)
	$(BIN)/python tests/soak.py

bench: $(READY) fashion-mnist wrk
	$(BIN)/pip install -q -e ".[bench]"
	test -d .venv/flower || { $(PYTHON) -m venv .venv/flower && .venv/flower/bin/pip install -q flwr==1.42.0; }
	$(BIN)/python benchmarks/run.py $(ONLY)

chromium:
	command -v chromium || command -v chromium-browser || { $(APT) update && $(APT) install -y chromium; }

redis:
	command -v redis-server || { $(APT) update && $(APT) install -y redis-server; }

wrk:
	command -v wrk || { $(APT) update && $(APT) install -y wrk; }

fashion-mnist:
	test -d /usr/share/datasets/fashion-mnist || { $(APT) update && $(APT) install -y dataset-fashion-mnist; }

# torch goes first and by exact version, so that nothing after it resolves to another build.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/python -m compileall -q asynctrain plugins
	touch $@

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
FLOWER := .venv/flower

.PHONY: run test test-slow lint docs benchmark

run: $(READY)
	$(BIN)/difffl-launch topologies/fig1.json

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: $(READY)
	$(BIN)/pytest -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mypy docs/generate.py
	$(BIN)/mkdocs build --strict

benchmark: $(READY) $(FLOWER)/ready
	$(BIN)/python benchmarks/run.py $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

# Flower pins many packages, so it has a folder of its own, and borrows only torch from .venv.
$(FLOWER)/ready: | $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-warn-conflicts --target $(FLOWER) flwr==1.42.0
	touch $@

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint device

demo: .venv/.demo
	$(BIN)/python -m jaxsbl.demo

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The workers share one accelerator, so neither may reserve its memory.
device: export XLA_PYTHON_CLIENT_PREALLOCATE = false
device: test
	$(BIN)/python -m bench.meg --alone
	$(BIN)/python -m bench.trials
	$(BIN)/python -m bench.gradients

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

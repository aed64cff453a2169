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

# A machine with an accelerator often has its own build of JAX, and no network. So this installs
# nothing if either .venv or PYTHON can already import the package.
device:
	@for python in $(BIN)/python $(PYTHON); do \
		if $$python -c "import jaxsbl" 2>/dev/null; then exec $$python -m bench.device; fi; \
	done; \
	$(MAKE) .venv/.device && $(BIN)/python -m bench.device

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.device: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(if $(shell command -v nvidia-smi),[cuda])'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEVELOPER_TOOLS := .venv/.developer-tools
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: bench test lint install

# For example: make bench ARGS="--profile full"
bench: $(INSTALLED)
	$(BIN)/warpmark bench $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 $(ARGS)

lint: $(DEVELOPER_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

# Without a GPU, PyTorch's CPU build will do: docs/pytorch.md says how to take it.
$(DEVELOPER_TOOLS): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) '.[dev,transformers]'
	touch $@ $(INSTALLED)

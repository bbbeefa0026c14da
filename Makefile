PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs test-slow test-peers test-gpu

demo: $(VENV)/.base
	$(BIN)/fzero demo

test: lint docs
	$(BIN)/pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow

test-peers: $(VENV)/.dev $(VENV)/.bench
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -m peer

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu

# torch goes in first, so that a CUDA build chooses its own Triton.
$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@

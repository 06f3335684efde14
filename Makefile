PYTHON ?= python3
VENV ?= .venv
# The release to develop on. `make test-newest` takes the newest one instead.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint test-newest fuzz test-install docs

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[cpu,dev]"
	touch $@

demo: $(VENV)/.ready
	$(BIN)/python examples/demo.py

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-newest:
	$(MAKE) test VENV=.venv-newest TORCH=torch

fuzz: $(VENV)/.ready
	$(BIN)/python -m pytest -q --hypothesis-profile long tests/test_random_programs.py

test-install:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" tests/check_install.sh

docs: $(VENV)/.ready
	$(BIN)/python docs/generate_ops.py > docs/ops.md

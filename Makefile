PYTHON ?= python3
VENV ?= .venv
# The release to develop on. `make test-versions` adds the oldest and the newest.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-transforms test-versions lint fuzz test-install docs

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade $(TORCH)
	$(BIN)/pip install --quiet --editable ".[cpu,dev,tensorrt]"
	@# A real backend for the tests of `runner=`. Its one other dependency is its telemetry.
	$(BIN)/pip install --quiet --no-deps openvino
	touch $@

demo: $(VENV)/.ready
	$(BIN)/python examples/demo.py

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-transforms: $(VENV)/.ready
	$(BIN)/python -m pytest -q tests/fx/passes tests/onnx/passes

test-versions:
	$(MAKE) test VENV=.venv-oldest TORCH="torch==2.9.1 torchvision"
	$(MAKE) test
	$(MAKE) test VENV=.venv-newest TORCH="torch torchvision"

fuzz: $(VENV)/.ready
	$(BIN)/python -m pytest -q --hypothesis-profile long tests/fx/test_random_programs.py

test-install:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" tests/check_install.sh

docs: $(VENV)/.ready
	$(BIN)/python docs/generate_ops.py > docs/ops.md

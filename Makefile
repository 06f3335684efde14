PYTHON ?= python3
VENV ?= .venv
# The release to develop on. `make test-versions` adds the oldest and the newest.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-webgpu test-backends test-transforms test-versions lint fuzz test-install docs

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --upgrade $(TORCH)
	$(BIN)/pip install --quiet --no-compile --editable ".[cpu,dev,tensorrt]"
	@# A real backend for the tests of `runner=`. Its one other dependency is its telemetry.
	$(BIN)/pip install --quiet --no-compile --no-deps openvino
	touch $@

demo: $(VENV)/.ready
	$(BIN)/python examples/demo.py

test: $(VENV)/.ready
	$(PYTEST) -ra

# Mesa's software Vulkan runs WebGPU's real shaders without a GPU. Only its loader goes on the
# library path, so that the folder's other libraries shadow nothing.
.vulkan/env:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.vulkan/conda" --channel conda-forge \
		mesa-lavapipe libvulkan-loader
	ln -sf conda/lib/libvulkan.so.1 .vulkan/
	printf 'export %s\n' \
		'LD_LIBRARY_PATH="$(CURDIR)/.vulkan$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"' \
		"VK_DRIVER_FILES='$$(ls "$(CURDIR)"/.vulkan/conda/share/vulkan/icd.d/lvp_icd.*.json)'" \
		ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 ORT_DISABLE_TELEMETRY=1 LP_NUM_THREADS=1 > $@

$(VENV)/.webgpu: $(VENV)/.ready
	$(BIN)/pip install --quiet --no-compile --editable ".[webgpu]"
	touch $@

test-webgpu: $(VENV)/.webgpu .vulkan/env
	. .vulkan/env && $(PYTEST) tests/runtime/real/test_shaders.py

.backends/ready:
	scripts/set_up_backends.sh $(PYTHON)

test-backends: $(VENV)/.webgpu .vulkan/env .backends/ready
	. .vulkan/env && REAL_BACKENDS_ARE_SET_UP=1 $(PYTEST) tests/runtime/real/test_shaders.py tests/real_backends

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-transforms: $(VENV)/.ready
	$(BIN)/python -m pytest -q tests/fx/passes tests/onnx/passes tests/exporter/passes

test-versions:
	$(MAKE) test VENV=.venv-oldest TORCH="torch==2.9.1 torchvision"
	$(MAKE) test
	$(MAKE) test VENV=.venv-newest TORCH="torch torchvision"

fuzz: $(VENV)/.ready
	$(BIN)/python -m pytest -q --hypothesis-profile long tests/fx/test_random_programs.py \
		tests/precision/test_random_graphs.py
	$(PYTEST) --whole-sweeps -m sweep

test-install:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" tests/check_install.sh

docs: $(VENV)/.ready
	$(BIN)/python docs/generate_ops.py > docs/ops.md

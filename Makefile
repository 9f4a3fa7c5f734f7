PYTHON ?= python3
VENV ?= .venv
SGLANG_VENV ?= .venv-sglang
VLLM_VENV ?= .venv-vllm
TOOLS ?= .tools
GPU_SITE ?= build/gpu-site
TEST_PROCESSES ?= 2
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := SGLANG_VENV=$(abspath $(SGLANG_VENV)) VLLM_VENV=$(abspath $(VLLM_VENV)) PATH="$(abspath $(TOOLS))/bin:$$PATH" $(BIN)/pytest
IN_PARALLEL := OMP_NUM_THREADS=1 $(PYTEST) -n $(TEST_PROCESSES) --dist loadfile
OPERATIONS := $(PYTEST) -m operations
OTHER_TARGETS := sglang or vllm or operations or gpu or thorough

.PHONY: demo test test-slow test-sglang test-vllm test-operations test-deployments test-faults test-thorough test-gpu lint format docs install install-dev install-sglang install-vllm

demo: install
	$(BIN)/draftmill run demo

test: install-dev $(SGLANG_VENV)/.installed
	$(IN_PARALLEL) -m 'failover or not (slow or $(OTHER_TARGETS))'

test-slow: install-dev $(TOOLS)/bin/weed
	$(IN_PARALLEL) -m 'slow and not ($(OTHER_TARGETS))'

test-sglang: install-dev $(SGLANG_VENV)/.installed
	SGLANG_VENV=$(abspath $(SGLANG_VENV)) $(BIN)/pytest -m 'sglang and not (thorough or failover)'

test-vllm: install-dev $(VLLM_VENV)/.installed
	$(PYTEST) -m vllm

# CI leaves these out for their time. Run them after a change to the families, the capture or an engine's version.
test-thorough: install-dev $(SGLANG_VENV)/.installed $(VLLM_VENV)/.installed
	$(PYTEST) -m thorough

# In halves, so that `make -j` can share them out.
test-operations: test-deployments test-faults

test-deployments: install-dev $(TOOLS)/bin/weed $(SGLANG_VENV)/.installed
	$(OPERATIONS) --ignore tests/operations/test_faults.py

test-faults: install-dev $(TOOLS)/bin/weed $(SGLANG_VENV)/.installed
	$(OPERATIONS) tests/operations/test_faults.py

# It uses the host's own Python, for its CUDA build of torch, and installs only into $(GPU_SITE). For a host with no
# network, `pip download --no-deps` the rig's requirements elsewhere, and set PIP_NO_INDEX=1, PIP_FIND_LINKS, and SMOLLM
# to a folder with the model.
test-gpu: $(GPU_SITE)/.installed
	rm -rf $(GPU_SITE)/draftmill && cp -R src/draftmill $(GPU_SITE)/ && cp -R flows tasks recipes $(GPU_SITE)/draftmill/
	PYTHONPATH=$(abspath $(GPU_SITE)) $(PYTHON) -m pytest -m gpu -rP tests/gpu tests/drafters/test_block_training.py tests/drafters/test_eagle3_training.py tests/engines/test_sglang_spool.py tests/engines/test_embedded.py tests/store/test_codecs.py

# mypy and import-linter can't follow setuptools' package-dir, so they read the layout that the wheel has.
lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -R src/draftmill build/lint/ && cp -R flows tasks recipes build/lint/draftmill/
	$(BIN)/mypy build/lint/draftmill
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache

format: install-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: install
	$(BIN)/python docs/recipe_reference.py
	$(BIN)/python docs/command_reference.py

install: $(VENV)/.installed
install-sglang: $(SGLANG_VENV)/.installed
install-vllm: $(VLLM_VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV), which takes a few minutes"
	$(PIP) torch
	$(PIP) --editable .
	touch $@

# The peers are only oracles and baselines. Their own requirements would replace torch and fsspec.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps specforge speculators hs-connectors datasets
	touch $@

$(SGLANG_VENV)/.installed: tests/sglang/rig/requirements.txt
	$(PYTHON) -m venv $(SGLANG_VENV)
	$(SGLANG_VENV)/bin/python -m pip install --quiet --no-deps --requirement $<
	touch $@

$(GPU_SITE)/.installed: tests/gpu/rig/requirements.txt
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

# Most of its files are never imported, and the rig compiles the others as it meets them.
$(VLLM_VENV)/.installed: tests/vllm/rig/requirements.txt
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-deps --no-compile --requirement $<
	touch $@

# SeaweedFS is the tests' S3 server, Compose checks docker/, and sshd is a second host. Without them those tests skip.
$(TOOLS)/bin/weed:
	if command -v micromamba >/dev/null; then micromamba create -y -q -p $(abspath $(TOOLS)) -c conda-forge seaweedfs docker-compose openssh; fi

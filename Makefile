PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
# Compiling only the modules that get imported is much quicker, provided that Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
INSTALL := $(BIN)/python $(PIP_INSTALL)
# PyPI's torch is a CUDA build of several gigabytes, except on macOS.
CPU_TORCH := torch==2.13.0$(if $(filter Darwin,$(shell uname -s)),,+cpu)

OLDEST_RAY := 2.50.0
NEWEST_PYTHON := 3.14

.PHONY: example test lint smoke smoke-oldest-ray smoke-conda

example: $(VENV)/example.installed
	$(BIN)/python examples/digits.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy distinput

smoke: smoke-oldest-ray smoke-conda

# That Ray is too old to be embedded, so it runs as a cluster of the user's would.
smoke-oldest-ray: .venv-oldest-ray/installed
	@set -e; folder=$$(mktemp -du /tmp/smoke.XXXX); \
	cluster=".venv-oldest-ray/bin/python cluster_configs/local_cluster.py --folder $$folder"; \
	variables=$$($$cluster up --nodes 0 --store-mb 128); trap "$$cluster down >/dev/null" EXIT; \
	eval "$$variables"; .venv-oldest-ray/bin/python .ci/smoke.py

# Ray's own images build on conda-forge's Python, which lacks some of what others have.
ifeq ($(shell command -v micromamba),)
smoke-conda:
	@echo "Skipped the smoke test on conda-forge's Python, which needs micromamba."
else
smoke-conda: .venv-conda/installed
	.venv-conda/bin/python .ci/smoke.py
endif

.venv-oldest-ray/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --editable . 'ray==$(OLDEST_RAY)'
	@touch $@

.venv-conda/installed: pyproject.toml
	[ -x $(@D)/bin/python ] || micromamba create -qy -p '$(CURDIR)/$(@D)' -c conda-forge python=$(NEWEST_PYTHON) pip
	$(@D)/bin/python $(PIP_INSTALL) --editable .
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/example.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[example]'
	@touch $@

$(VENV)/test.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --no-deps '$(CPU_TORCH)' 2>/dev/null || \
		$(INSTALL) --no-deps '$(CPU_TORCH)' --index-url https://download.pytorch.org/whl/cpu
	$(INSTALL) --editable '.[test,lint]' '$(CPU_TORCH)'
	@touch $@

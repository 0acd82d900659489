PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv

BIN := $(VENV)/bin
# Compiling only the modules that get imported is much quicker, provided that Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
INSTALL := $(BIN)/python $(PIP_INSTALL)

OLDEST_RAY := 2.56.0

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

# That Ray runs embedded, and then as a cluster of the user's would.
smoke-oldest-ray: .venv-oldest-ray/installed
	.venv-oldest-ray/bin/python .ci/smoke.py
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
	[ -x $(@D)/bin/python ] || micromamba create -qy -p '$(CURDIR)/$(@D)' -c conda-forge python=$(PYTHON_VERSION) pip
	$(@D)/bin/python $(PIP_INSTALL) --editable .
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
		{ echo "Python $(PYTHON_VERSION) is needed: install it, or set PYTHON."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/example.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[example]'
	@touch $@

# With uv, because pip can search for many minutes for a boto3 that suits both moto and s3fs.
$(VENV)/test.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[test,lint]'
	@touch $@

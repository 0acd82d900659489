PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
# Compiling only the modules that get imported is much quicker, provided that Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# PyPI's torch is a CUDA build of several gigabytes, except on macOS.
CPU_TORCH := torch==2.13.0$(if $(filter Darwin,$(shell uname -s)),,+cpu)

.PHONY: example test lint

example: $(VENV)/example.installed
	$(BIN)/python examples/digits.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy distinput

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

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j0
PYTEST := $(BIN)/python -m pytest --dist=loadgroup --no-loadscope-reorder
WORKERS ?= 2

.PHONY: demo test test-fast record compiled lint programs browser servers

demo: .venv/.installed
	$(BIN)/elasticboard demo $(SCENARIO)

test: compiled
	@$(MAKE) --no-print-directory --jobs=2 lint programs
	$(PYTEST) --numprocesses=$(WORKERS) $(ARGS)

test-fast: compiled
	$(PYTEST) --numprocesses=2 -m "not slow" $(ARGS)

record: compiled
	$(BIN)/python -m benchmarks.record $(SCENARIOS) $(ARGS)

# Tests and recordings start hundreds of processes, which must not each compile the source.
compiled: .venv/.installed-dev
	@$(COMPILE) elasticboard agent_plugin benchmarks

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In turn, since both may need apt.
programs:
	@MAKEFLAGS= $(MAKE) --no-print-directory browser servers

browser: .venv/.installed-dev
	@bash .ci/install-browser

servers: .venv/.installed-dev
	@bash .ci/install-servers

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable . torch==2.13.0
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(PIP) --no-compile --editable '.[dev]'
	@$(COMPILE) .venv/lib || true  # on all cores; a few packages ship files that do not compile
	@touch .venv/.installed $@

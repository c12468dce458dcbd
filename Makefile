PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j0
PYTEST := $(BIN)/python -m pytest --dist=loadgroup --no-loadscope-reorder
# One more than two cores can keep busy, since real jobs spend much of their time waiting.
WORKERS ?= 3
# Over a third of the installed source, which no test imports.
NOT_IMPORTED := /tests/|/transformers/models/(?!auto/|gpt2/)|/debugpy/

.PHONY: demo test test-fast record compiled lint programs browser servers

demo: .venv/.installed
	$(BIN)/elasticboard demo $(SCENARIO)

test: | $(BIN)/python
	@$(MAKE) --no-print-directory --jobs=2 lint programs
	@$(MAKE) --no-print-directory browser compiled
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

# What apt can install while pip runs.
programs: | $(BIN)/python
	@bash .ci/install-browser --without-playwright
	@bash .ci/install-proxy
	@bash .ci/install-servers

browser: .venv/.installed-dev
	@bash .ci/install-browser

servers: | $(BIN)/python
	@bash .ci/install-servers

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable . torch==2.13.0
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(PIP) --no-compile --editable '.[dev]'
	@$(COMPILE) -x '$(NOT_IMPORTED)' .venv/lib || true  # a few packages ship files that do not compile
	@touch .venv/.installed $@

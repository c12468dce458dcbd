PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint browser servers

demo: .venv/.installed
	$(BIN)/elasticboard demo $(SCENARIO)

test: lint browser servers
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
	$(PIP) --editable '.[dev]'
	@touch .venv/.installed $@

# Every target installs what it needs into .venv first. ARGS is passed on: make test ARGS="-m 'not services'".
PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv/lowest
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: demo test lint bench regret faults installs lowest constraints

demo: .venv/has-product
	$(BIN)/stream-bandit demo $(ARGS)

test: .venv/has-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-dev .venv/has-peers
	$(BIN)/python -m benchmarks.speed $(ARGS)

regret: .venv/has-dev .venv/has-peers
	$(BIN)/python -m benchmarks.regret $(ARGS)

faults: .venv/has-dev
	$(BIN)/python -m tests.faults $(ARGS)

installs: .venv/has-dev
	$(BIN)/pytest tests/install/check_install.py $(ARGS)

# The wire and registry tests, on the lowest version of each dependency that pyproject.toml allows.
lowest: .venv/has-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --requirement pyproject.toml
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraint constraints.txt hypothesis pytest pytest-timeout
	NUMBA_CACHE_DIR=$(LOWEST)/numba $(LOWEST)/bin/python -m pytest --confcutdir=tests/wire tests/wire $(ARGS)

# Pins what is installed now.
constraints: .venv/has-dev .venv/has-peers
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@

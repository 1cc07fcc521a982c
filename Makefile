PYTHON ?= python3.14
BIN := .venv/bin
NODE_BIN := node_modules/.bin

.PHONY: demo test test-slow test-install lint

demo: .venv/installed
	@$(BIN)/convatlas demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-slow: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

# Installs the wheel and the git checkout into a clean environment, and runs them.
test-install: .venv/installed-dev
	$(BIN)/pytest -m install

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(NODE_BIN)/biome lint --error-on-warnings
	$(NODE_BIN)/tsc

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 14))' || { echo \
		"convatlas needs Python 3.14. Name it, as in: make demo PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml package.json | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	if command -v npm; then npm install --no-package-lock --no-audit; fi
	@touch $@ .venv/installed

.venv/installed-torch: .venv/installed-dev
	$(BIN)/python -m pip install --quiet --editable '.[dev,torch]'
	@touch $@

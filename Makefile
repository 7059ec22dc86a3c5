PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: run test soak lint speed

run: .venv/.run
	@$(BIN)/python launch.py $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m pytest -m soak $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

speed: .venv/.dev
	$(BIN)/python tools/speed.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: setup.cfg constraints.txt | $(BIN)/python
	$(PIP) --editable '.[gym]'
	@touch $@

.venv/.dev: setup.cfg constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/.run

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

# For test-cuda. Empty means the newest release.
TORCH ?=
CUDA_VENV := .venv-cuda/$(or $(TORCH),newest)

.PHONY: run test test-cuda soak lint speed

run: .venv/.run
	@$(BIN)/python launch.py $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

test-cuda: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -m tests.cuda.mock -m pytest tests/cuda $(ARGS)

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

# A CUDA build of torch has several GB, which uv installs much faster than pip.
$(CUDA_VENV)/.ready: setup.cfg
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet uv
	$(CUDA_VENV)/bin/uv pip install --quiet --python $(CUDA_VENV) --editable '.[gym,sb3]' \
		'torch$(if $(TORCH),==$(TORCH))' hypothesis pytest pytest-timeout
	@touch $@

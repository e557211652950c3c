PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Further arguments for the benchmarks that train, such as DATA="--data folder".
DATA ?=

.PHONY: demo test lint proto check-proto docs bench bench-learning check-install

demo: .venv/.base
	$(BIN)/groupmesh demo

test: .venv/.dev
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

proto: .venv-proto/.tools
	scripts/generate-stubs src

check-proto: .venv-proto/.tools
	.venv-proto/bin/buf lint proto
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && scripts/generate-stubs "$$fresh" \
	  && diff -r -x __init__.py -x __pycache__ "$$fresh/groupmesh/v1" src/groupmesh/v1

docs: .venv/.base
	$(BIN)/python scripts/config_reference.py > docs/config.md

bench: .venv/.bench
	$(BIN)/python -m benchmarks.advantages
	$(BIN)/python -m benchmarks.dataset_loading
	$(BIN)/python -m benchmarks.rewards
	$(BIN)/python -m benchmarks.step_time $(DATA)

bench-learning: .venv/.base
	$(BIN)/python -m benchmarks.learning $(DATA)

check-install:
	PYTHON=$(PYTHON) scripts/check-install

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(PIP) --editable '.[$*]'
	touch $@

.venv-proto/.tools: scripts/proto-tools.txt
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet --requirement $<
	touch $@

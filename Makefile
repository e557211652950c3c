PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Further arguments for the benchmarks that train, such as DATA="--data folder".
DATA ?=

.PHONY: demo test lint proto check-proto promises docs bench bench-learning \
  check-runs check-docs check-journeys \
  check-vllm check-plan-execute chaos check-clients check-deploy check-doctor check-ui \
  bench-gpu check-gpu has-gpu

demo: .venv/.base
	$(BIN)/groupmesh demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

proto: .venv-proto/.tools
	scripts/generate-stubs src

check-proto: .venv-proto/.tools
	.venv-proto/bin/buf lint proto
	scripts/check-proto-breaks
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && scripts/generate-stubs "$$fresh" \
	  && diff -r -x __init__.py -x __pycache__ "$$fresh/groupmesh/v1" src/groupmesh/v1

promises: .venv/.dev .venv-proto/.tools
	scripts/check-proto-breaks
	scripts/check-proto-breaks --accept
	$(BIN)/python -m tests.promises.surface

docs: .venv/.base
	$(BIN)/python scripts/config_reference.py > docs/config.md

BENCHMARKS := advantages dataset_loading rewards agents reflections capture long_run tracing \
  routing gateway coordinator

# A missed target does not keep the rest from running.
bench: .venv/.bench .venv-vllm/.installed
	missed=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || missed=1; done; \
	  $(BIN)/python -m benchmarks.speed $(DATA) && exit $$missed

# TRL has to share vLLM's environment to run it in its own process.
bench-gpu: has-gpu .venv/.bench .venv-vllm/.installed
	.venv-vllm/bin/pip install --quiet trl==1.20.0 peft docstring-parser math-verify pyarrow
	.venv-vllm/bin/pip install --quiet --no-deps --editable .
	$(BIN)/python -m benchmarks.speed gpu --trl '{}' $(DATA)

check-gpu: has-gpu .venv/.dev .venv-vllm/.installed
	GROUPMESH_TEST_VLLM=$(CURDIR)/.venv-vllm/bin/vllm $(BIN)/pytest --verbose -m "" \
	  tests/services/engine/test_*contract.py tests/gpu

has-gpu:
	@nvidia-smi --list-gpus || { echo "this needs an NVIDIA GPU" >&2; exit 1; }

bench-learning: .venv/.base
	$(BIN)/python -m benchmarks.learning $(DATA)

check-runs: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m runs

check-docs: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m long tests/docs

check-journeys: .venv/.dev
	$(BIN)/pytest --verbose -m long tests/journeys

check-vllm: .venv/.dev .venv-vllm/.installed
	GROUPMESH_TEST_VLLM=$(CURDIR)/.venv-vllm/bin/vllm $(BIN)/pytest tests/services/engine \
	  tests/shared_mesh
	$(BIN)/python -m benchmarks.through_vllm .venv-vllm/bin/vllm $(DATA)

check-plan-execute: .venv/.dev
	$(BIN)/pytest --verbose tests/services/agent_loop/plan_execute

chaos: .venv/.dev
	$(BIN)/pytest --verbose -m long tests/chaos tests/end_to_end/test_interruptions.py
	$(BIN)/python -m tests.chaos

check-clients: .venv/.dev .venv-clients/.installed
	$(BIN)/pytest --verbose -m long tests/clients

check-deploy: .venv/.dev
	scripts/install-deploy-tools .venv-deploy
	PATH=$$PATH:$(CURDIR)/.venv-deploy/bin $(BIN)/pytest --verbose -m long tests/deploy

check-doctor: .venv/.dev
	$(BIN)/pytest --verbose -m "" tests/looking/test_doctor.py

check-ui: .venv/.dev .venv/.ui-check
	command -v chromium || { apt-get update -qq && apt-get install -y -qq chromium; }
	$(BIN)/pytest --verbose -m long tests/looking/test_ui.py tests/trainer/test_trackers.py

.venv-clients/.installed:
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet langchain langchain-openai
	npm install --silent --prefix .venv-clients openai
	touch $@

.venv-vllm/.installed: scripts/install-vllm
	PYTHON=$(PYTHON) $< .venv-vllm
	touch $@

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[vision]'
	touch $@

.venv/.dev .venv/.bench .venv/.ui-check: .venv/.%: .venv/.base
	$(PIP) --editable '.[$*]'
	touch $@

.venv-proto/.tools: scripts/proto-tools.txt
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet --requirement $<
	touch $@
